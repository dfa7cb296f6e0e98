"""Each row's nearest centre, in plain array code for any device. NumPy blocks go to the fused kernel."""

from typing import NamedTuple

import numpy as np

from instep.dask._blocks.arrays import Array, namespace, on_device, tiles, to_host


class Nearest(NamedTuple):
    labels: Array
    squared: Array  # the squared distance, in float64


def nearest(rows: Array, centres: np.ndarray, batch: int) -> Nearest:
    if on_device(rows):
        return plain_nearest(rows, centres, batch)
    from instep.dask._clustering.fused import fused_nearest

    return Nearest(*fused_nearest(rows, centres))


def cluster_sums(rows: Array, weights: Array | None, *, centres: np.ndarray, batch: int) -> np.ndarray:
    """For each centre, the weighted sum of its rows and, in one more column, the sum of their weights."""
    if on_device(rows):
        return plain_cluster_sums(rows, weights, centres, batch)
    from instep.dask._clustering.fused import fused_cluster_sums

    return fused_cluster_sums(rows, weights, centres)


def plain_nearest(rows: Array, centres: np.ndarray, batch: int) -> Nearest:
    xp = namespace(rows)
    labels, squared = xp.empty(len(rows), xp.int32), xp.empty(len(rows))
    points = xp.asarray(centres)
    for start in range(0, len(rows), batch):
        span = slice(start, start + batch)
        labels[span] = _squared_distances(rows[span], points).argmin(axis=1)
        squared[span] = ((rows[span] - points[labels[span]]) ** 2).sum(axis=1)
    return Nearest(labels, squared)


def plain_cluster_sums(rows: Array, weights: Array | None, centres: np.ndarray, batch: int) -> np.ndarray:
    xp = namespace(rows)
    points, sums = xp.asarray(centres), xp.zeros((len(centres), rows.shape[1] + 1))
    for start in range(0, len(rows), batch):
        span = slice(start, start + batch)
        labels = _squared_distances(rows[span], points).argmin(axis=1)
        # A product, because a GPU's scattered adds come in no fixed order.
        members = (xp.arange(len(centres))[:, None] == labels).astype(xp.float64)
        if weights is not None:
            members *= xp.asarray(weights[span])
        sums[:, :-1] += members @ rows[span]
        sums[:, -1] += members.sum(axis=1)
    return to_host(sums)


def distances(rows: Array, *, centres: np.ndarray) -> Array:
    xp = namespace(rows)
    points, result = xp.asarray(centres), xp.empty((len(rows), len(centres)), rows.dtype)
    for span in tiles(rows):
        result[span] = xp.sqrt(xp.maximum(_squared_distances(rows[span], points), 0))
    return result


def _squared_distances(rows: Array, centres: Array) -> Array:
    """|x - c|^2 = |x|^2 - 2 x.c + |c|^2, about a point among the centres so that a large mean cancels."""
    xp = namespace(rows)
    origin = xp.sort(centres, axis=0)[len(centres) // 2]
    rows, centres = rows - origin, centres - origin
    squared = rows @ (-2 * centres.T)
    squared += xp.einsum("ij,ij->i", rows, rows)[:, None]
    squared += xp.einsum("ij,ij->i", centres, centres)
    return squared
