"""Which rows train, validate and test, and the windows of each part. A window is only its origin: the number
of the first row that it forecasts."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from instep._base.errors import InputError
from instep._base.order.permutation import spread
from instep._base.spelling import setting
from instep._data.calendars.calendar import DAY
from instep._data.calendars.zones import to_wall
from instep._data.dataset import Dataset
from instep._forecast.problem.padding import Padding

if TYPE_CHECKING:
    from instep._ranks.world import World

logger = logging.getLogger(__name__)

DEFAULT_PARTS = (0.7, 0.1, 0.2)
# Each part, as the two edges between which it lies.
PARTS = {"train": (0, 1), "val": (1, 2), "test": (2, 3), "held_out": (1, 3), "all": (0, 3)}


@dataclass(frozen=True, eq=False)
class Origins:
    """Windows numbered from 0, held as one stretch of evenly spaced origins for each segment."""

    firsts: np.ndarray
    bounds: np.ndarray  # stretch i holds the windows from bounds[i] up to bounds[i + 1]
    series: np.ndarray  # of each stretch
    shift: int

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def rows(self, numbers: Any) -> np.ndarray:
        numbers = np.asarray(numbers, np.int64)
        stretch = self.bounds.searchsorted(numbers, side="right") - 1
        return self.firsts[stretch] + (numbers - self.bounds[stretch]) * self.shift

    def thinned(self, most: int) -> "Origins":
        """At most this many, evenly spread but with no period that could fall in step with the data's."""
        if len(self) <= most:
            return self
        numbers = np.unique(((np.arange(most) + spread(most)) * len(self) / most).astype(np.int64))
        series = self.series[self.bounds.searchsorted(numbers, side="right") - 1]
        return Origins(self.rows(numbers), np.arange(len(numbers) + 1), series, 1)

    def of_all(self, numbers: np.ndarray, world: "World") -> "Origins":
        """Every rank's windows, numbered as one process would. Another rank's lie at rows below zero.

        `numbers` are those of this rank's series among all.
        """
        own = np.column_stack([numbers[self.series], np.diff(self.bounds)])
        series, counts = world.allgather(own, name="windows").T
        order = np.argsort(series, kind="stable")
        series, firsts = series[order], np.full(len(series), -(1 << 62))
        firsts[np.isin(series, numbers)] = self.firsts[np.argsort(own[:, 0], kind="stable")]
        return Origins(firsts, np.append(0, np.cumsum(counts[order])), series, self.shift)


@dataclass(frozen=True, eq=False)
class Folds:
    edges: np.ndarray  # (series, 4): the data's rows between which the three parts lie
    ends: np.ndarray  # of each series: the row before which every window stops
    by: str
    shift: int = 1

    @classmethod
    def cut(
        cls,
        dataset: Dataset,
        parts: Sequence[Any] | None,
        by: str | None,
        shift: int = 1,
        leave_last: int = 0,
    ) -> "Folds":
        starts, ends = dataset.series_bounds()[:-1], history_ends(dataset)
        lengths = ends - starts
        sizes: list[Any] = list(parts or DEFAULT_PARTS)
        counted = len(sizes) == 3 and sum(sizes) > 1 + 1e-9
        if len(sizes) == 2:
            by, cuts = "time", _cut_dates(dataset, sizes, lengths)
        elif by == "series" or (
            by is None and dataset.kind == "grid" and (counted or len(lengths) >= np.count_nonzero(sizes))
        ):
            part_of = np.searchsorted(
                _cut_series(dataset, sizes, counted), np.arange(len(lengths)), side="right"
            )
            by, cuts = "series", lengths[:, None] * (np.arange(4) > part_of[:, None])
        else:
            by, cuts = "time", _cut_times(dataset, sizes, counted, lengths)
        return cls(starts[:, None] + cuts, ends - leave_last, by, shift)

    def ranges(self, part: str) -> np.ndarray:
        """(series, 2): the start and stop of the part's rows in the data."""
        return self.edges[:, list(PARTS[part])]

    def origins(
        self, part: str, padding: Padding, lookback: int, horizon: int, masked: bool = False
    ) -> Origins:
        """A window belongs to the part that holds all its target rows, and crosses no gap.

        A masked one needs a single row before its origin. To learn from, it needs a single target too. To be
        scored, it has a whole horizon where the series' part is that long.
        """
        series, start = padding.series, padding.sources
        low, high = self.ranges(part)[series].T
        high = np.minimum(high, self.ends[series])
        stop = np.minimum(start + padding.sizes, high)
        first = start + ((padding.before > 0) if masked else lookback)
        earliest = np.maximum(first, low)
        earliest += (first - earliest) % self.shift
        if not masked:
            latest = stop - horizon
        elif part in ("train", "all"):
            latest = stop - 1
        else:
            latest = np.minimum(stop - 1, np.maximum(high - horizon, earliest * (start <= low)))
        counts = (latest - earliest) // self.shift + 1
        some = counts > 0
        firsts = (earliest - start + padding.starts)[some]
        return Origins(firsts, np.append(0, np.cumsum(counts[some])), series[some], self.shift)


