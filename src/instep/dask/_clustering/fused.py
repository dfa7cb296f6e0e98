"""The CPU kernel of k-means: distances, assignment and sums in one sweep, with the GIL released.

With an origin o among the centres and their radius R about it, let x' = (x - o) / R, c' = (c - o) / R.
The nearest centre has the least score |c'|^2 - 2 x'.c'. Scores are a float32 GEMM, 16 rows by 4 centres
at a time, in registers; at these shapes a BLAS call spends longer on packing than on multiplying.

As |c'| <= 1, a score's rounding error is below (width + 5) 2^-24 (2 |x'| + 1), and 2 |x'| <= |x'|^2 + 1.
Centres that score within twice that of the best are compared by their float64 distances. So a label is
that of a float64 search, at float32's speed, wherever in a block its row falls.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types

from instep.dask._clustering.compile import compile_kernel
from instep.dask._clustering.lanes import (
    LANES,
    add_four,
    if_less,
    load,
    load_splat,
    multiply_add,
    prefetch,
    shift_and_transpose,
    splat,
    store,
)

# The parts allocate nothing. Without Numba's reference counts, a call to one costs nothing either.
_part = numba.njit(_nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def fused_nearest(rows: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    labels, squared = np.empty(len(rows), np.int32), np.empty(len(rows))
    _run(rows, np.empty(0), centres, labels, squared, np.empty((0, 0)))
    return labels, squared


def fused_cluster_sums(rows: np.ndarray, weights: np.ndarray | None, centres: np.ndarray) -> np.ndarray:
    width = rows.shape[1]
    sums = np.zeros((len(centres), width + 4 - width % 4))  # whole vectors to a row
    weights = np.empty(0) if weights is None else np.require(weights, np.float64, ["C", "A"])
    _run(rows, weights, centres, np.empty(0, np.int32), np.empty(0), sums)
    return np.ascontiguousarray(sums[:, : width + 1])


def _run(rows: np.ndarray, weights: np.ndarray, centres: np.ndarray, *results: np.ndarray) -> None:
    count, width = centres.shape
    if rows.shape[1] != width or len(weights) not in (0, len(rows)):  # the kernel checks no bounds
        raise ValueError(
            f"Rows {rows.shape}, weights {weights.shape} and centres {centres.shape} do not match."
        )
    origin = centres.mean(axis=0)
    scale = 1 / (np.linalg.norm(centres - origin, axis=1).max() or 1.0)
    scaled = np.zeros((count + -count % 4, width))
    scaled[:count] = (centres - origin) * scale
    offsets = (scaled**2).sum(axis=1).astype(np.float32)
    offsets[count:] = np.inf
    directions = np.ascontiguousarray(-2 * scaled.reshape(-1, 4, width).transpose(0, 2, 1), np.float32)
    work = _aligned(width), _aligned(len(scaled)), _aligned(3)
    data = np.require(rows, requirements=["C", "A"]), weights, np.ascontiguousarray(centres)
    _kernel(rows.dtype)(*data, origin, scale, directions, offsets, *work, *results)


def _aligned(vectors: int) -> np.ndarray:
    """Room for vectors, each within one cache line."""
    room = np.zeros((vectors + 1) * LANES, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][: vectors * LANES].reshape(vectors, LANES)


@cache
def _kernel(dtype: np.dtype) -> Any:
    def given(item: Any, dimensions: int) -> Any:
        return types.Array(item, dimensions, "C", readonly=True)

    f4, f8 = types.float32, types.float64
    data = given(numba.from_dtype(dtype), 2), given(f8, 1), given(f8, 2)
    scoring = f8[::1], f8, f4[:, :, ::1], f4[::1], f4[:, ::1], f4[:, ::1], f4[:, ::1]
    return compile_kernel(_sweep, (*data, *scoring, types.int32[::1], f8[::1], f8[:, ::1]))


@numba.njit(_nrt=False, fastmath={"reassoc", "contract"}, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _squared_distance(rows: Any, row: int, centres: Any, centre: int) -> float:
    total = 0.0
    for column in range(rows.shape[1]):
        difference = rows[np.uintp(row), column] - centres[np.uintp(centre), column]
        total += difference * difference
    return total


@_part
def _fill_panel(rows: Any, first: int, origin: Any, scale: float, panel: Any) -> None:
    """panel[column, lane] = x' of row `first + lane`."""
    width = rows.shape[1]
    if width >= 4 and first + LANES <= len(rows):
        for column in range(0, width, 4):
            shift_and_transpose(rows, width, first, min(column, width - 4), origin, scale, panel)
    else:
        for column in range(width):
            for lane in range(min(LANES, len(rows) - first)):
                panel[column, lane] = (rows[first + lane, column] - origin[column]) * scale


