"""Gaussian blobs, made on the workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any

import dask.array as da
import numpy as np

from instep._base.errors import InputError, whole_number
from instep.dask._blocks.passes import find_client
from instep.dask._settings import seed_of

_BLOCK_BYTES = 128 << 20


def make_blobs(
    n_samples: int = 100,
    n_features: int = 2,
    centers: Any = None,
    cluster_std: Any = 1.0,
    n_parts: int | None = None,
    center_box: tuple[float, float] = (-10.0, 10.0),
    *,
    random_state: Any = None,
    return_centers: bool = False,
    dtype: Any = "float32",
    client: Any = None,
) -> tuple[Any, ...]:
    """Lazy Dask arrays X and y: rows scattered about centres, and the number of each row's centre.

    `centers` is a count (3 by default), drawn within `center_box`, or an array, which then sets
    `n_features`. `cluster_std` is one number, or one for each centre. Each row takes a centre at random.
    `n_parts` is the number of blocks and does not change the values; by default there is one for each
    of the client's threads, or more to keep them within 128 MiB. `return_centers` adds the centres.
    """
    count, seed, dtype = whole_number("n_samples", n_samples), seed_of(random_state), np.dtype(dtype)
    if dtype not in (np.float32, np.float64):
        raise InputError(f"dtype must be float32 or float64, not {dtype}.")
    if centers is None or np.ndim(centers) == 0:
        shape = (
            whole_number("centers", 3 if centers is None else centers),
            whole_number("n_features", n_features),
        )
        centers = np.random.default_rng(seed).uniform(*center_box, shape)
    centers, spreads = np.array(centers, np.float64), np.array(cluster_std, np.float64)
    if centers.ndim != 2 or not centers.size or not np.isfinite(centers).all():
        raise InputError(
            f"centers must be a count, or finite rows and columns; its shape is {centers.shape}."
        )
    if spreads.shape not in ((), (len(centers),)) or not (np.isfinite(spreads) & (spreads >= 0)).all():
        raise InputError(
            f"cluster_std must be 1 or {len(centers)} numbers of at least 0, not {cluster_std!r}."
        )
    width = centers.shape[1]
    if n_parts is None:
        client = find_client(client)
        threads = sum(client.nthreads().values()) if client else 1
        n_parts = max(threads, ceil(count * width * dtype.itemsize / _BLOCK_BYTES))
    parts = min(count, whole_number("n_parts", n_parts))
    sizes = tuple(count // parts + (part < count % parts) for part in range(parts))

    blobs = _Blobs(centers, np.full(len(centers), spreads), seed, dtype)
    X = da.map_blocks(partial(_block, blobs.rows), chunks=(sizes, (width,)), meta=np.empty((0, 0), dtype))
    y = da.map_blocks(partial(_block, blobs.labels), chunks=(sizes,), meta=np.empty(0, np.int64))
    return (X, y, centers.copy()) if return_centers else (X, y)


def _block(make: Any, block_info: Any = None) -> np.ndarray:
    return make(*block_info[None]["array-location"][0])


@dataclass(frozen=True)
class _Blobs:
    """Rows come in pages of a fixed size, each with its own generator, so any block can be made alone."""

    centres: np.ndarray
    spreads: np.ndarray
    seed: int
    dtype: np.dtype

    def labels(self, start: int, stop: int) -> np.ndarray:
        return np.concatenate([labels[kept] for _, labels, kept in self._pages(start, stop)])

    def rows(self, start: int, stop: int) -> np.ndarray:
        rows, done = np.empty((stop - start, self.centres.shape[1]), self.dtype), 0
        for generator, labels, kept in self._pages(start, stop):
            noise = generator.standard_normal((kept.stop, rows.shape[1]))[kept]
            noise *= self.spreads[labels[kept], None]
            np.add(noise, self.centres[labels[kept]], out=rows[done : done + len(noise)])
            done += len(noise)
        return rows

    def _pages(self, start: int, stop: int) -> Iterator[tuple[np.random.Generator, np.ndarray, slice]]:
        size = max(1, (1 << 16) // self.centres.shape[1])
        for first in range(start - start % size, stop, size):
            generator = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(first,)))
            labels = generator.integers(len(self.centres), size=size)
            yield generator, labels, slice(max(start - first, 0), min(stop - first, size))
