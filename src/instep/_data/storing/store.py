"""Where large arrays live while data is read: in memory, or in mapped .npy files."""

import io
import math
import shutil
from itertools import count
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from instep._base.errors import InputError
from instep._base.host.machine import usable_memory
from instep._base.spelling import setting


class BelongsOnDisk(Exception):
    """The data has turned out larger than its files let one expect."""


class Store:
    """Makes arrays in `folder`, or in memory if that is None."""

    def __init__(self, folder: Path | None = None, most: float = math.inf) -> None:
        self._folder, self._most = folder, most
        self._numbers = count()

    def check_room(self, size: int) -> None:
        if size < 1 << 27:
            return
        room = usable_memory() if self._folder is None else shutil.disk_usage(self._folder).free
        if size > room:
            place, remedy = (
                ("memory", f"Pass {setting('cache', 'always')}")
                if self._folder is None
                else (self._folder, "Set INSTEP_CACHE")
            )
            raise InputError(
                f"The data needs {size / 1e9:,.1f} GB, and {place} has room for {room / 1e9:,.1f}. "
                f"{remedy} to use a larger disk, or lower {setting('max_gap')} if you raised it."
            )

    def empty(self, shape: tuple[int, int], dtype: Any) -> np.ndarray:
        self.check_room(math.prod(shape) * np.dtype(dtype).itemsize)
        if self._folder is None:
            return np.empty(shape, dtype)
        return np.asarray(npy.open_memmap(self._folder / f"{next(self._numbers)}.npy", "w+", dtype, shape))

    def growing(self, width: int, most_rows: int = 0) -> "GrowingMatrix":
        """`most_rows` is 0 unless the format says."""
        if 8 * width * most_rows > self._most:
            raise BelongsOnDisk
        self.check_room(8 * width * most_rows)
        return GrowingMatrix(width, self._folder and self._folder / f"{next(self._numbers)}.npy", most_rows)


class GrowingMatrix:
    """Float64 rows, appended. It grows in place, so its peak is its size."""

    def __init__(self, width: int, path: Path | None, most_rows: int = 0) -> None:
        self.rows, self._width, self._path = 0, width, path
        self._room = np.empty((0 if path else most_rows, width))  # takes no memory until it is written
        self._only: np.ndarray | None = None  # a single block needs no copy
        self._memory = io.BytesIO()
        if path:
            with path.open("wb") as file:
                self._write_header(file)

    def append(self, block: np.ndarray) -> None:
        if len(self._room) > len(block):
            self._room[self.rows : self.rows + len(block)] = block
            self._only = self._room[: self.rows + len(block)]
            self.rows += len(block)
            return
        block = np.ascontiguousarray(block, np.float64)
        if self._path:
            with self._path.open("ab") as file:
                file.write(block.data)
        elif not self.rows:
            self._only = block
        else:
            if self._only is not None:
                self._memory.write(self._only.data)
                self._only = None
            self._memory.write(block.data)
        self.rows += len(block)

    def finish(self) -> np.ndarray:
        if self._path:
            with self._path.open("r+b") as file:
                self._write_header(file)
            return np.asarray(np.load(self._path, "r+"))
        if self._only is not None:
            return self._only
        return np.frombuffer(self._memory.getbuffer()).reshape(self.rows, self._width)

    def _write_header(self, file: IO[bytes]) -> None:
        # NumPy pads the header so that the number of rows can grow in place.
        header = {"descr": np.dtype(float).str, "fortran_order": False, "shape": (self.rows, self._width)}
        npy.write_array_header_1_0(file, header)
