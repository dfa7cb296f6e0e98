"""Lloyd's iteration, with scikit-learn's rules for stopping and for empty clusters."""

import logging

import numpy as np

from instep.dask._blocks.arrays import Array, namespace
from instep.dask._blocks.passes import per_block
from instep.dask._clustering.nearest import cluster_sums, nearest, plain_nearest
from instep.dask._clustering.rows import Rows
from instep.dask._clustering.top_rows import TopRows, top_of_all, top_of_block

log = logging.getLogger(__name__)


def lloyd(rows: Rows, centres: np.ndarray, max_iter: int, tol: float, batch: int) -> tuple[np.ndarray, int]:
    """The final centres, and the number of iterations.

    Sums are taken in a fixed order, so when no label changes the centres move by exactly 0.
    """
    for iteration in range(1, max_iter + 1):
        parts = per_block(cluster_sums, rows.blocks, rows.weights, centres=centres, batch=batch)
        sums = rows.passes.reduce(parts, sum)
        if not sums[:, -1].all():
            _refill_empty_clusters(rows, centres, sums, batch)
        moved = np.divide(sums[:, :-1], sums[:, -1:], out=centres.copy(), where=sums[:, -1:] > 0)
        shift, centres = ((moved - centres) ** 2).sum(), moved
        log.debug("Iteration %d: the centres' squared shift is %g", iteration, shift)
        if shift <= tol * rows.variance:
            break
    return centres, iteration


def inertia(rows: Rows, centres: np.ndarray, batch: int) -> tuple[float, int]:
    """The weighted sum of squared distances, and the number of centres that some row is nearest to."""
    parts = per_block(_block_inertia, rows.blocks, rows.weights, centres=centres, batch=batch)
    total, *sizes = rows.passes.reduce(parts, sum)
    return float(total), int(np.count_nonzero(sizes))


def _block_inertia(rows: Array, weights: Array | None, *, centres: np.ndarray, batch: int) -> np.ndarray:
    xp = namespace(rows)
    labels, squared = nearest(rows, centres, batch)
    total = squared.sum() if weights is None else squared @ xp.asarray(weights)
    return np.array([float(total), *xp.bincount(labels, minlength=len(centres)).tolist()])


def _refill_empty_clusters(rows: Rows, centres: np.ndarray, sums: np.ndarray, batch: int) -> None:
    """Move the rows that lie farthest from their centres into the empty clusters, one each."""
    empty = np.flatnonzero(sums[:, -1] == 0)
    parts = per_block(_farthest, rows.blocks, rows.weights, centres=centres, count=len(empty), batch=batch)
    far = top_of_all(rows.passes, parts, len(empty))
    owners = plain_nearest(far.rows, centres, batch).labels
    for cluster, owner, row, weight in zip(empty, owners, far.rows, far.weights, strict=False):
        sums[cluster] = weight * np.append(row, 1)
        sums[owner] -= sums[cluster]
        if sums[owner, -1] < 1e-9 * weight:  # it was the owner's last row, and this is rounding
            sums[owner] = 0


def _farthest(rows: Array, weights: Array | None, *, centres: np.ndarray, count: int, batch: int) -> TopRows:
    xp = namespace(rows)
    labels, squared = nearest(rows, centres, batch)
    # Copies of one row differ from their mean by rounding. Moving them would never end.
    movable = squared > xp.asarray(1e-22 * (centres**2).sum(axis=1))[labels]
    if weights is not None:
        movable &= xp.asarray(weights) > 0
    return top_of_block(rows, weights, squared * movable, count)
