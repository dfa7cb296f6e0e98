"""Arrays between Arrow and NumPy, by their buffers.

`pyarrow.array`, `pyarrow.scalar` and `to_numpy` import pandas where it is installed, which takes longer than
reading most files does.
"""

from collections.abc import Sequence
from operator import methodcaller

import numpy as np
import pyarrow as pa


def whole(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(array, pa.ChunkedArray):
        return array
    if array.num_chunks == 1:
        return array.chunk(0)
    return pa.concat_arrays(array.chunks) if array.num_chunks else pa.nulls(0, array.type)


def to_numpy(array: pa.Array | pa.ChunkedArray, null: float = np.nan) -> np.ndarray:
    """A column of numbers or truth values, with `null` for each null. It may be a read-only view."""
    array = whole(array)
    dtype = np.dtype(_DTYPES[array.type])
    if array.null_count == len(array):
        return np.full(len(array), null if len(array) else 0, dtype)
    validity, data = array.buffers()
    if array.type == pa.bool_():
        values = _bits(data, array)
    else:
        values = np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)
    return np.where(_bits(validity, array), values, dtype.type(null)) if array.null_count else values


def from_numpy(values: np.ndarray, kind: pa.DataType | None = None) -> pa.Array:
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    kind = kind or pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(data)])


def from_texts(texts: Sequence[str]) -> pa.Array:
    encoded = list(map(methodcaller("encode", "utf-8", "replace"), texts))
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def _bits(buffer: pa.Buffer, array: pa.Array) -> np.ndarray:
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8)[first : first + (skip + len(array) + 7) // 8]
    return np.unpackbits(packed, bitorder="little")[skip : skip + len(array)].view(bool)


_DTYPES = {pa.from_numpy_dtype(np.dtype(code)): code for code in "?bBhHiIqQfd"}
