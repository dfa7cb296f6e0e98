"""What one rank reads for one window, and where each of those rows goes."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from instep._base.order import BlockOrder, Schedule, share


@dataclass(frozen=True)
class Selection:
    """Rows of a window for `batches` whole batches, or at its `edge`, for a batch that may go past it."""

    rows: range  # of the placement's index
    batches: int = 1
    edge: bool = False
    order: NDArray[np.int64] | None = None  # of the batch's parts end to end, if this is the last of them


@dataclass(frozen=True)
class Placement:
    """`index` counts in the ranges laid end to end, and the selections come in the order of the steps."""

    index: NDArray[np.integer]
    selections: list[Selection]


class WindowReads:
    def __init__(self, order: BlockOrder, epoch: int, number: int, schedule: Schedule, rank: int) -> None:
        self._order, self._schedule, self._rank = order, schedule, rank
        self._window = order.window(epoch, number)
        span = self._window.positions
        self._first, self._last = schedule.step_at(span.start), schedule.step_at(span.stop - 1)
        # The last batch always gets arrays of its own: the user's loop variable would keep the window alive.
        self._body = range(self._first + (schedule.batch(self._first).start < span.start), self._last)
        edges = [self._first] if self._first < min(self._body.start, self._last) else []
        self._edges = {step: self._edge(step) for step in [*edges, self._last]}
        # A batch's arrangement depends on its start modulo the lanes, so the arrangements repeat.
        self._period = order.lanes // math.gcd(order.lanes, schedule.batch_size)
        self._patterns = [self._mine(step) for step in self._body[: self._period]]
        used = np.zeros(order.lanes, bool)
        for at in [*self._patterns, *(at for at, _ in self._edges.values())]:
            used[order.lane_of(at)] = True
        self._lanes = np.flatnonzero(used)
        self.ranges = self._window.row_ranges(self._lanes)
        more = schedule.batch(schedule.steps - 1).stop > span.stop
        self.later = self._window.later_ranges(self._lanes) if more else []
        self.stretches = len(self._window.stretches_of(self._lanes))

    def placement(self) -> Placement:
        rows = self._window.places(self._lanes)
        parts, body, edges, count = [], [], [], 0
        if self._body:
            stride, count = self._period * self._schedule.batch_size, len(self._body) * len(self._patterns[0])
            parts.append(rows.of_repeated(np.concatenate(self._patterns), stride, count))
            body.append(Selection(range(count), len(self._body)))
        for at, order in self._edges.values():
            parts.append(rows.of(at))
            edges.append(Selection(range(count, count + len(at)), 1, True, order))
            count += len(at)
        return Placement(np.concatenate(parts), [*edges[:-1], *body, edges[-1]])

    def _mine(self, step: int) -> NDArray[np.int64]:
        """This rank's positions in a batch, counted from the window's start."""
        batch = self._schedule.batch(step)
        mine = share(range(len(batch)), self._rank, self._schedule.ranks)
        return self._order.arrange(batch)[mine.start : mine.stop] - self._window.positions.start

    def _edge(self, step: int) -> tuple[NDArray[np.int64], NDArray[np.int64] | None]:
        at, span = self._mine(step), self._window.positions
        inside = at[(at >= 0) & (at < len(span))]
        if self._schedule.batch(step).stop > span.stop:
            return inside, None
        by_window = np.argsort(at // self._order.window_size, kind="stable")
        return inside, np.argsort(by_window, kind="stable")
