"""Which windows exist, and which part each belongs to. A window is only its first row's number."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from instep._base.errors import InputError
from instep._data.dataset import Dataset

logger = logging.getLogger(__name__)

DEFAULT_PARTS = (0.7, 0.1, 0.2)


@dataclass(frozen=True, eq=False)
class WindowSet:
    """Windows numbered from 0, held as one stretch of evenly spaced windows for each segment."""

    first_rows: np.ndarray  # where each stretch's first window starts
    bounds: np.ndarray  # stretch i holds the windows from bounds[i] up to bounds[i + 1]
    shift: int

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def starts(self, sample_numbers: Any) -> np.ndarray:
        """The first input row of each of these windows."""
        numbers = np.asarray(sample_numbers, np.int64)
        stretch = self.bounds.searchsorted(numbers, side="right") - 1
        return self.first_rows[stretch] + (numbers - self.bounds[stretch]) * self.shift


@dataclass(frozen=True, eq=False)
class Split:
    train: WindowSet
    val: WindowSet
    test: WindowSet
    train_rows: np.ndarray  # (ranges, 2): the start and stop of the rows that scaling may see
    by: str


def split(
    dataset: Dataset,
    parts: str | Sequence[float] | None,
    by: str | None,
    lookback: int,
    horizon: int,
    *,
    shift: int = 1,
    leave_last: int = 0,
) -> Split:
    """Divide the windows into training, validation and test. The last two may be empty.

    A window belongs to the part that holds all its target rows. Windows start every `shift` rows of a
    segment, and none uses the last `leave_last` rows of a series.
    """
    sizes, counted = _parse_parts(parts)
    bounds = dataset.series_bounds()
    lengths = np.diff(bounds)
    if by is None:
        enough = counted or len(lengths) >= np.count_nonzero(sizes)
        by = "series" if dataset.kind == "grid" and enough else "time"
    if by == "time":
        cuts = _cut_times(dataset, sizes, counted, lengths)
    elif by == "series":
        part_of = np.searchsorted(_cut_series(dataset, sizes, counted), np.arange(len(lengths)), side="right")
        cuts = lengths[:, None] * (np.arange(4) > part_of[:, None])
    else:
        raise InputError(f"--split-by cannot be {by!r}. Choose time or series.")
    edges = bounds[:-1, None] + cuts

    series, start, stop = dataset.segments.series, dataset.segments.start, dataset.segments.stop
    stop = np.minimum(stop, bounds[series + 1] - leave_last)
    sets = []
    for part in range(3):
        earliest = np.maximum(start, edges[series, part] - lookback)
        earliest += (start - earliest) % shift
        latest = np.minimum(stop, edges[series, part + 1]) - lookback - horizon
        counts = (latest - earliest) // shift + 1
        sets.append(WindowSet(earliest[counts > 0], np.append(0, np.cumsum(counts[counts > 0])), shift))

    wanted = f"one window of {lookback + horizon} rows (--lookback {lookback} and --horizon {horizon})"
    longest = int((stop - start).max())
    if longest < lookback + horizon:
        gaps = len(series) > len(lengths)
        raise InputError(
            f"{dataset.source} is shorter than {wanted}: its longest "
            f"{'stretch between gaps' if gaps else 'series'} has {max(longest, 0)} rows. "
            f"Lower --lookback or --horizon, {'raise --max-gap, ' if gaps else ''}or give more data."
        )
    if sizes[0] and not len(sets[0]):
        hint = "; whole numbers count rows unless --split-by is series" if counted and by == "time" else ""
        raise InputError(
            f"The training part of {dataset.source} is shorter than {wanted}: it has at most "
            f"{cuts[:, 1].max()} rows a series. Lower --lookback or --horizon, or change --split{hint}."
        )
    for name, size, windows in zip(("validation", "test"), sizes[1:], sets[1:], strict=True):
        if size and not len(windows):
            logger.warning("The %s part is too short for a window. Change --split or --horizon.", name)
    if short := len(lengths) - len(np.unique(series[stop - start >= lookback + horizon])):
        logger.warning("%d of %d series are shorter than %s, and give none.", short, len(lengths), wanted)
    return Split(sets[0], sets[1], sets[2], edges[cuts[:, 1] > 0, :2], by)


def last_windows(dataset: Dataset, lookback: int) -> np.ndarray:
    """The first row of the last `lookback` rows of each series."""
    bounds = dataset.series_bounds()
    last = dataset.segments[np.searchsorted(dataset.segments.stop, bounds[1:])]
    for series, start, stop in last[last["stop"] - last["start"] < lookback][:1].tolist():
        gap = bool(start > bounds[series])
        name = f"Series {dataset.series[series]!r} in " if len(dataset.series) > 1 else ""
        raise InputError(
            f"{name}{dataset.source} has {stop - start} rows{' since its last long gap' * gap}, and the "
            f"model looks back {lookback}. Give more rows{', or raise --max-gap to fill the gap' * gap}."
        )
    return bounds[1:] - lookback


def _parse_parts(parts: str | Sequence[float] | None) -> tuple[list[float], bool]:
    """The three sizes, and whether they are counts rather than fractions."""
    words = parts.split(",") if isinstance(parts, str) else DEFAULT_PARTS if parts is None else parts
    try:
        sizes = [float(word) for word in words]
    except (TypeError, ValueError):
        sizes = []
    if len(sizes) == 3 and all(0 <= size < 2**62 for size in sizes) and any(sizes):
        if sum(sizes) <= 1 + 1e-9:
            return sizes, False
        if all(size.is_integer() for size in sizes):
            return sizes, True
    raise InputError(
        f"--split cannot be {parts!r}. Give training, validation and test as three fractions that add up to "
        "at most 1, such as 0.7,0.1,0.2, or as three whole numbers."
    )


def _cut_times(dataset: Dataset, sizes: list[float], counted: bool, lengths: np.ndarray) -> np.ndarray:
    """For each series, the four row numbers between which the parts lie."""
    if counted:
        if sum(sizes) > lengths.max():
            raise InputError(
                f"--split asks for {int(sum(sizes))} rows, and the longest series in {dataset.source} has "
                f"{lengths.max()}. Give smaller numbers, or fractions such as 0.7,0.1,0.2."
            )
        return np.minimum(np.cumsum([0, *map(int, sizes)]), lengths[:, None])
    # As the forecasting literature does: training and test round down, and validation gets the rest.
    train, test, used = (
        np.floor(lengths * s + 1e-6).astype(np.int64) for s in (sizes[0], sizes[2], sum(sizes))
    )
    test_start = used - test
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
            f"--split needs {sum(taken)} series, and {dataset.source} has {count}. "
            "Give smaller numbers, or --split-by time."
        )
    return np.cumsum(taken)
