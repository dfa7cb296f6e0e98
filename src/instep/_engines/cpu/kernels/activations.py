"""Activations on vectors, accurate to rounding, and rounding to 16 bits."""

from math import comb, log, perm, pi, sqrt

from instep._jit.values import Real, target

SATURATED = 60.0  # exp(-60) is far below float64's rounding, and exp(60) is far below float32's limit
# erfc(z) = exp(-z^2) (a1 t + ... + a5 t^5) with t = 1 / (1 + p z), within 1.5e-7 (Abramowitz and Stegun).
ERFC_P, ERFC_TERMS = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# 2^f for |f| <= 1/2, within 1.1e-7: the polynomial that meets it at Chebyshev's nodes.
POWER_TERMS = [1.000000075, 0.693147188, 0.240221075, 0.055503571, 0.009676032, 0.001339086]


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


def gelu(x: Real) -> tuple[Real, Real]:
    """x P(x) and its slope, where P is the normal distribution function. For float32 only."""
    size = abs(x)
    bell = _fading(x * x, 0.5)
    t = x.like(1.0) / size.times_plus(ERFC_P / sqrt(2), 1.0)
    tail = _horner([term / 2 for term in ERFC_TERMS], t) * (t * bell)
    below = tail.where(x < 0.0, x.like(1.0) - tail)
    return x * below, (x * bell).times_plus(1 / sqrt(2 * pi), below)


def softplus(x: Real) -> tuple[Real, Real]:
    """log(1 + exp(x)) and its slope. For float32 only."""
    small, zero = _fading(abs(x), 1.0), x.like(0.0)
    s = small / (small + 2.0)  # log(1 + small) = 2 atanh(s), and s is at most 1/3
    logarithm = _horner([2 / (2 * k + 1) for k in range(7)], s * s) * s
    return zero.where(x < 0.0, x) + logarithm, small.where(x < 0.0, x.like(1.0)) / (small + 1.0)


def _fading(x: Real, rate: float) -> Real:
    """exp(-rate x) for x >= 0, with no division."""
    most = x.like(SATURATED / rate)
    x, shift = most.where(most < x, x), 1.5 * 2**23 + 127
    shifted = x.times_plus(-rate / log(2), shift)
    f = x.times_plus(-rate / log(2), x.like(shift) - shifted)
    return shifted.with_bits("shl", 23) * _horner(POWER_TERMS, f)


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
    """What a matrix product sees of `x`: itself, or where 16 bits are emulated, the nearest such number.

    Adding and taking away 1.5 * 2**dropped times x's own power of two rounds off the dropped bits.
    """
    if not target().emulates:
        return x
    dropped, smallest, headroom = (
        (16, 2.0**-126, 1.0) if target().precision == "bf16" else (13, 2.0**-14, 2.0**112)
    )
    shift = x.with_bits("and_", 0x7F800000).clamped(smallest, 2.0**100) * (1.5 * 2**dropped)
    return ((x + shift) - shift) * headroom * (1 / headroom)  # overflows exactly where fp16 does
