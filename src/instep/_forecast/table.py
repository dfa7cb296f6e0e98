"""The data as models see it: scaled once, in one file that the ranks of a host map and share."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instep._base.errors import InputError

_CELLS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class TableFile:
    path: Path
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def write(
        cls,
        path: Path,
        values: NDArray[Any],
        dtype: str,
        change: Callable[[NDArray[Any]], NDArray[Any]] = lambda block: block,
    ) -> "TableFile":
        """Write `change(values)` a block at a time. The cast comes last: float32 is too coarse at 60 Hz."""
        rows = max(1, _CELLS_AT_ONCE // values.shape[1])
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # a rank of a killed job may still map the old one
            with path.open("wb") as file:
                for start in range(0, len(values), rows):
                    file.write(np.ascontiguousarray(change(values[start : start + rows]), dtype).data)
        except OSError as error:
            size = values.size * np.dtype(dtype).itemsize / 1e6
            raise InputError(
                f"the scaled data ({size:,.0f} MB) cannot be written to {path}: {error.strerror}. "
                "Make room, or choose another --out."
            ) from error
        return cls(path, values.shape, dtype)

    def tensor(self) -> Any:
        import torch  # the process that writes the table has no other use for torch

        mapped = np.memmap(self.path, self.dtype, "r", shape=self.shape)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(np.asarray(mapped))
