"""The CPU kernel of k-means: distances, assignment and sums in one sweep, with the GIL released.

With an origin o among the centres and their radius R about it, let x' = (x - o) / R, c' = (c - o) / R.
The nearest centre has the least score |c'|^2 - 2 x'.c'. Scores are a float32 GEMM, 16 rows by 4 centres
at a time, in registers; at these shapes a BLAS call spends longer on packing than on multiplying.

As |c'| <= 1, a score's rounding error is below (width + 5) 2^-24 (2 |x'| + 1), and 2 |x'| <= |x'|^2 + 1.
Centres that score within twice that of the best are compared by their float64 distances. So a label is
that of a float64 search, at float32's speed, wherever in a block its row falls.
"""

from dataclasses import replace
from functools import cache
from threading import Lock

import numpy as np

from instep._jit.calls import Entry, Filled, queue_of
from instep._jit.flow import Record, blocks, either, loop, spans, when
from instep._jit.target import this_cpu
from instep._jit.values import DOUBLE, SINGLE, Doubles, Int, Ints, Real, Reals, Singles, Variable

PANEL, GROUP = 16, 4  # the rows and the centres that are scored together

_compiling = Lock()  # A worker's threads all start at once.


def fused_nearest(rows: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    labels, squared = np.empty(len(rows), np.int64), np.empty(len(rows))
    _run(rows, None, centres, labels=labels, squared=squared)
    return labels.astype(np.int32), squared


def fused_cluster_sums(rows: np.ndarray, weights: np.ndarray | None, centres: np.ndarray) -> np.ndarray:
    width = rows.shape[1]
    sums = np.zeros((len(centres), width + 4 - width % 4))  # whole vectors to a row
    _run(rows, weights, centres, sums=sums, sums_width=sums.shape[1])
    return np.ascontiguousarray(sums[:, : width + 1])


def _run(rows: np.ndarray, weights: np.ndarray | None, centres: np.ndarray, **results: object) -> None:
    count, width = centres.shape
    if rows.shape[1] != width or not (weights is None or weights.shape == rows.shape[:1]):
        raise ValueError(f"Rows {rows.shape}, their weights and centres {centres.shape} do not match.")
    precision = {"float32": "fp32", "float64": "fp64"}[rows.dtype.name]
    centres = np.ascontiguousarray(centres, np.float64)
    origin = centres.mean(axis=0)
    scale = 1 / (np.linalg.norm(centres - origin, axis=1).max() or 1.0)
    scaled = np.zeros((count + -count % GROUP, width))
    scaled[:count] = (centres - origin) * scale
    offsets = (scaled**2).sum(axis=1).astype(np.float32)
    offsets[count:] = np.inf
    directions = np.ascontiguousarray(-2 * scaled.reshape(-1, GROUP, width).transpose(0, 2, 1), np.float32)
    job = Filled(Sweep, count=len(rows), width=width, clusters=count, groups=len(directions), **results)
    job.set(rows=np.require(rows, rows.dtype.name, ["C", "A"]), centres=centres)
    job.set(weights=None if weights is None else np.require(weights, np.float64, ["C", "A"]))
    job.set(
        origin=np.append(origin, [0, 0, 0]), scale=np.array([scale]), directions=directions, offsets=offsets
    )
    job.set(tolerance=(width + 5) * 2.0**-23)
    job.set(panel=_aligned(width + 3), scores=_aligned(len(scaled)), ranking=_aligned(3))
    with _compiling:
        entry = _entry(precision)
    entry.run(queue_of([job]))


@cache
def _entry(precision: str) -> Entry:
    return Entry(sweep, replace(this_cpu(precision), flushes_subnormals=False))


def _aligned(vectors: int) -> np.ndarray:
    """Room for vectors, each within one cache line."""
    room = np.zeros((vectors + 1) * PANEL, np.float32)
    return room[-room.ctypes.data % 64 // 4 :]


class Sweep(Record):
    count: Int
    width: Int
    clusters: Int
    groups: Int
    rows: Reals
    weights: Doubles
    centres: Doubles
    origin: Doubles
    scale: Doubles
    directions: Singles  # -2 c', by group, column and centre
    offsets: Singles  # |c'|^2
    tolerance: Real
    panel: Singles  # x', by column and row
    scores: Singles  # by centre and row
    ranking: Singles  # each row's winner, its second score, and the limit of a tie
    labels: Ints
    squared: Doubles
    sums: Doubles
    sums_width: Int


def sweep(job: Sweep) -> None:
    """Fill `labels` and `squared`, or else add to `sums`."""
    for first, size in blocks(job.count, PANEL):
        _fill_panel(job, first, size)
        _score_panel(job, first)
        _rank_scores(job)
        for lane in loop(size):
            row = job.rows + (first + lane) * job.width
            label = _settle(job, row, lane)
            for labelling in either(job.labels.given()):
                if labelling:
                    job.labels[first + lane] = label
                    job.squared[first + lane] = _squared_distance(job, row, label)
                    continue
                weight, sums = Variable(Real.of(1, kind=DOUBLE)), job.sums + label * job.sums_width
                with when(job.weights.given()):
                    weight.value = job.weights[first + lane, 1]
                for at, width in spans(job.width, 4):
                    sums.add(at, row[at, width].to(DOUBLE) * weight.value)
                sums.add(job.width, weight.value)


def _fill_panel(job: Sweep, first: Int, size: Int) -> None:
    scale = job.scale[0, 1]

    def shifted(lane: Int | int, column: Int, origin: Real) -> Real:
        values = job.rows[(first + lane) * job.width + column, origin.width]
        return ((values.to(DOUBLE) - origin) * scale).to(SINGLE)

    # Two 4 x 4 transposes side by side, in the shuffles that cost one instruction each.
    low, high = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
    even, odd = [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]
    # Four columns at a time read up to three numbers past a row, which the last rows cannot afford.
    for in_fours in either(first + PANEL + 3 <= job.count):
        if not in_fours:
            for column in loop(job.width):
                for lane in loop(size):
                    job.panel[column * PANEL + lane] = shifted(lane, column, job.origin[column, 1])
            continue
        for column in loop(job.width, step=4):
            origin = job.origin[column, 4]
            for half in (0, 8):
                rows = [shifted(half + row, column, origin) for row in range(8)]
                a, b, c, d = (rows[row].shuffled(rows[row + 4], list(range(8))) for row in range(4))
                pairs = [(a.shuffled(b, order), c.shuffled(d, order)) for order in (low, high)]
                columns = [one.shuffled(other, order) for one, other in pairs for order in (even, odd)]
                for place, values in enumerate(columns):
                    job.panel[(column + place) * PANEL + half] = values


def _score_panel(job: Sweep, first: Int) -> None:
    # The next panel's rows are fetched evenly throughout, so that memory and arithmetic overlap.
    ahead, pace = Variable((first + PANEL) * job.width * 256), Int.of(PANEL * 256) // job.groups
    zeros = Real.of(0, PANEL, SINGLE)
    for group in loop(job.groups):
        totals = [Variable(zeros.like(job.offsets[group * GROUP + place, 1])) for place in range(GROUP)]
        for column in loop(job.width):
            job.rows.prefetch(ahead.value >> 8)
            ahead.value += pace
            x = job.panel[column * PANEL, PANEL]
            directions = job.directions + (group * job.width + column) * GROUP
            for place, total in enumerate(totals):
                total.value = x.times_plus(directions[place, 1], total.value)
        for place, total in enumerate(totals):
            job.scores[(group * GROUP + place) * PANEL] = total.value


def _rank_scores(job: Sweep) -> None:
    best, second, winner, number, norm = (
        Variable(Real.of(start, PANEL, SINGLE)) for start in (np.inf, np.inf, 0, 0, 2)
    )
    for centre in loop(job.clusters):
        score = job.scores[centre * PANEL, PANEL]
        wins = score < best.value
        loser = best.value.where(wins, score)
        second.value = loser.where(loser < second.value, second.value)
        winner.value = number.value.where(wins, winner.value)
        best.value = score.where(wins, best.value)
        number.value += 1
    for column in loop(job.width):
        x = job.panel[column * PANEL, PANEL]
        norm.value = x.times_plus(x, norm.value)
    limit = norm.value.times_plus(job.tolerance.to(SINGLE), best.value)
    for place, values in enumerate((winner.value, second.value, limit)):
        job.ranking[place * PANEL] = values


def _settle(job: Sweep, row: Reals, lane: Int) -> Int:
    """The row's label. A score that overflowed to NaN is not above the limit, so it is checked as well."""
    winner, second, limit = (job.ranking[lane + place * PANEL, 1] for place in range(3))
    label = Variable(winner.truncated())
    with when(second.not_above(limit)):
        closest, label.value = Variable(Real.of(np.inf, kind=DOUBLE)), Int.of(0)
        for centre in loop(job.clusters):
            with when(job.scores[centre * PANEL + lane, 1].not_above(limit)):
                distance = _squared_distance(job, row, centre)
                with when(distance < closest.value):
                    closest.value, label.value = distance, centre
    return label.value


def _squared_distance(job: Sweep, row: Reals, centre: Int) -> Real:
    def add_squares(sums: Variable[Real], at: Int) -> None:
        width = sums.value.width
        difference = row[at, width].to(DOUBLE) - job.centres[centre * job.width + at, width]
        sums.value = difference.times_plus(difference, sums.value)

    # Four sums at a time, as long as the row allows, so that no addition waits for the one before it.
    fours, rest = [Variable(Real.of(0, 4, DOUBLE)) for _ in range(4)], Variable(Real.of(0, 1, DOUBLE))
    whole = job.width // 16 * 16
    for at in loop(whole, step=16):
        for place, sums in enumerate(fours):
            add_squares(sums, at + 4 * place)
    for at, width in spans(job.width - whole, 4):
        add_squares(fours[0] if width == 4 else rest, whole + at)
    a, b, c, d = (sums.value for sums in fours)
    return ((a + b) + (c + d)).total() + rest.value
