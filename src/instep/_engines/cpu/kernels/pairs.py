"""bf16 on AVX-512. A lane holds two neighbours along a product's sum, and one instruction takes both.

Buffers stay float32. A product rounds its operands into pairs as it goes, and then treats a pair as one
number, so that it has half the depth.
"""

from typing import Any

from llvmlite import ir

from instep._jit.flow import choose, loop, routine, when
from instep._jit.values import LANE, Int, Real, Reals, emit, intrinsic, real_type

LANES = 16


class _Bf16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_HALVES = ir.VectorType(_Bf16(), 2 * LANES)


def add_products(left: Real, right: Real, total: Real) -> Real:
    """For each lane, `total` plus the dot product of its two pairs."""
    halves = (emit().bitcast(pairs.llvm, _HALVES) for pairs in (left, right))
    return Real(intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", total.llvm.type, total.llvm, *halves))


def end_to_end(first: Real, second: Real) -> Real:
    return Real(emit().bitcast(_rounded(first, second), real_type(LANES)))


def lane_by_lane(first: Real, second: Real) -> Real:
    order = ir.VectorType(LANE, 2 * LANES)([lane + side for lane in range(LANES) for side in (0, LANES)])
    rounded = _rounded(first, second)
    return Real(emit().bitcast(emit().shuffle_vector(rounded, rounded, order), real_type(LANES)))


def _rounded(first: Real, second: Real) -> Any:
    return intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, second.llvm, first.llvm)


@routine
def pair_columns(m: Int, k: Int, matrix: Reals, row: Int, out: Reals, out_row: Int) -> None:
    """From (m, k) to (m, k / 2), in whole vectors."""
    whole = k // (2 * LANES) * LANES
    for line in loop(m):
        source, own = matrix + line * row, out + line * out_row
        for at in loop(whole, step=LANES):
            own[at] = end_to_end(source[2 * at, LANES], source[2 * at + LANES, LANES])
        with when(2 * whole < k):
            places = 2 * whole, 2 * whole + LANES
            own[whole] = end_to_end(*((source + at).at_most(k - at, LANES) for at in places))


@routine
def pair_rows(k: Int, n: Int, matrix: Reals, row: Int, out: Reals, out_row: Int) -> None:
    """From (k, n) to (k / 2, n), in whole vectors. `out` may be `matrix`."""
    for line in loop((k + 1) // 2):
        upper, own = matrix + 2 * line * row, out + line * out_row
        whole = choose(2 * line + 1 < k, n // LANES * LANES, 0)
        for at in loop(whole, step=LANES):
            own[at] = lane_by_lane(upper[at, LANES], upper[row + at, LANES])
        for at in loop(n, start=whole, step=LANES):
            below = choose(2 * line + 1 < k, n - at, 0)
            own[at] = lane_by_lane(
                (upper + at).at_most(n - at, LANES), (upper + row + at).at_most(below, LANES)
            )
