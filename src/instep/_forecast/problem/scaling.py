"""Standardise columns by their training rows, in float64."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from instep._base.errors import InputError
from instep._base.row_blocks import row_blocks
from instep._base.spelling import setting
from instep._data.dataset import Dataset, spans

# (centre, spread) of each half of the columns: frequency and voltage; temperature and pressure.
FIXED = {"grid": ((60, 1 / (2 * np.pi)), (1, 0.1)), "climate": ((10, 12), (1015, 8))}


@dataclass(frozen=True, eq=False)
class Scaling:
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, dataset: Dataset, ranges: np.ndarray) -> "Scaling":
        """The mean and standard deviation of what was observed in each series' range. A constant gets 1.

        A column that begins after them is measured on its own rows, or its errors would have no unit.
        """
        width = len(dataset.columns)
        # Sums are taken about the first row, so that 60 +- 0.003 keeps its digits and a constant sums to 0.
        origin = dataset.values[ranges[np.argmax(ranges[:, 1] > ranges[:, 0]), 0]]
        count, total, squares = np.zeros(width), np.zeros(width), np.zeros(width)
        for deviations, seen in _deviations(dataset, ranges, origin):
            count += seen
            total += deviations.sum(axis=0)
        late, count = count < 2, np.maximum(count, 1)
        mean = origin + total / count
        for deviations, _ in _deviations(dataset, ranges, mean):
            squares += np.einsum("ij,ij->j", deviations, deviations)
        spread = np.sqrt(squares / count)
        if late.any() and np.ptp(ranges, axis=1).sum() < len(dataset.values):
            whole = cls.fit(dataset, sliding_window_view(dataset.series_bounds(), 2))
            mean, spread = np.where(late, whole.mean, mean), np.where(late, whole.scale, spread)
        return cls(mean, np.where(spread > 1e-14 * np.abs(mean), spread, 1.0))

    @classmethod
    def fixed(cls, dataset: Dataset, kind: str) -> "Scaling":
        width = len(dataset.columns)
        if dataset.kind != kind or dataset.features != 2:
            raise InputError(
                f"{setting('scaling', kind)} holds constants for all columns of {kind} data, and "
                f"{dataset.source} is {dataset.kind} data with {width} columns. Use "
                f"{setting('scaling', 'standard')}."
            )
        return cls(*np.repeat(np.array(FIXED[kind], np.float64), width // 2, 0).T)

    def apply(self, values: np.ndarray) -> np.ndarray:
        scaled = values - self.mean
        scaled /= self.scale
        return scaled

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values * self.scale + self.mean

    def to_json(self) -> dict[str, list[float]]:
        return {"mean": self.mean.tolist(), "scale": self.scale.tolist()}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Scaling":
        return cls(np.array(document["mean"], np.float64), np.array(document["scale"], np.float64))


def _deviations(dataset: Dataset, ranges: np.ndarray, centre: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
    """Blocks of training rows less `centre`, 0 where filled, each with its count of observed values."""
    for some, own in dataset.blocks(ranges):
        if not len(own := own[own[:, 1] > own[:, 0]]):
            continue
        numbers = spans(own[:, 0], own[:, 1] - own[:, 0]) if len(own) > 1 else None
        start, stop = own[0] if numbers is None else (0, len(numbers))
        for block in row_blocks(start, stop, len(centre)):
            rows = block if numbers is None else numbers[block]
            deviations = some.values[rows] - centre
            if some.observed is None:
                yield deviations, len(deviations)
            else:
                yield deviations * some.observed[rows], some.observed[rows].sum(axis=0)


def series_moments(dataset: Dataset, ranges: np.ndarray, *, as_scale: bool = True) -> np.ndarray:
    """(series, 2, columns): the mean and standard deviation of each series' range, or else of all of it."""
    return dataset.by_series(partial(_moments, as_scale=as_scale), ranges)


def _moments(dataset: Dataset, ranges: np.ndarray, *, as_scale: bool) -> np.ndarray:
    bounds = dataset.series_bounds()
    ranges = np.where(ranges[:, 1:] > ranges[:, :1], ranges, np.column_stack([bounds[:-1], bounds[1:]]))
    lengths, rows = np.diff(bounds), np.arange(len(dataset.values))
    counted = ((rows >= ranges[:, 0].repeat(lengths)) & (rows < ranges[:, 1].repeat(lengths)))[:, None]
    counted = counted if dataset.observed is None else counted & dataset.observed

    def means(values: np.ndarray) -> np.ndarray:
        counts = np.add.reduceat(counted, bounds[:-1], dtype=np.int64)
        return np.add.reduceat(values * counted, bounds[:-1]) / np.maximum(counts, 1)

    mean = means(dataset.values)
    spread = np.sqrt(means((dataset.values - mean.repeat(lengths, axis=0)) ** 2))
    still = np.where(mean != 0, 0.01 * np.abs(mean), 1.0) * as_scale
    return np.stack([mean, np.where(spread > 1e-14 * np.abs(mean), spread, still)], axis=1)


def sampled(dataset: Dataset, ranges: np.ndarray, most: int = 1 << 20) -> np.ndarray:
    """About `most` values from these rows, evenly spread, as (rows, columns) with NaN where not observed."""
    bounds = np.append(0, np.cumsum(ranges[:, 1] - ranges[:, 0]))
    count = min(int(bounds[-1]), max(200, most // len(dataset.columns)))
    numbers = np.arange(count) * bounds[-1] // max(count, 1)
    which = np.searchsorted(bounds, numbers, side="right") - 1
    rows = ranges[which, 0] + numbers - bounds[which]
    values = dataset.values[rows]
    return values if dataset.observed is None else np.where(dataset.observed[rows], values, np.nan)


def floors(dataset: Dataset, ranges: np.ndarray) -> list[bool]:
    """Which columns cannot go below zero.

    Never having done so is no evidence: nor do a summer's temperatures. Values that pile up at zero are, as
    are counts that come near it, and values that span magnitudes and lean as sizes do.
    """

    def has_floor(values: np.ndarray) -> bool:
        if len(values) < 3 or values.min() < 0:
            return False
        low, middle, high = np.quantile(values, [0.02, 0.5, 0.98])
        near = np.mean(values <= 0.1 * high)
        counts = not (values % 1).any() and values.min() <= 0.15 * high
        leaning = high > 4 * low and high - middle > 1.5 * (middle - low)
        return bool(np.mean(values == 0) >= 0.01 or near >= 0.05 or counts or leaning)

    return [has_floor(column[~np.isnan(column)]) for column in sampled(dataset, ranges, 1 << 17).T]
