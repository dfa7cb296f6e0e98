"""Cut a column of many batches into NumPy arrays, without copying where the type allows."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from instep.loader._columns import Column, is_text


def cut(column: Column, array: pa.Array, batches: int) -> list[Iterator[NDArray[Any]]]:
    """For each of the column's keys, its arrays in `batches` batches of equal size."""
    size = len(array) // batches
    levels = []
    for _ in range(column.ragged_levels):
        offsets = array.offsets.to_numpy()
        levels.append(offsets - offsets[0] if offsets[0] else offsets)
        array = array.flatten()
    shape = [size for size in column.lists[column.ragged_levels :] if size]
    for _ in shape:
        array = array.flatten()
    if not levels and not is_text(column.type):
        return [iter(_to_numpy(array).reshape(batches, size, *shape))]

    bounds = np.arange(batches + 1) * size
    rebased = []
    for offsets in levels:
        rebased.append(_rebased(offsets, bounds))
        bounds = offsets[bounds]
    return [_pieces(array, bounds, shape), *rebased]


def _rebased(offsets: NDArray[np.int64], bounds: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
    for start, stop in pairwise(bounds):
        yield offsets[start : stop + 1] - offsets[start]


def _pieces(array: pa.Array, bounds: NDArray[np.int64], shape: list[int]) -> Iterator[NDArray[Any]]:
    edges = bounds * int(np.prod(shape))
    spans = pairwise(edges)
    if is_text(array.type):  # Python's strings are large, so they are made one batch at a time
        return (array[start:stop].to_numpy(zero_copy_only=False).reshape(-1, *shape) for start, stop in spans)
    values = _to_numpy(array)
    return (values[start:stop].reshape(-1, *shape) for start, stop in spans)


def _to_numpy(array: pa.Array) -> NDArray[Any]:
    """The array is the loader's own, so the view of it may be writable, as torch wants."""
    values = array.to_numpy(zero_copy_only=False)
    if values.flags.writeable:
        return values
    if values.size and array.buffers()[1].is_mutable and array.type.bit_width == 8 * values.itemsize:
        return np.frombuffer(array.buffers()[1], values.dtype, len(array), array.offset * values.itemsize)
    return values.copy()
