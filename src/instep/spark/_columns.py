"""Arrow columns of scalars, nested arrays or Spark vectors, checked and turned into NumPy rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from instep._base.errors import InputError
from instep._base.spark_vectors import BadValue, SparseRows

KEY, MARK = "key", "mark"  # the columns that the driver adds to a fit's rows


Rows = NDArray[Any] | SparseRows


def decode(name: str, column: pa.Array, precision: str) -> Rows:
    """Whole numbers and booleans become int64, and all others `precision`."""
    _refuse_nulls(name, column)
    if pa.types.is_struct(column.type):
        return _vectors(name, column, precision)
    shape = [len(column)]
    while pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        shape.append(_common_length(name, pc.list_value_length(column).to_numpy()))
        column = column.flatten()
        _refuse_nulls(name, column)
    return _numbers(name, column, precision).reshape(shape)


def check_same_shape(name: str, shapes: Sequence[Sequence[int]]) -> None:
    for shape in shapes:
        if list(shape) != list(shapes[0]):
            raise _uneven(name, *(" x ".join(map(str, sizes)) for sizes in (shapes[0], shape)))


def fitted_shape(name: str, found: Sequence[int], wanted: Sequence[int | None], setting: str) -> list[int]:
    """The shape of one row. A first size of -1 or None in `wanted` stands for the batch."""
    row = [size or 0 for size in (wanted[1:] if wanted and wanted[0] in (-1, None) else wanted)]
    if not all(size > 0 for size in row) or math.prod(row) != math.prod(found):
        raise InputError(
            f"Column {name!r} has {math.prod(found)} values in a row, which do not fit the shape "
            f"{list(wanted)} in {setting}. Give -1, and then sizes whose product is {math.prod(found)}."
        )
    return [size or 0 for size in row]


def _vectors(name: str, column: pa.StructArray, precision: str) -> Rows:
    kinds, sizes, indices, values = column.flatten()
    _refuse_nulls(name, values)
    dense = kinds.to_numpy() == 1
    counts = pc.list_value_length(values).to_numpy()
    width = _common_length(name, np.where(dense, counts, sizes.fill_null(0).to_numpy()))
    numbers = _numbers(name, values.flatten(), precision)
    if dense.all():
        return numbers.reshape(len(column), width)
    places = pc.list_value_length(indices).fill_null(0).to_numpy(), indices.flatten().fill_null(-1).to_numpy()
    try:
        return SparseRows.of_vectors(~dense, places, (counts, numbers), width)
    except BadValue as bad:
        raise InputError(f"Column {name!r} {bad} Make the vectors again.") from None


def _numbers(name: str, column: pa.Array, precision: str) -> NDArray[Any]:
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return column.to_numpy(zero_copy_only=False).astype(np.int64)
    given = (column.cast(pa.float64()) if pa.types.is_decimal(column.type) else column).to_numpy(False)
    with np.errstate(over="ignore"):
        numbers = given.astype(precision)
    if not (finite := np.isfinite(numbers)).all():
        value = given[finite.argmin()]
        words = f"{value:g}, which is too large for {precision}" if np.isfinite(value) else f"{value}"
        raise InputError(
            f"Column {name!r} holds {words.replace('nan', 'NaN')}. Drop, fill or scale such values first."
        )
    return numbers


def _refuse_nulls(name: str, column: pa.Array) -> None:
    if column.null_count:
        raise InputError(f"Column {name!r} holds a null. Drop or fill such rows first, as df.dropna() does.")


def _common_length(name: str, lengths: NDArray[Any]) -> int:
    if not lengths.size:
        return 0
    if lengths.min() != lengths.max():
        raise _uneven(name, lengths.min(), lengths.max())
    return int(lengths[0])


def _uneven(name: str, one: object, other: object) -> InputError:
    return InputError(
        f"Column {name!r} has rows of uneven length: {one} values in one, and {other} in another. "
        "Pad or cut them to one length."
    )
