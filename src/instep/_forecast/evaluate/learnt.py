"""Recognise rows that a run has learnt from, in whatever file they come back, without keeping them.

A row's mark is a hash of it, the rows before it and its time. A run keeps the marks at the end of what it
learnt from each series, and the smallest of the others, which lie all along the data.
"""

from zlib import crc32

import numpy as np

from instep._base.order.permutation import GOLDEN
from instep._data.dataset import Dataset, spans

_ROWS = 6
_MOST = 1 << 12


def learnt_marks(targets: Dataset, ranges: np.ndarray) -> np.ndarray:
    smallest, lasts = np.zeros(0, np.int64), []
    for some, own in targets.blocks(ranges):
        own, (marks, telling) = own[own[:, 1] > own[:, 0]], _marks(some)
        among = (marks * telling)[spans(own[:, 0], own[:, 1] - own[:, 0])]
        smallest = _smallest(np.append(smallest, among[among != 0]))
        lasts.append(marks[own[:, 1] - 1])
    return np.setdiff1d(np.concatenate([smallest, *lasts]), [0])


def _smallest(marks: np.ndarray) -> np.ndarray:
    return np.partition(marks, _MOST)[:_MOST] if len(marks) > _MOST else marks


def first_new_rows(targets: Dataset, learnt: np.ndarray) -> np.ndarray:
    """For each series, the row after the last that is known to have been learnt."""
    starts = targets.series_bounds()[:-1]
    known = np.isin(_marks(targets)[0], learnt) * np.arange(1, len(targets.values) + 1)
    return np.maximum(np.maximum.reduceat(known, starts), starts)


def _marks(targets: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """And whether the values alone tell. Many series are zeros on the same days, so then the name counts."""
    rows, starts = np.arange(len(targets.values)), targets.series_bounds()
    # In float32, so that a round trip through text changes nothing.
    some = targets.values[:, :: max(1, len(targets.columns) // 4)].astype(np.float32).view(np.uint32)
    own = (some * np.arange(1, 2 * some.shape[1], 2, dtype=np.uint64)).sum(axis=1)
    marks = (
        targets.times(rows).astype(np.uint64)
        if targets.calendar.has_dates
        else np.zeros(len(rows), np.uint64)
    )
    changes, first = np.zeros(len(rows), np.int8), starts[:-1].repeat(np.diff(starts))
    for back in range(_ROWS):
        earlier = own[np.maximum(rows - back, first)]
        marks = (marks ^ (marks >> np.uint64(29)) ^ earlier) * GOLDEN
        changes += earlier != own[np.maximum(rows - back - 1, first)]
    own = np.zeros(len(rows), np.uint64) if targets.calendar.has_dates else (rows - first).astype(np.uint64)
    if targets.series_column:
        names = np.fromiter(map(crc32, map(str.encode, targets.series)), np.uint64)
        own += (names << np.uint64(32)).repeat(np.diff(starts))
    return np.where(changes >= 3, marks, (marks ^ own) * GOLDEN).view(np.int64), changes >= 3