def history_ends(dataset: Dataset) -> np.ndarray:
    """For each series, the row after its last observed value. Any rows from there on are its future."""
    bounds = dataset.series_bounds()
    return bounds[1:] if dataset.observed is None else bounds[:-1] + dataset.by_series(_history_rows)


def _history_rows(dataset: Dataset) -> np.ndarray:
    bounds = dataset.series_bounds()
    assert dataset.observed is not None
    if dataset.observed[bounds[1:] - 1].any(axis=1).all():
        return np.diff(bounds)
    seen = dataset.observed.any(axis=1) * np.arange(1, len(dataset.values) + 1)
    return np.maximum(np.maximum.reduceat(seen, bounds[:-1]) - bounds[:-1], 1)


def _cut_dates(dataset: Dataset, dates: list[str], lengths: np.ndarray) -> np.ndarray:
    import pandas as pd

    calendar, given = dataset.calendar, ",".join(dates)
    if not calendar.has_dates:
        raise InputError(
            f"{setting('split', given)} needs dates, and {dataset.source} has none. Give three shares."
        )
    try:
        stamps = [pd.Timestamp(date) for date in dates]
    except ValueError as error:
        raise InputError(
            f"{setting('split', given)}: {error}. Write dates as 2024-03-31 or 2024-03-31T14:00."
        ) from None
    moments = np.array([stamp.as_unit("us").asm8.astype(np.int64) for stamp in stamps])
    if calendar.zone:
        moments = np.where([bool(stamp.tz) for stamp in stamps], to_wall(moments, calendar.zone), moments)

    def clock(some: Dataset, rows: np.ndarray) -> np.ndarray:
        return calendar.civil(some.times(rows)).astype(np.int64)

    def rows_before(some: Dataset) -> np.ndarray:
        before = clock(some, np.arange(len(some.values)))[:, None] < moments
        return np.add.reduceat(before, some.series_bounds()[:-1], dtype=np.int64)

    times = clock(dataset, np.concatenate([dataset.segments.start, dataset.segments.stop - 1]))
    if not (dataset.is_share or times.min() < moments[0] <= moments[1] <= times.max()):
        first, last = (np.array([times.min(), times.max()]) // DAY).astype("M8[D]")
        raise InputError(
            f"{setting('split', given)} must be two dates in order within {dataset.source}, "
            f"which runs from {first} to {last}."
        )
    earlier = dataset.by_series(rows_before)
    return np.column_stack([0 * lengths, np.minimum(earlier, lengths[:, None]), lengths])


def _cut_times(dataset: Dataset, sizes: list[float], counted: bool, lengths: np.ndarray) -> np.ndarray:
    """For each series, the four row numbers between which the parts lie."""
    if counted:
        if sum(sizes) > lengths.max() and not dataset.is_share:
            raise InputError(
                f"{setting('split')} asks for {int(sum(sizes))} rows, and the longest series in "
                f"{dataset.source} has {lengths.max()}. Give smaller numbers, or fractions such as "
                "0.7,0.1,0.2."
            )
        return np.minimum(np.cumsum([0, *map(int, sizes)]), lengths[:, None])
    # As the forecasting literature does: training and test round down, and validation gets the rest.
    train, test, used = (
        np.floor(lengths * s + 1e-6).astype(np.int64) for s in (sizes[0], sizes[2], sum(sizes))
    )
    train = np.maximum(train, bool(sizes[0]))
    test_start = np.maximum(used - test, train)
    used = np.maximum(used, test_start)
    return np.stack([0 * train, train if sizes[1] or not sizes[0] else test_start, test_start, used], axis=1)


def _cut_series(dataset: Dataset, sizes: list[float], counted: bool) -> np.ndarray:
    """The series number at which each part stops."""
    count = len(dataset.series)
    if counted:
        taken = [int(size) for size in sizes]
    else:
        val, test = (max(1, round(count * size)) if size else 0 for size in sizes[1:])
        taken = [max(1, math.floor(count * sum(sizes) + 1e-6) - val - test) if sizes[0] else 0, val, test]
    if sum(taken) > count:
        raise InputError(
            f"{setting('split')} needs {sum(taken)} series, and {dataset.source} has {count}. "
            f"Give smaller numbers, or {setting('split_by', 'time')}."
        )
    return np.cumsum(taken)


def fitted_counts(counts: tuple[float, ...], have: int, source: str) -> tuple[float, ...]:
    """Counts of series, shrunk in proportion where the data has fewer."""
    wanted = int(sum(counts))
    if have >= wanted:
        return counts
    val, test = (max(1, round(count * have / wanted)) if count else 0 for count in counts[1:])
    if val + test >= have:
        raise InputError(
            f"the config divides {wanted} series, and {source} has {have}. Give more data, "
            f"or {setting('split_by', 'time')}."
        )
    fitted = have - val - test, val, test
    logger.warning(
        "The config divides %d series, and %s has %d: taking %d to train, %d to validate and %d to test.",
        *(wanted, source, have, *fitted),
    )
    return fitted
