"""Matrix products, blocked for registers, and the copies that lay out their operands.

A library's GEMM packs its operands at every call, which an LSTM's small steps cannot pay for. Here a weight
matrix is packed once, and everything else is read where it lies. Columns come in whole panels.
"""

from collections.abc import Callable

from instep._engines.cpu.kernels import pairs
from instep._engines.cpu.kernels.activations import operand
from instep._jit.flow import blocks, choose, either, least, loop, repeat, routine, spans, when
from instep._jit.values import Int, Real, Reals, Variable, target

ROWS = 6  # of a register block
DEPTH = 256  # of a panel that stays in the first-level cache
UNROLL = 4
PAIRED_ROWS = 272  # of the left operand, rounded into pairs at a time


def product(
    m: Int,
    n: Int,
    k: Int,
    a: Reals,
    a_row: Int | int,
    packed: Reals,
    c: Reals,
    c_row: Int | int,
    add: Int | int,
    *,
    fetch: tuple[Reals, Int] | None = None,
) -> None:
    """c (m, n) = a (m, k) @ packed (k, n), or with `add`, c += that.

    `fetch` is a place and a count of numbers that the caller needs next. A product leaves the memory idle, so
    it brings them into the cache a line at a time as it goes.
    """
    _product(m, n, k, a, a_row, packed, c, c_row, add, *(fetch or (a, 0)))


