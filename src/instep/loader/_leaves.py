"""Any Arrow column as Parquet sees it: leaves, each a plain value under zero or more levels of lists."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from instep._base.spark_vectors import VECTOR_FIELDS


@dataclass(frozen=True)
class Leaf:
    """`path` has the struct fields that lead to it. `lists` has each level's length, or None if it varies."""

    path: tuple[str, ...]
    type: pa.DataType
    lists: tuple[int | None, ...] = ()
    in_vector: bool = False

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def __str__(self) -> str:
        text = str(self.type).removeprefix("large_")
        for size in reversed(self.lists):
            text = f"list<{text}>" + (f"[{size}]" if size else "")
        return text


class Nest(NamedTuple):
    """A leaf's data. Each level's offsets start at 0, and a null list is empty."""

    offsets: tuple[NDArray[np.int64], ...]
    values: pa.Array

    @property
    def rows(self) -> int:
        return len(self.offsets[0]) - 1 if self.offsets else len(self.values)

    def row_of(self, value: int) -> int:
        for offsets in reversed(self.offsets):
            value = int(np.searchsorted(offsets, value, side="right")) - 1
        return value


def leaves_of(schema: pa.Schema) -> list[Leaf]:
    """In the order of Parquet's column numbers."""
    return [leaf for field in schema for leaf in _descend(field.type, (field.name,), (), False)]


def _descend(
    kind: pa.DataType, path: tuple[str, ...], lists: tuple[int | None, ...], in_vector: bool
) -> Iterator[Leaf]:
    if isinstance(kind, pa.BaseExtensionType):
        yield from _descend(kind.storage_type, path, lists, in_vector)
    elif pa.types.is_map(kind):
        yield from _descend(kind.key_type, (*path, "key"), (*lists, None), False)
        yield from _descend(kind.item_type, (*path, "value"), (*lists, None), False)
    elif pa.types.is_struct(kind):
        vector = not lists and [field.name for field in kind] == VECTOR_FIELDS
        for field in kind:
            yield from _descend(field.type, (*path, field.name), lists, vector)
    elif _is_list(kind):
        yield from _descend(
            kind.value_type, path, (*lists, getattr(kind, "list_size", None) or None), in_vector
        )
    else:
        yield Leaf(path, plain_type(kind), lists, in_vector)


def split(array: pa.Array) -> list[Nest]:
    """The data of each leaf of `array`."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return split(array.storage)
    if not kind.num_fields:
        return [Nest((), array)]
    if pa.types.is_struct(kind):
        return [nest for field in array.flatten() for nest in split(field)]
    if pa.types.is_map(kind):
        array = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    offsets = np.zeros(len(array) + 1, np.int64)
    np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy(), out=offsets[1:])
    return [Nest((offsets, *nest.offsets), nest.values) for nest in split(array.flatten())]


def plain_type(kind: pa.DataType) -> pa.DataType:
    """One type for all the ways to store the same thing, so that files may differ in them."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if pa.types.is_decimal(kind):
        return pa.float64()
    if pa.types.is_timestamp(kind):
        return pa.timestamp(kind.unit)
    if pa.types.is_date(kind):
        return pa.date32()
    if pa.types.is_time(kind):
        return pa.duration("ns")
    if "string" in str(kind):
        return pa.large_string()
    return pa.large_binary() if "binary" in str(kind) else kind


def cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_time(values.type):
        values = values.cast(pa.time64("ns")).view(pa.int64())
    if pa.types.is_decimal(values.type):
        # Arrow's direct cast can be one step off the nearest float.
        values = values.cast(pa.string())
    return values if values.type == kind else values.cast(kind)


def _is_list(kind: pa.DataType) -> bool:
    return kind.num_fields == 1 and hasattr(kind, "value_type")
