"""The head's forward product, left out by expanding the square.

With features h, weights W and r = bias + anchor - target, a window's error is W h + r, and with G = W.T W:

    |error|^2 = |r|^2 + h . (2 r W + h G)
    d_features = factor (r W + h G)
    d_weight = factor (sum of r h.T + W (sum of h h.T)),   d_bias = factor (sum of r + W (sum of h))

The head computes the terms in r as it would for a forecast of zero. The others, added here, are as wide as
the features and not as the outputs, except G and one product with W, which are paid once for a batch.
"""

from instep._models.native.flow import Record, blocks, loop, routine, when
from instep._models.native.products import clear, pack, product, transposed_product
from instep._models.native.values import Int, Real, Reals, Variable, target

ROWS = 96  # of features or of weights, taken at a time


class Gram(Record):
    used: Int
    width: Int
    matrix: Reals  # G
    packed: Reals
    moments: Reals  # the sum of h h.T
    totals: Reals  # the sum of h
    pulled: Reals  # (ROWS, width): h G
    cross: Reals  # (width,): the terms of h . (2 r W + h G), summed over windows


def pays(windows: int, outputs: int, width: int) -> bool:
    """Whether this is clearly less work than the product it replaces. A symmetric product costs half."""
    return windows * outputs > 2 * width * (outputs + windows)


def start(gram: Gram) -> None:
    clear(gram.width * gram.width, gram.matrix)
    clear(gram.width * gram.width, gram.moments)
    clear(gram.width, gram.totals)
    clear(gram.width, gram.cross)


def add_weights(gram: Gram, count: Int, weights: Reals) -> None:
    _add_upper_square(gram.width, count, weights, gram.width, gram.matrix)


@routine
def add_windows(gram: Gram, count: Int, features: Reals, d_features: Reals, factor: Real, again: Int) -> None:
    """Call it once all the weights are in, and `d_features` holds factor r W."""
    width, row, lanes = gram.width, gram.width + target().padding, target().lanes
    with when(again.equals(0)):
        _pack_symmetric(gram, gram.matrix, Real.of(1.0))
    twice_undone = Real.of(2.0) / factor
    for first, windows in blocks(count, ROWS):
        own, d_own = features + first * row, d_features + first * row
        product(windows, width, width, own, row, gram.packed, gram.pulled, width, 0)
        _add_upper_square(width, windows, own, row, gram.moments)
        for window in loop(windows):
            for at in loop(width, step=lanes):
                h, d_h = own[window * row + at, lanes], d_own[window * row + at, lanes]
                pulled = gram.pulled[window * width + at, lanes]
                gram.cross.add(at, h * d_h.times_plus(twice_undone, pulled))
                gram.totals.add(at, h)
                d_own[window * row + at] = pulled.times_plus(factor, d_h)


@routine
def finish(gram: Gram, outputs: Int, weight: Reals, d_weight: Reals, d_bias: Reals, factor: Real) -> None:
    width, lanes = gram.width, target().lanes
    _pack_symmetric(gram, gram.moments, factor)
    for first, count in blocks(outputs, ROWS):
        product(
            count,
            width,
            width,
            weight + first * width,
            width,
            gram.packed,
            d_weight + first * width,
            width,
            1,
        )
        for output in loop(first + count, start=first):
            dot = Variable(Real.of(0.0, lanes))
            for at in loop(width, step=lanes):
                dot.value = weight[output * width + at, lanes].times_plus(gram.totals[at, lanes], dot.value)
            d_bias.add(output, dot.value.total() * factor)


def _add_upper_square(width: Int, count: Int, rows: Reals, row: Int, out: Reals) -> None:
    """out += rows.T @ rows, on and above the diagonal."""
    panel = target().panel
    for column in loop(width, step=panel):
        transposed_product(
            column + panel, panel, count, rows, row, rows + column, row, out + column, width, 1
        )


def _pack_symmetric(gram: Gram, upper: Reals, factor: Real) -> None:
    for row in loop(gram.width):
        for column in loop(gram.width, start=row):
            value = upper[row * gram.width + column, 1] * factor
            upper[row * gram.width + column] = upper[column * gram.width + row] = value
    pack(gram.width, gram.width, upper, gram.packed)
