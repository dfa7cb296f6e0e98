"""Starting centres. A row's random number is a function of the seed and its number in the whole data."""

from typing import Any

import numpy as np
import sklearn.cluster
from threadpoolctl import threadpool_limits

from instep.dask._blocks.arrays import Array, namespace, to_host
from instep.dask._blocks.passes import per_block
from instep.dask._clustering.nearest import Nearest, nearest
from instep.dask._clustering.rows import Rows
from instep.dask._clustering.top_rows import TopRows, top_of_all, top_of_block

_ROUNDS = 5


def random_centres(rows: Rows, count: int, seed: tuple[int, ...]) -> np.ndarray:
    """`count` different rows, drawn in proportion to their weights."""
    return _draw(rows, [None] * len(rows.blocks), count, seed)


def scalable_centres(
    rows: Rows, count: int, each_round: int, batch: int, seed: tuple[int, ...]
) -> np.ndarray:
    """k-means||: gather candidates far from those so far, weigh them by the rows they win, cluster them.

    A round draws exactly `each_round` rows, not that many on average. That needs no total of the
    distances, so it takes one reduction and no draw hangs on a sum's rounding.
    """
    closest: list[Any] = [None] * len(rows.blocks)
    candidates = np.empty((0, 0))
    done = 0
    while done <= _ROUNDS or len(candidates) < count:
        fresh = np.unique(_draw(rows, closest, each_round if done else 1, (*seed, done)), axis=0)
        if not len(fresh):
            break  # every row is a candidate already
        earlier = closest
        closest = rows.passes.hold(
            per_block(_come_closer, rows.blocks, earlier, fresh=fresh, first=len(candidates), batch=batch)
        )
        earlier.clear()
        candidates = np.vstack([candidates, fresh]) if done else fresh
        done += 1
    won = rows.passes.reduce(per_block(_weight_won, closest, rows.weights, count=len(candidates)), sum)
    closest.clear()
    if len(candidates) <= count:
        return candidates[np.arange(count) % len(candidates)]
    local = sklearn.cluster.KMeans(
        count,
        n_init=10 if count <= 100 else 1,
        random_state=np.random.SeedSequence(seed).generate_state(1)[0],
    )
    with threadpool_limits(1):  # with more threads, the order of its sums varies
        return local.fit(candidates, sample_weight=won).cluster_centers_


def _draw(rows: Rows, closest: list[Any], count: int, seed: tuple[int, ...]) -> np.ndarray:
    parts = per_block(_draw_rows, rows.blocks, rows.weights, rows.starts, closest, count=count, seed=seed)
    return top_of_all(rows.passes, parts, count).rows


def _draw_rows(
    rows: Array,
    weights: Array | None,
    start: int,
    closest: Nearest | None,
    *,
    count: int,
    seed: tuple[int, ...],
) -> TopRows:
    """The rows with the largest p / E, with E exponential, are a draw without replacement with odds p."""
    xp = namespace(rows)
    stream = np.random.PCG64(seed).advance(start)  # a uniform number takes exactly one step
    priorities = -1 / xp.log(xp.asarray(np.random.Generator(stream).random(len(rows))))
    if weights is not None:
        priorities *= xp.asarray(weights)
    if closest is not None:
        priorities *= closest.squared
    return top_of_block(rows, weights, priorities, count)


def _come_closer(
    rows: Array, closest: Nearest | None, *, fresh: np.ndarray, first: int, batch: int
) -> Nearest:
    found = nearest(rows, fresh, batch)
    if closest is None:
        return found
    xp = namespace(rows)
    labels = xp.where(found.squared < closest.squared, found.labels + first, closest.labels)
    return Nearest(labels, xp.minimum(found.squared, closest.squared))


def _weight_won(closest: Nearest, weights: Array | None, *, count: int) -> np.ndarray:
    return np.bincount(to_host(closest.labels), None if weights is None else to_host(weights), count)
