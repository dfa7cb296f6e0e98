"""A rank's rows, in files on the executor's disk that have no names.

The files are mapped, so the operating system keeps in memory as much of them as fits, and removes them
however the task ends.
"""

import math
import mmap
import os
import tempfile
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from instep._base.spark_vectors import SparseRows
from instep.spark._columns import Rows, check_same_shape

# Fuller rows are made dense once, and not in every epoch. They then take at most 4 times the room.
_FULL = 1 / 8
_DENSE_CELLS = 1 << 20  # made at a time


class Spool:
    """One column. It stays sparse if its first rows were, and were mostly empty."""

    def __init__(self, name: str, first: Rows, undo: ExitStack) -> None:
        self._name, self.shape = name, list(first.shape[1:])
        self._sparse = isinstance(first, SparseRows) and len(first.values) < _FULL * math.prod(first.shape)
        self._values = _File(first.values.dtype if isinstance(first, SparseRows) else first.dtype, undo)
        if self._sparse:
            self._ends, self._indices = _File(np.int64, undo), _File(np.int32, undo)
            self._ends.write(np.zeros(1, np.int64))
        self._count = 0

    def append(self, rows: Rows) -> None:
        check_same_shape(self._name, [self.shape, rows.shape[1:]])
        self._count += rows.shape[0]
        if not self._sparse:
            step = max(1, _DENSE_CELLS // max(1, math.prod(self.shape)))
            for start in range(0, rows.shape[0], step):
                self._values.write(rows[start : start + step])
            return
        sparse = rows if isinstance(rows, SparseRows) else SparseRows.of(rows)
        self._ends.write(sparse.ends[1:] + self._values.count)
        self._indices.write(sparse.indices)
        self._values.write(sparse.values)

    def rows(self) -> Rows:
        if self._sparse:
            return SparseRows(self._ends.read(), self._indices.read(), self._values.read(), self.shape[0])
        return self._values.read().reshape(self._count, *self.shape)


class _File:
    def __init__(self, dtype: DTypeLike, undo: ExitStack) -> None:
        self._folder = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or tempfile.gettempdir()
        self._file = undo.enter_context(tempfile.TemporaryFile(dir=self._folder, buffering=0))  # noqa: SIM115
        self._dtype, self.count = np.dtype(dtype), 0

    def write(self, array: NDArray[Any]) -> None:
        rest = np.ascontiguousarray(array, self._dtype).reshape(-1).view(np.uint8)
        try:
            while rest.size:
                rest = rest[self._file.write(rest.data) :]
        except OSError as error:
            raise OSError(
                f"rows cannot be kept in {self._folder}: {error.strerror}. "
                "Raise num_proc, or set spark.local.dir to a larger disk."
            ) from error
        self.count += array.size

    def read(self) -> NDArray[Any]:
        if not self.count:
            return np.empty(0, self._dtype)
        return np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), self._dtype)
