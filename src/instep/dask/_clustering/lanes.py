"""Sixteen float32 values as one Numba value, which LLVM keeps in the vector registers of any CPU.

Numba vectorises long loops. It cannot hold a block of sums in registers, which is what a GEMM needs.
Arrays must be C-contiguous, and nothing here checks bounds.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16

_FLOAT, _INDEX = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)


class _LanesType(types.Type):
    pass


_lanes = _LanesType("float32x16")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, models: Any, numba_type: Any) -> None:
        super().__init__(models, numba_type, _VECTOR)


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, count: int) -> Any:
    """Where `count` items lie, `offset` items into the array, and their vector type."""
    data = context.make_array(array_type)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(array_type.dtype), count)
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer()), vector


def _read(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, count: int) -> Any:
    return builder.load(_address(context, builder, array_type, array, offset, count)[0], align=4)


def _read_doubles(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    four = _read(context, builder, array_type, array, offset, 4)
    return (
        four if array_type.dtype == types.float64 else builder.fpext(four, ir.VectorType(ir.DoubleType(), 4))
    )


def _write(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, value: Any) -> None:
    builder.store(value, _address(context, builder, array_type, array, offset, value.type.count)[0], align=4)


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, len(order)), order))


def _repeat(builder: Any, value: Any, count: int) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, count), None), value, _INDEX(0))
    return _shuffle(builder, one, one, [0] * count)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _lanes(types.float32), lambda context, builder, _, args: _repeat(builder, args[0], LANES)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    return _lanes(array, types.intp), lambda context, builder, _, args: _read(
        context, builder, array, args[0], args[1], LANES
    )


@intrinsic
def load_splat(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        item = _read(context, builder, array, args[0], args[1], 1)
        return _shuffle(builder, item, item, [0] * LANES)

    return _lanes(array, types.intp), emit


@intrinsic
def store(_: Any, target: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        _write(context, builder, target, *args)

    return types.void(target, types.intp, _lanes), emit


@intrinsic
def multiply_add(_: Any, first: Any, second: Any, addend: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.fmuladd.v16f32"), args)

    return _lanes(_lanes, _lanes, _lanes), emit


@intrinsic
def if_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[3])

    return _lanes(_lanes, _lanes, _lanes, _lanes), emit


@intrinsic
def shift_and_transpose(
    _: Any, rows: Any, width: Any, first: Any, column: Any, origin: Any, scale: Any, panel: Any
) -> Any:
    """panel[column + j, i] = (rows[first + i, column + j] - origin[column + j]) * scale; i < 16, j < 4."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        rows_value, width, first, column, origin_value, scale, panel_value = args
        subtrahend = _read_doubles(context, builder, origin, origin_value, column)
        factor, number = _repeat(builder, scale, 4), column.type

        def shifted(row: int) -> Any:
            offset = builder.add(builder.mul(builder.add(first, number(row)), width), column)
            four = builder.fsub(_read_doubles(context, builder, rows, rows_value, offset), subtrahend)
            return builder.fptrunc(builder.fmul(four, factor), ir.VectorType(_FLOAT, 4))

        # Two 4 x 4 transposes side by side, in the shuffles that cost one instruction each.
        low, high = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
        even, odd = [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]
        for half in (0, 8):
            a, b, c, d = (
                _shuffle(builder, shifted(half + row), shifted(half + row + 4), list(range(8)))
                for row in range(4)
            )
            pairs = [
                (_shuffle(builder, a, b, order), _shuffle(builder, c, d, order)) for order in (low, high)
            ]
            for j, (pair, order) in enumerate((pair, order) for pair in pairs for order in (even, odd)):
                offset = builder.add(builder.mul(column, number(LANES)), number(j * LANES + half))
                _write(
                    context, builder, panel, panel_value, offset, _shuffle(builder, pair[0], pair[1], order)
                )

    return types.void(rows, types.intp, types.intp, types.intp, origin, types.float64, panel), emit


@intrinsic
def add_four(_: Any, target: Any, target_offset: Any, source: Any, source_offset: Any, weight: Any) -> Any:
    """Add `weight` times four items of `source` to four float64 items of `target`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        term = builder.fmul(
            _read_doubles(context, builder, source, args[2], args[3]), _repeat(builder, args[4], 4)
        )
        total = builder.fadd(_read_doubles(context, builder, target, args[0], args[1]), term)
        _write(context, builder, target, args[0], args[1], total)

    return types.void(target, types.intp, source, types.intp, types.float64), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start bringing an item into the cache. An offset past the end does no harm."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = builder.bitcast(
            _address(context, builder, array, args[0], args[1], 1)[0], cgutils.voidptr_t
        )
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INDEX, _INDEX, _INDEX])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INDEX(0), _INDEX(3), _INDEX(1)])

    return types.void(array, types.intp), emit
