"""The columns that the user gets: which leaves make each, its final type, and what becomes of nulls."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instep._base.errors import InputError, suggest
from instep._base.spark_vectors import BadValue, SparseRows
from instep.loader._leaves import Leaf, Nest, cast

_SAMPLE_ROWS = 16, 1024
_SAMPLE_BYTES = 4 << 20

Head = Callable[[list[Leaf], int], list[list[Nest]]]
"""Gives the first rows of some leaves, as pieces that each have a Nest for every leaf."""


@dataclass(frozen=True)
class Column:
    name: str
    leaves: tuple[Leaf, ...]
    type: pa.DataType
    lists: tuple[int | None, ...]
    fill: Any = None
    row_bytes: float = 0.0

    @property
    def is_vector(self) -> bool:
        return self.leaves[0].in_vector

    @property
    def ragged_levels(self) -> int:
        """Levels down to the last whose length varies. Those below it become axes of the values."""
        return max((level + 1 for level, size in enumerate(self.lists) if size is None), default=0)

    @property
    def keys(self) -> list[str]:
        """Its names in a batch."""
        if not self.ragged_levels:
            return [self.name]
        deeper = [f"{self.name}__offsets_{level}" for level in range(1, self.ragged_levels)]
        return [f"{self.name}__values", f"{self.name}__offsets", *deeper]

    def build(self, nests: Sequence[Nest]) -> pa.Array:
        """Plain values under fixed-size lists under large lists, with no nulls that NumPy cannot hold."""
        nest = self._densify(nests) if self.is_vector else nests[0]
        if len(nest.offsets) < len(self.lists):  # a file in which the column is all null has no type for it
            counts = [len(nest.values)] + [0] * (len(self.lists) - len(nest.offsets) - 1)
            nest = Nest((*nest.offsets, *(np.zeros(count + 1, np.int64) for count in counts)), pa.nulls(0))
        array = self._values(nest)
        for level in reversed(range(len(self.lists))):
            if level < self.ragged_levels:
                array = pa.LargeListArray.from_arrays(nest.offsets[level], array)
            else:
                array = self._fixed(array, nest, level)
        return array

    def empty(self) -> pa.Array:
        array = pa.array([], self.type)
        for level, size in reversed(list(enumerate(self.lists))):
            ragged = level < self.ragged_levels
            array = pa.array([], pa.large_list(array.type) if ragged else pa.list_(array.type, size))
        return array

    def _values(self, nest: Nest) -> pa.Array:
        values = nest.values
        if values.type != self.type:
            try:
                values = cast(values, self.type)
            except pa.ArrowInvalid as error:
                remedy = f" Keep it as integers with fill_nulls={{{self.name!r}: 0}}."
                integers = pa.types.is_integer(values.type)
                raise BadValue(
                    0, f"cannot become {self.type}, here or soon after: {error}.{remedy * integers}"
                ) from error
        if not values.null_count:
            return values
        if self.fill is not None:
            return values.fill_null(self.fill)
        if _lacks_nan(self.type):
            raise self._unexpected_null(nest.row_of(pc.index(values.is_null(), True).as_py()))
        return values

    def _fixed(self, items: pa.Array, nest: Nest, level: int) -> pa.Array:
        size, lengths = self.lists[level], np.diff(nest.offsets[level])
        row_of = Nest(nest.offsets[:level], items).row_of
        if (lengths != size).any():
            if (wrong := np.flatnonzero((lengths != size) & (lengths != 0))).size:
                problem = (
                    f"has {lengths[wrong[0]]} values, where {size} are expected. Check `shapes`, or the data."
                )
                raise BadValue(row_of(int(wrong[0])), problem)
            if self.fill is None and _lacks_nan(self.type):
                raise self._unexpected_null(row_of(int(np.argmin(lengths))))
            inner = [size for size in self.lists[level + 1 :] if size]
            blank = pa.repeat(pa.scalar(self.fill, self.type), math.prod(inner))
            for inner_size in reversed(inner):
                blank = pa.FixedSizeListArray.from_arrays(blank, inner_size)
            present = np.repeat(lengths != 0, size or 0)
            items = pa.concat_arrays([blank, items]).take(np.cumsum(present) * present)
        return pa.FixedSizeListArray.from_arrays(items, size)

    def _densify(self, nests: Sequence[Nest]) -> Nest:
        kinds, sizes = (cast(nest.values, pa.int64()).fill_null(-1).to_numpy() for nest in nests[:2])
        indices, values = nests[2:]
        size, lengths = self.lists[0] or 0, np.diff(values.offsets[0])
        found = np.where(kinds == 0, sizes, lengths)
        if (wrong := np.flatnonzero((found != size) & (kinds >= 0))).size:
            raise BadValue(int(wrong[0]), f"is a vector of {found[wrong[0]]}, where {size} is expected.")
        if (kinds == 1).all():
            return values
        places = np.diff(indices.offsets[0]), cast(indices.values, pa.int64()).fill_null(-1).to_numpy()
        numbers = lengths, cast(values.values, pa.float64()).to_numpy(zero_copy_only=False)
        dense = SparseRows.of_vectors(kinds == 0, places, numbers, size)[:]
        dense[kinds < 0] = np.nan if self.fill is None else self.fill
        return Nest((np.arange(len(kinds) + 1) * size,), pa.array(dense.ravel()))

    def _unexpected_null(self, row: int) -> BadValue:
        remedy = f"Give fill_nulls={{{self.name!r}: 0}}, or NaN there to read it as floats."
        return BadValue(row, f"has a null that no footer announced and {self.type} cannot hold. {remedy}")


def column_name(leaf: Leaf) -> str:
    return ".".join(leaf.path[:-1]) if leaf.in_vector else leaf.name


def select(leaves: Sequence[Leaf], wanted: Sequence[str], where: str) -> list[Leaf]:
    """The leaves of the named columns, in that order. The name of a struct stands for all its fields."""
    by_name: dict[str, list[Leaf]] = {}
    for leaf in leaves:
        for depth in range(1, len(leaf.path) + (not leaf.in_vector)):
            by_name.setdefault(".".join(leaf.path[:depth]), []).append(leaf)
    for name in wanted:
        if name not in by_name:
            raise InputError(f"{where} has no column {name!r}. {suggest(str(name), by_name)}")
    return list(dict.fromkeys(leaf for name in wanted for leaf in by_name[name]))


def declare(
    leaves: Sequence[Leaf], with_nulls: Collection[str], fill_nulls: Any, shapes: Mapping[str, Any]
) -> list[Column]:
    """The columns, as far as the footers tell."""
    grouped: dict[str, list[Leaf]] = {}
    for leaf in leaves:
        grouped.setdefault(column_name(leaf), []).append(leaf)
    for option, names in (
        ("shapes", shapes),
        ("fill_nulls", fill_nulls if isinstance(fill_nulls, Mapping) else ()),
    ):
        for name in names:
            if name not in grouped:
                raise InputError(
                    f"{option} names {name!r}, which is not being read. {suggest(str(name), grouped)}"
                )
    columns = [
        _declare(name, own, name in with_nulls, fill_nulls, shapes.get(name)) for name, own in grouped.items()
    ]
    keys = [key for column in columns for key in ([column.name] if column.is_vector else column.keys)]
    if len(set(keys)) < len(keys):
        twice = next(key for key in keys if keys.count(key) > 1)
        raise InputError(f"Two columns would both be called {twice!r}. Leave one out with `columns`.")
    return columns


def _declare(name: str, leaves: list[Leaf], has_nulls: bool, fill_nulls: Any, shape: Any) -> Column:
    kind, lists = leaves[-1].type, leaves[-1].lists
    if pa.types.is_null(kind) or leaves[0].in_vector:
        kind = pa.float64()
    if not (pa.types.is_primitive(kind) or is_text(kind)) or pa.types.is_interval(kind):
        raise InputError(f"Column {name!r} is {kind}, which has no array form. Leave it out with `columns`.")
    if shape is not None:
        sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        if len(sizes) != len(lists) or not all(
            size is None or (isinstance(size, int | np.integer) and size > 0) for size in sizes
        ):
            raise InputError(
                f"shapes[{name!r}] is {shape!r}, and the column is {leaves[-1]}. Give a length above 0, "
                f"or None, for each of its {len(lists)} levels of lists."
            )
        lists = tuple(size and int(size) for size in sizes)
    numeric = _lacks_nan(kind) or pa.types.is_floating(kind)
    fill = fill_nulls.get(name) if isinstance(fill_nulls, Mapping) else fill_nulls if numeric else None
    as_nan = isinstance(fill, float) and math.isnan(fill)
    if _lacks_nan(kind) and (as_nan or (has_nulls and fill is None)):
        kind = pa.float64()
    if fill is not None:
        try:
            fill = pa.scalar(fill).cast(kind).as_py()
        except (pa.ArrowException, TypeError) as error:
            raise InputError(
                f"fill_nulls gives {fill!r} for {name!r}, which is {leaves[-1]}: {error}."
            ) from error
    return Column(name, tuple(leaves), kind, lists, fill)


def measure(columns: Sequence[Column], head: Head) -> list[Column]:
    """Add what only the first rows tell: bytes in a row, the size of vectors, and nulls inside lists.

    Footers also give sizes, but theirs change with the layout of the files, and the order must not.
    """
    measured = {column.name: _measure(column, []) for column in columns}
    varied = [column for column in columns if column.lists or is_text(column.type)]
    leaves = [leaf for column in varied for leaf in column.leaves]
    rows = _SAMPLE_ROWS[0]
    for _ in range(2 if varied else 0):
        pieces = [dict(zip(leaves, piece, strict=True)) for piece in head(leaves, rows)]
        for column in varied:
            measured[column.name] = _measure(
                column, [[piece[leaf] for leaf in column.leaves] for piece in pieces]
            )
        affordable = _SAMPLE_BYTES // max(1, sum(measured[column.name].row_bytes for column in varied))
        rows = int(np.clip(affordable, *_SAMPLE_ROWS))
    for column in measured.values():
        if column.is_vector and column.ragged_levels:
            raise InputError(
                f"The first rows of {column.name!r} hold no vector, so its size is unknown. "
                f"Give shapes={{{column.name!r}: SIZE}}."
            )
    return list(measured.values())


def _measure(column: Column, pieces: list[list[Nest]]) -> Column:
    rows = max(1, sum(piece[0].rows for piece in pieces))
    nests = [piece[-1] for piece in pieces]
    if column.is_vector and column.ragged_levels:
        sizes = (
            size or length
            for piece in pieces
            for size, length in zip(
                piece[1].values.to_pylist(), np.diff(piece[3].offsets[0]).tolist(), strict=True
            )
        )
        column = replace(column, lists=(next(filter(None, sizes), None),))
    value_bytes = 8 if is_text(column.type) else max(1, column.type.bit_width // 8)
    if column.ragged_levels:
        lists = sum(len(offsets) - 1 for nest in nests for offsets in nest.offsets)
        row_bytes = (sum(len(nest.values) for nest in nests) * value_bytes + 8 * lists) / rows
    else:
        row_bytes = value_bytes * math.prod(size for size in column.lists if size)
    if is_text(column.type):
        texts = (pc.sum(pc.binary_length(cast(nest.values, column.type))).as_py() for nest in nests)
        row_bytes += sum(filter(None, texts)) / rows
    fixed = column.lists and not column.ragged_levels
    gaps = (
        nest.values.null_count or (fixed and not all(np.diff(at).all() for at in nest.offsets))
        for nest in nests
    )
    as_floats = _lacks_nan(column.type) and column.fill is None and any(gaps)
    return replace(column, row_bytes=row_bytes, type=pa.float64() if as_floats else column.type)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_large_string(kind) or pa.types.is_large_binary(kind)


def _lacks_nan(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_boolean(kind)
