"""One block of rows, in NumPy or CuPy. Code that takes `xp` uses only what the two share."""

from collections.abc import Iterator
from typing import Any

import numpy as np

Array = Any


def on_device(block: Array) -> bool:
    return hasattr(block, "__cuda_array_interface__")


def namespace(block: Array) -> Any:
    if not on_device(block):
        return np
    import cupy

    return cupy


def to_host(block: Array) -> np.ndarray:
    return namespace(block).asnumpy(block) if on_device(block) else np.asarray(block)


def float_type(dtype: Any) -> np.dtype:
    """float32 stays; everything else becomes float64, as in scikit-learn."""
    return np.dtype(np.float32 if dtype == np.float32 else np.float64)


def tiles(block: Array, least_rows: int = 256) -> Iterator[slice]:
    """Row ranges whose float64 copies stay in a CPU's cache, or are large enough to fill a GPU."""
    values = 1 << 24 if on_device(block) else 1 << 16
    step = max(least_rows, values // block.shape[1])
    for start in range(0, len(block), step):
        yield slice(start, start + step)
