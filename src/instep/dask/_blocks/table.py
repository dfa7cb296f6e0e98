"""The user's data, of whatever kind, as blocks of float rows; and results in the kind that came in."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from sklearn.utils import check_array

from instep._base.errors import InputError, listing
from instep.dask._blocks.arrays import Array, float_type, namespace, on_device, to_host


@dataclass(frozen=True)
class BlockSchema:
    """What every block must look like. It travels to the workers."""

    width: int
    dtype: np.dtype
    names: tuple[str, ...] | None

    def rows(self, block: Any, number: int | None) -> Array:
        """The block as an array of floats, with NaN for nulls. No copy is made if it is one already."""
        if hasattr(block, "iloc"):
            try:
                block = block.to_numpy(dtype=self.dtype, na_value=np.nan)
            except (TypeError, ValueError) as error:
                bad = [repr(name) for name, kind in block.dtypes.items() if kind.kind not in "biuf"]
                raise InputError(
                    f"{_place(number)} holds other things than numbers in column {listing(bad)}: {error}. "
                    "Convert or drop the column."
                ) from None
        if not (isinstance(block, np.ndarray) or on_device(block)):
            raise InputError(
                f"{_place(number)} is a {type(block).__name__}, but blocks must be dense NumPy or CuPy "
                "arrays. For sparse blocks, use X.map_blocks(lambda block: block.toarray())."
            )
        if block.ndim != 2 or block.shape[1] != self.width:
            raise InputError(
                f"{_place(number)} has the shape {block.shape}, but X declares {self.width} columns. "
                "Give every row the same length."
            )
        if isinstance(block, np.ma.MaskedArray):
            return np.ma.filled(block.astype(self.dtype), np.nan)
        return namespace(block).asarray(block, dtype=self.dtype)

    def check_finite(self, rows: Array, number: int | None) -> None:
        xp = namespace(rows)
        finite = xp.isfinite(rows)
        if bool(finite.all()):
            return
        row, column = divmod(int(xp.argmin(finite)), self.width)
        value = float(rows[row, column])
        raise InputError(
            f"{_place(number)} holds {'NaN or a null' if np.isnan(value) else value} in its row {row}, "
            f"column {repr(self.names[column]) if self.names else column} (counting from 0). "
            "Drop or fill such values first."
        )


def _place(number: int | None) -> str:
    return "X" if number is None else f"Block {number} of X"


def is_dask_frame(data: Any) -> bool:
    """A Dask DataFrame or Series. Asking does not import pandas."""
    frames = sys.modules.get("dask.dataframe")
    return frames is not None and isinstance(data, frames.DataFrame | frames.Series)


class Table:
    """A Dask array, a Dask DataFrame, or data in this process's memory.

    If `names` is given, a frame's columns are taken by those names.
    """

    def __init__(self, data: Any, names: Sequence[str] | None = None) -> None:
        self.lazy = isinstance(data, da.Array) or is_dask_frame(data)
        self.is_frame = is_dask_frame(data) or hasattr(data, "iloc")
        if not (self.lazy or self.is_frame or on_device(data)):
            data = _local_array(data)
        if data.ndim != 2:
            raise InputError(
                f"X must have 2 dimensions, rows and columns, but it has {data.ndim}. "
                "Reshape your data with X.reshape(-1, 1), or X.to_frame(), if it is one column."
            )
        self.data, self.schema = _frame(data, names) if self.is_frame else _array(data)
        if self.schema.width == 0:
            raise InputError("X has no columns.")

    def blocks(self) -> list[Any]:
        """The blocks in row order: Dask's delayed values, or slices of local data."""
        if self.lazy:
            delayed = self.data.to_delayed()
            return delayed if self.is_frame else list(delayed.ravel())
        rows = self.schema.rows(self.data, None)
        step = max(1, (1 << 22) // self.schema.width)
        return [rows[start : start + step] for start in range(0, max(1, len(rows)), step)]

    def map_rows(self, function: Callable[[Array], Array], columns: Sequence[Any] | None, dtype: Any) -> Any:
        """Apply `function` to each block, lazily. With `columns=None` it gives one value a row."""
        apply = partial(_apply, function, self.schema, columns, np.dtype(dtype))
        if not self.lazy:
            return apply(self.data, None)
        if self.is_frame:
            from dask.dataframe.utils import make_meta

            meta = apply(make_meta(self.data), None)
            return self.data.map_partitions(_apply_to_partition, apply, meta=meta)
        chunks = (self.data.chunks[0],) if columns is None else (self.data.chunks[0], (len(columns),))
        return self.data.map_blocks(
            partial(_apply_to_chunk, apply),
            chunks=chunks,
            drop_axis=1 if columns is None else None,
            meta=da.utils.meta_from_array(self.data, ndim=len(chunks), dtype=dtype),
        )


def _local_array(data: Any) -> np.ndarray:
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float_type(data.dtype)), np.nan)
    try:
        return check_array(data, ensure_all_finite=False, input_name="X")
    except ValueError as error:
        raise InputError(f"X cannot be used: {error}") from None


def _array(data: Any) -> tuple[Any, BlockSchema]:
    if data.dtype.kind not in "biuf":
        raise InputError(f"X holds {data.dtype}, not real numbers. Convert it with X.astype(float).")
    if isinstance(data, da.Array):
        if np.isnan(data.shape[1]):
            data = data.copy().compute_chunk_sizes()
        if data.numblocks[1] > 1:
            data = data.rechunk({1: -1})
    return data, BlockSchema(int(data.shape[1]), float_type(data.dtype), None)


def _frame(data: Any, wanted: Sequence[str] | None) -> tuple[Any, BlockSchema]:
    names = list(data.columns)
    named = all(isinstance(name, str) for name in names)
    if named and len(set(names)) < len(names):
        repeated = [repr(name) for name in dict.fromkeys(names) if names.count(name) > 1]
        raise InputError(f"X has more than one column named {listing(repeated)}. Rename them.")
    if named and wanted is not None and names != list(wanted):
        present = set(names)
        if missing := [repr(name) for name in wanted if name not in present]:
            raise InputError(
                f"X lacks the column {listing(missing)}, which fit saw. It has: {listing(names)}."
            )
        names = list(wanted)
        data = data[names]
    for name, dtype in data.dtypes.items():
        if dtype.kind not in "biuf":
            raise InputError(
                f"Column {name!r} of X holds {dtype}, not numbers. Convert or drop it; "
                "a column of lists must become one column for each item."
            )
    single = all(dtype == np.float32 for dtype in data.dtypes)
    return data, BlockSchema(
        len(names), float_type("f4" if single else "f8"), tuple(names) if named else None
    )


def _apply(
    function: Callable[[Array], Array],
    schema: BlockSchema,
    columns: Sequence[Any] | None,
    dtype: np.dtype,
    block: Any,
    number: int | None,
) -> Any:
    rows = schema.rows(block, number)
    schema.check_finite(rows, number)
    if len(rows):
        values = function(rows).astype(dtype, copy=False)
    else:
        values = namespace(rows).empty((0,) if columns is None else (0, len(columns)), dtype)
    if not hasattr(block, "iloc"):
        return values
    import pandas as pd

    if columns is None:
        return pd.Series(to_host(values), index=block.index)
    return pd.DataFrame(to_host(values), index=block.index, columns=list(columns))


def _apply_to_chunk(apply: Callable[..., Any], block: Any, block_id: Any = None) -> Any:
    return apply(block, block_id[0])


def _apply_to_partition(block: Any, apply: Callable[..., Any], partition_info: Any = None) -> Any:
    return apply(block, partition_info["number"] if partition_info else None)