@routine
def _product(
    m: Int,
    n: Int,
    k: Int,
    a: Reals,
    a_row: Int,
    packed: Reals,
    c: Reals,
    c_row: Int,
    add: Int,
    ahead: Reals,
    wanted: Int,
) -> None:
    panel = target().panel
    turns = (m // ROWS) * (n // panel) * (k // (UNROLL * _in_a_lane())) * _fetches() + 1
    fetch = Variable(ahead), least((wanted + turns - 1) // turns, target().padding)
    if target().multiplies_pairs:
        return _paired_product(m, n, k, a, (a_row, 1), packed, None, c, c_row, add, fetch)
    for begin, depth in blocks(k, DEPTH):
        for column in loop(n, step=panel):
            b, adding = packed + column * k + begin * panel, (add > 0) | (begin > 0)
            _panel(m, depth, a + begin, (a_row, 1), b, panel, c + column, c_row, adding, fetch)


@routine
def transposed_product(
    m: Int, n: Int, k: Int, a: Reals, a_row: Int, b: Reals, b_row: Int, c: Reals, c_row: Int, add: Int
) -> None:
    """c (m, n) = a (k, m).T @ b (k, n), or with `add`, c += that: the shape of a weight's gradient."""
    if target().multiplies_pairs:
        return _paired_product(m, n, k, a, (1, a_row), b, b_row, c, c_row, add)
    for begin, depth in blocks(k, DEPTH // 2):
        for column in loop(n, step=target().panel):
            left, right = a + begin * a_row, b + begin * b_row + column
            _panel(m, depth, left, (1, a_row), right, b_row, c + column, c_row, (add > 0) | (begin > 0))


@routine
def plain_product(m: Int, n: Int, k: Int, a: Reals, b: Reals, c: Reals, row: Int, add: Int) -> None:
    """c (m, n) = a (m, k) @ b (k, n), or with `add`, c += that. The rows of b and c are `row` apart."""
    if target().multiplies_pairs:
        return _paired_product(m, n, k, a, (k, 1), b, row, c, row, add)
    for column in loop(n, step=target().panel):
        _panel(m, k, a, (k, 1), b + column, row, c + column, row, add)


@routine
def add_dot_products(m: Int, n: Int, k: Int, a: Reals, b: Reals, row: Int, c: Reals) -> None:
    """c (m, n) += a (m, k) @ b (n, k).T, for any m and n, and k in whole panels. Rows are `row` apart."""
    lanes = target().lanes

    def read(line: Reals, at: Int) -> Real:
        if target().multiplies_pairs:
            return pairs.end_to_end(line[at, lanes], line[at + lanes, lanes])
        return line[at, lanes]

    for column, width in spans(n, 4):
        for line, height in spans(m, 3 * target().registers // 16):
            sums = [[Variable(Real.of(0.0, lanes)) for _ in range(width)] for _ in range(height)]
            lefts, rights = a + line * row, b + column * row
            for at in loop(k, step=lanes * _in_a_lane()):
                left = [read(lefts + row * down, at) for down in range(height)]
                for across in range(width):
                    right = read(rights + row * across, at)
                    for down, own in enumerate(sums):
                        own[across].value = _add_product(left[down], right, own[across].value)
            for down, own in enumerate(sums):
                c.add((line + down) * n + column, _totals([total.value for total in own]))


def _totals(vectors: list[Real]) -> Real:
    """The sum of one vector, or those of four side by side."""
    if len(vectors) == 1:
        return vectors[0].folded()

    def pairs_added(x: Real, y: Real) -> Real:
        evens = [
            4 * four + lane + x.width * side
            for four in range(x.width // 4)
            for side in (0, 1)
            for lane in (0, 2)
        ]
        return x.shuffled(y, evens) + x.shuffled(y, [lane + 1 for lane in evens])

    return pairs_added(pairs_added(*vectors[:2]), pairs_added(*vectors[2:])).folded(4)


Strides = tuple[Int | int, Int | int]
Fetch = tuple[Variable[Reals], Int]  # the next place to prefetch, and its step


def _in_a_lane() -> int:
    return 2 if target().multiplies_pairs else 1


def _fetches() -> int:
    """In a turn of a product's loop. A wider panel has fewer turns to bring in as much."""
    return -(-target().panel * target().real_bytes // 96) * _in_a_lane()


def _add_product(left: Real, right: Real, total: Real) -> Real:
    return (pairs.add_products if target().multiplies_pairs else Real.times_plus)(left, right, total)


def _paired_product(
    m: Int,
    n: Int,
    k: Int,
    a: Reals,
    a_strides: Strides,
    b: Reals,
    b_row: Int | None,
    c: Reals,
    c_row: Int,
    add: Int,
    fetch: Fetch | None = None,
) -> None:
    """Any of the products in bf16. Without `b_row`, b is packed, and so in pairs already."""
    panel, a_row, a_column = target().panel, *a_strides
    by_rows, paired_row = isinstance(a_column, int), DEPTH // 2 + target().padding
    left, right = (Reals.on_the_stack(count * paired_row) for count in (PAIRED_ROWS, panel))
    for begin, depth in blocks(k, DEPTH):
        for row, height in blocks(m, PAIRED_ROWS):
            corner = a + row * a_row + begin * a_column
            if by_rows:
                pairs.pair_columns(height, depth, corner, a_row, left, paired_row)
            else:
                pairs.pair_rows(depth, height, corner, a_column, left, PAIRED_ROWS)
            for column in loop(n, step=panel):
                if b_row is None:
                    right = b + column * k + begin // 2 * panel
                else:
                    pairs.pair_rows(depth, panel, b + begin * b_row + column, b_row, right, panel)
                strides, out = (paired_row, 1) if by_rows else (1, PAIRED_ROWS), c + row * c_row + column
                adding = (add > 0) | (begin > 0)
                _panel(height, (depth + 1) // 2, left, strides, right, panel, out, c_row, adding, fetch)


def _panel(
    m: Int,
    k: Int,
    a: Reals,
    a_strides: Strides,
    b: Reals,
    b_row: Int | int,
    c: Reals,
    c_row: Int,
    add: Int,
    fetch: Fetch | None = None,
) -> None:
    done = Variable(Int.of(0))
    for _ in repeat(lambda: done.value < m):
        row = done.value
        left = m - row
        # A block of under 4 rows waits on its own sums, so 7, 8 or 9 rows are cut in half.
        height = choose((left > ROWS) & (left < ROWS + 4), (left + 1) // 2, least(left, ROWS))
        for rows in range(ROWS, 0, -1):
            with when(height.equals(rows)):
                _block(
                    rows, k, a + row * a_strides[0], a_strides, b, b_row, c + row * c_row, c_row, add, fetch
                )
        done.value = row + height


def _block(
    rows: int,
    k: Int,
    a: Reals,
    a_strides: Strides,
    b: Reals,
    b_row: Int | int,
    c: Reals,
    c_row: Int,
    add: Int,
    fetch: Fetch | None,
) -> None:
    lanes, zero = target().lanes, Real.of(0.0, target().lanes)
    columns = range(0, target().panel, lanes)
    sums = {(row, column): Variable(zero) for row in range(rows) for column in columns}
    for row in range(rows):
        for column in range(0, target().panel, target().padding):
            c.prefetch(row * c_row + column)
    for first, count in spans(k, UNROLL) if rows == ROWS else ((at, 1) for at in loop(k)):
        if fetch and count == UNROLL:
            ahead, step = fetch
            for _ in range(_fetches()):
                ahead.value.prefetch(0, level=2)
                ahead.value += step
        for at in range(count):
            right = {column: (b + first * b_row)[at * b_row + column, lanes] for column in columns}
            for row in range(rows):
                left = zero.like((a + row * a_strides[0] + first * a_strides[1])[at * a_strides[1], 1])
                for column in columns:
                    sums[row, column].value = _add_product(left, right[column], sums[row, column].value)
    for adding in either(add):
        for (row, column), total in sums.items():
            out = c + row * c_row
            out[column] = total.value + out[column, lanes] if adding else total.value


@routine
def pack(k: Int, n: Int, matrix: Reals, packed: Reals) -> None:
    """Lay out a contiguous matrix (k, n) for `product`, as (panels, k, panel)."""
    panel = target().panel
    if target().multiplies_pairs:
        for column in loop(n, step=panel):
            pairs.pair_rows(k, panel, matrix + column, n, packed + column * k, panel)
        return
    for row in loop(k):
        for column in loop(n, step=panel):
            packed[column * k + row * panel] = operand(matrix[row * n + column, panel])


@routine
def pack_transposed(k: Int, n: Int, matrix: Reals, packed: Reals) -> None:
    """The same for the transpose of a matrix (n, k). What fills out the last panel has no meaning."""
    panel = target().panel
    for column, count in blocks(n, panel):
        _transpose(count, k, matrix + column * k, packed + column * k, panel, operand)
        if target().multiplies_pairs:
            pairs.pair_rows(k, count, packed + column * k, panel, packed + column * k, panel)


@routine
def transpose(m: Int, n: Int, matrix: Reals, out: Reals) -> None:
    """out (n, m) = matrix (m, n).T"""
    _transpose(m, n, matrix, out, m, lambda same: same)


def _transpose(
    m: Int, n: Int, matrix: Reals, out: Reals, out_row: Int | int, cast: Callable[[Real], Real]
) -> None:
    side = min(target().lanes, 8)
    for row, height in spans(m, side):
        for column, width in spans(n, height) if height > 1 else ((at, 1) for at in loop(n)):
            square = [cast(matrix[(row + down) * n + column, width]) for down in range(height)]
            if width > 1:
                for across, vector in enumerate(_transposed(square)):
                    out[(column + across) * out_row + row] = vector
            else:
                for down, number in enumerate(square):
                    out[column * out_row + row + down] = number


def _transposed(square: list[Real]) -> list[Real]:
    """Swap the off-diagonal halves, then those of each quarter, down to single numbers."""
    side = len(square)
    half = side // 2
    while half:
        upper = [side + lane - half if lane & half else lane for lane in range(side)]
        lower = [side + lane if lane & half else lane + half for lane in range(side)]
        square = [
            square[row - half].shuffled(square[row], lower)
            if row & half
            else square[row].shuffled(square[row + half], upper)
            for row in range(side)
        ]
        half //= 2
    return square


@routine
def clear(count: Int, reals: Reals) -> None:
    for at, width in spans(count):
        reals[at] = Real.of(0.0, width)