@_part
def _score_panel(
    rows: Any, first: int, panel: Any, directions: Any, offsets: Any, scores: Any, ranking: Any
) -> None:
    """Fill `scores`, and `ranking` with each lane's winner, its second score, and the limit of a tie."""
    width = len(panel)
    # The next panel's rows are fetched evenly throughout, so that memory and arithmetic overlap.
    ahead, pace = (first + LANES) * width * 256, LANES * 256 // len(directions)
    for group in range(len(directions)):
        centre = 4 * group
        a, b = splat(offsets[centre]), splat(offsets[centre + 1])
        c, d = splat(offsets[centre + 2]), splat(offsets[centre + 3])
        for column in range(width):
            prefetch(rows, ahead >> 8)
            ahead += pace
            x, at = load(panel, column * LANES), 4 * (group * width + column)
            a = multiply_add(x, load_splat(directions, at), a)
            b = multiply_add(x, load_splat(directions, at + 1), b)
            c = multiply_add(x, load_splat(directions, at + 2), c)
            d = multiply_add(x, load_splat(directions, at + 3), d)
        store(scores, centre * LANES, a)
        store(scores, (centre + 1) * LANES, b)
        store(scores, (centre + 2) * LANES, c)
        store(scores, (centre + 3) * LANES, d)
    best, second, winner = splat(np.inf), splat(np.inf), splat(0)
    for centre in range(len(scores)):
        score = load(scores, centre * LANES)
        loser = if_less(score, best, best, score)
        second = if_less(loser, second, loser, second)
        winner = if_less(score, best, splat(centre), winner)
        best = if_less(score, best, score, best)
    norm = splat(2)
    for column in range(width):
        x = load(panel, column * LANES)
        norm = multiply_add(x, x, norm)
    store(ranking, 0, winner)
    store(ranking, LANES, second)
    store(ranking, 2 * LANES, multiply_add(norm, splat((width + 5) * 2.0**-23), best))


def _sweep(
    rows: Any,
    weights: Any,
    centres: Any,
    origin: Any,
    scale: float,
    directions: Any,
    offsets: Any,
    panel: Any,
    scores: Any,
    ranking: Any,
    labels: Any,
    squared: Any,
    sums: Any,
) -> None:
    """Fill `labels` and `squared`, or add to `sums`. What is not wanted, or not given, has size 0."""
    width = rows.shape[1]
    whole = width - width % 4
    for first in range(0, len(rows), LANES):
        _fill_panel(rows, first, origin, scale, panel)
        _score_panel(rows, first, panel, directions, offsets, scores, ranking)
        for lane in range(min(LANES, len(rows) - first)):
            row, label, limit = first + lane, int(ranking[0, lane]), ranking[2, lane]
            # Written with `not`, so that a score that overflowed to NaN is checked as well.
            if not ranking[1, lane] > limit:
                closest, label = np.inf, 0
                for centre in range(len(centres)):
                    if not scores[centre, lane] > limit:
                        distance = _squared_distance(rows, row, centres, centre)
                        if distance < closest:
                            closest, label = distance, centre
            if len(labels):
                labels[row] = label
                squared[row] = _squared_distance(rows, row, centres, label)
                continue
            weight = weights[row] if len(weights) else 1.0
            for column in range(0, whole, 4):
                add_four(sums, label * sums.shape[1] + column, rows, row * width + column, weight)
            for column in range(whole, width):
                sums[label, column] += weight * rows[row, column]
            sums[label, width] += weight
