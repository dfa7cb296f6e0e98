"""Sigmoid and tanh on vectors, accurate to rounding, and rounding to 16 bits."""

from math import comb, log, perm

from instep._jit.values import Real, target

SATURATED = 60.0  # exp(-60) is far below float64's rounding, and exp(60) is far below float32's limit


def sigmoid(x: Real) -> Real:
    """1 / (1 + exp(-x))"""
    power, even, odd = _exponential(x, -1)
    below = even - odd
    return below / power.times_plus(even + odd, below)


def tanh(x: Real) -> Real:
    """(exp(2x) - 1) / (exp(2x) + 1), grouped so that nothing cancels near 0, where `power` is 1."""
    power, even, odd = _exponential(x, 2)
    less, more = power - 1.0, power + 1.0
    return less.times_plus(even, more * odd) / more.times_plus(even, less * odd)


def _exponential(x: Real, factor: int) -> tuple[Real, Real, Real]:
    """(power, even, odd) such that exp(factor * x) = power * (even + odd) / (even - odd).

    With factor * x / ln 2 = n + f and |f| <= 1/2, `power` is 2**n, and the fraction is the diagonal Padé
    approximant of 2**f. Its division merges with the one that sigmoid and tanh need anyway.
    """
    mantissa, exponent_bias, degree = (52, 1023, 6) if target().real_bytes == 8 else (23, 127, 3)
    x = x.clamped(-SATURATED / abs(factor), SATURATED / abs(factor))
    shift = 1.5 * 2**mantissa + exponent_bias  # adding it rounds, and leaves n + bias in the lowest bits
    shifted = x.times_plus(factor / log(2), shift)
    f = x.times_plus(factor / log(2), x.like(shift) - shifted)
    terms = [comb(degree, k) / perm(2 * degree, k) * log(2) ** k for k in range(degree + 1)]
    square = f * f
    return shifted.with_bits("shl", mantissa), _horner(terms[::2], square), _horner(terms[1::2], square) * f


def _horner(terms: list[float], x: Real) -> Real:
    value = x.like(terms[-1])
    for term in reversed(terms[:-1]):
        value = value.times_plus(x, term)
    return value


def operand(x: Real) -> Real:
    """What a matrix product sees of `x`: itself, or in bf16 and fp16 the nearest number of that type.

    Adding and taking away 1.5 * 2**dropped times x's own power of two rounds off the dropped bits.
    """
    if target().precision not in ("bf16", "fp16"):
        return x
    dropped, smallest, headroom = (
        (16, 2.0**-126, 1.0) if target().precision == "bf16" else (13, 2.0**-14, 2.0**112)
    )
    shift = x.with_bits("and_", 0x7F800000).clamped(smallest, 2.0**100) * (1.5 * 2**dropped)
    return ((x + shift) - shift) * headroom * (1 / headroom)  # overflows exactly where fp16 does
