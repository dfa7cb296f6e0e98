"""Arrow columns of scalars, nested arrays or Spark vectors, checked and turned into NumPy rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from instep._base.errors import InputError

VECTOR_FIELDS = ["type", "size", "indices", "values"]
KEY, MARK = "key", "mark"  # the columns that the driver adds to a fit's rows


@dataclass(frozen=True)
class SparseRows:
    """Compressed rows. Indexing gives dense ones, so that only a batch is ever dense."""

    ends: NDArray[np.int64]  # of each row's entries, after a first 0
    indices: NDArray[np.int32]
    values: NDArray[Any]
    width: int

    @classmethod
    def of(cls, dense: NDArray[Any]) -> "SparseRows":
        rows, indices = dense.nonzero()
        ends = np.searchsorted(rows, np.arange(len(dense) + 1))
        return cls(ends, indices.astype(np.int32), dense[rows, indices], dense.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ends) - 1, self.width

    def __getitem__(self, rows: NDArray[np.int64] | slice) -> NDArray[Any]:
        starts = self.ends[:-1][rows]
        counts = self.ends[1:][rows] - starts
        entries = _runs(starts, counts)
        dense = np.zeros((len(starts), self.width), self.values.dtype)
        places = np.repeat(np.arange(len(starts)) * self.width, counts) + self.indices[entries]
        dense.ravel()[places] = self.values[entries]
        return dense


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
    """Spark's layout: type 0 is sparse, and type 1 is dense, with no size and no indices."""
    kinds, sizes, indices, values = column.flatten()
    _refuse_nulls(name, values)
    dense = kinds.to_numpy() == 1
    counts = pc.list_value_length(values).to_numpy()
    width = _common_length(name, np.where(dense, counts, sizes.fill_null(0).to_numpy()))
    numbers = _numbers(name, values.flatten(), precision)
    if dense.all():
        return numbers.reshape(len(column), width)
    places = indices.flatten().to_numpy()
    if places.size != counts[~dense].sum() or (places.size and not 0 <= places.min() <= places.max() < width):
        raise InputError(
            f"Column {name!r} has a sparse vector whose indices do not match its values, or lie outside its "
            f"size, {width}. Make the vectors again."
        )
    if dense.any():
        given, places = places, _runs(np.zeros_like(counts), counts)
        places[np.repeat(~dense, counts)] = given
    ends = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
    return SparseRows(ends, places.astype(np.int32), numbers, width)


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


def _runs(starts: NDArray[Any], counts: NDArray[Any]) -> NDArray[np.int64]:
    """The ranges of `counts` numbers from `starts`, end to end."""
    return np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())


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
