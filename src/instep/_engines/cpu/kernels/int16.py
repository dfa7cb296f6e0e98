"""Products with a fixed matrix in 16-bit integers, which x86 multiplies faster than float32.

Each row of either operand is scaled to the length LENGTH and rounded. So every number fits 16 bits, and by
Cauchy-Schwarz no sum overflows 32. The sums are exact, so a row's result owes nothing to the other rows or to
the threads. The rounding is about that of float16.
"""

import math
from functools import cache

import torch
from llvmlite import ir

from instep._engines.cpu.kernels.calls import Compiled
from instep._jit.calls import Filled
from instep._jit.flow import Record, blocks, loop, when
from instep._jit.target import Target
from instep._jit.values import LANE, Int, Real, Reals, Variable, emit, intrinsic, real_type, target

LENGTH = 32767.0
ROWS = 6  # of a register block
BLOCK = 12 * ROWS  # rows that stay in the second-level cache while the matrix passes
_SHORT = ir.IntType(16)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits


def runs_on(cpu: Target) -> bool:
    return {32: "+avx2", 64: "+avx512bw"}.get(cpu.vector_bytes) in cpu.features.split(",")


class Int16Linear(torch.nn.Module):
    """x @ weight.T + bias. With `epsilon`, each row of x is first divided by its root mean square."""

    def __init__(
        self,
        cpu: Target,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        epsilon: float | None = None,
        relu: bool = False,
    ) -> None:
        super().__init__()
        self._columns, self._depth = weight.shape
        assert self._columns % cpu.panel == 0 and self._depth % cpu.lanes == 0
        units = weight.norm(dim=1).clamp_min(1e-30) / LENGTH
        whole = (weight / units[:, None]).round_().to(torch.int16)
        self._kernel = _compiled(cpu)
        self._fields = {
            "packed": whole.view(torch.int32).unflatten(0, (-1, cpu.panel)).transpose(1, 2).contiguous(),
            "units": units,
            "bias": torch.zeros(self._columns) if bias is None else bias,
            "columns": self._columns,
            "depth": self._depth,
            "normalises": epsilon is not None,
            "epsilon": float(epsilon or 0),
            "floor": 0.0 if relu else -math.inf,
        }

    def forward(self, x: torch.Tensor, add_to: torch.Tensor | None = None) -> torch.Tensor:
        assert x.dtype == torch.float32 and (add_to is None or add_to.is_contiguous())
        out = x.new_empty(*x.shape[:-1], self._columns) if add_to is None else add_to
        rows, threads = x.reshape(-1, self._depth).contiguous(), torch.get_num_threads()
        self._kernel(
            [
                Filled(
                    Product,
                    **self._fields,
                    x=own,
                    rows=len(own),
                    out=result,
                    adds=add_to is not None,
                    whole=x.new_empty(BLOCK, self._depth // 2),
                    row_units=x.new_empty(BLOCK),
                )
                for own, result in zip(
                    rows.chunk(threads), out.view(-1, self._columns).chunk(threads), strict=True
                )
            ]
        )
        return out


@cache
def _compiled(cpu: Target) -> Compiled:
    return Compiled(int16_product, cpu)


class Product(Record):
    """A pair of neighbouring integers takes the place of one real."""

    x: Reals  # (rows, depth)
    packed: Reals  # (panels, depth / 2, panel)
    units: Reals  # (columns,): what 1 stands for in each
    bias: Reals
    out: Reals  # (rows, columns)
    whole: Reals  # room for (BLOCK, depth / 2)
    row_units: Reals  # room for (BLOCK,)
    rows: Int
    columns: Int
    depth: Int
    adds: Int
    normalises: Int
    epsilon: Real
    floor: Real


def int16_product(job: Product) -> None:
    for first, count in blocks(job.rows, BLOCK):
        for row in loop(count):
            _round_row(job, job.x + (first + row) * job.depth, row)
        for column in loop(job.columns, step=target().panel):
            for row in loop(count, step=ROWS):
                _block(job, row, count, column, job.out + (first + row) * job.columns + column)


def _round_row(job: Product, x: Reals, row: Int) -> None:
    lanes, squares = target().lanes, Variable(Real.of(0.0, target().lanes))
    for at in loop(job.depth, step=lanes):
        squares.value = x[at, lanes].times_plus(x[at, lanes], squares.value)
    total = squares.value.total()
    unit = _root(total + 1e-30) / LENGTH
    for at in loop(job.depth, step=lanes):
        bits = emit().bitcast(
            x[at, lanes].times_plus(Real.of(1.0) / unit, _ROUNDER).llvm, ir.VectorType(LANE, lanes)
        )
        pairs = emit().bitcast(emit().trunc(bits, ir.VectorType(_SHORT, lanes)), real_type(lanes // 2))
        job.whole[(row * job.depth + at) >> 1] = Real(pairs)
    size = _root(total / Real(emit().sitofp(job.depth.llvm, real_type())) + job.epsilon)
    job.row_units[row] = (unit / size).where(job.normalises > 0, unit)


def _block(job: Product, first: Int, count: Int, column: Int, out: Reals) -> None:
    """ROWS rows of one panel. Those past `count` are summed from whatever lies there, and not stored."""
    lanes, panel, pairs = target().lanes, target().panel, job.depth >> 1
    places, zero = range(0, panel, lanes), ir.Constant(ir.VectorType(LANE, lanes), None)
    sums = [[Variable(Int(zero)) for _ in places] for _ in range(ROWS)]
    left, right = job.whole + first * pairs, job.packed + column * pairs
    for at in loop(pairs):
        weights = [(right + at * panel)[place, lanes] for place in places]
        for row in range(ROWS):
            pair = weights[0].like((left + row * pairs)[at, 1])
            for total, weight in zip(sums[row], weights, strict=True):
                total.value += _pair_products(pair, weight)
    for row in range(ROWS):
        with when(first + row < count):
            for total, place in zip(sums[row], places, strict=True):
                value = (
                    Real(emit().sitofp(total.value.llvm, real_type(lanes))) * job.row_units[first + row, 1]
                )
                value = value.times_plus(job.units[column + place, lanes], job.bias[column + place, lanes])
                value, at = value.like(job.floor).where(value < job.floor, value), row * job.columns + place
                out[at] = (out[at, lanes] + value).where(job.adds > 0, value)


def _pair_products(a: Real, b: Real) -> Int:
    """For each lane, a0 b0 + a1 b1."""
    name = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}[a.width]
    shorts = (emit().bitcast(own.llvm, ir.VectorType(_SHORT, 2 * a.width)) for own in (a, b))
    return Int(intrinsic(name, ir.VectorType(LANE, a.width), *shorts))


def _root(value: Real) -> Real:
    return Real(intrinsic("llvm.sqrt.f32", value.llvm.type, value.llvm))
