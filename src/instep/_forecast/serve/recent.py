"""The last rows of some series and the known inputs of their future, as a forecast starts from them."""

from dataclasses import dataclass, replace
from itertools import count, repeat

import numpy as np

from instep._base.errors import InputError, listing
from instep._base.spelling import setting
from instep._data.dataset import Dataset
from instep._data.readers import memory
from instep._forecast.problem.folds import history_ends
from instep._forecast.problem.inputs import at, static_values
from instep._forecast.problem.padding import Padding
from instep._forecast.problem.problem import Problem, targets_of
from instep._forecast.problem.scaling import series_moments
from instep._forecast.problem.table import observed_at, scaled_moments
from instep._models.contract import Windows

_ALONG_TIME = ("rows", "observed", "real", "past", "known", "times")


@dataclass(frozen=True)
class Recent:
    """`arrays` have the series first. Those along time have `before` rows up to the origin, and go on."""

    arrays: dict[str, np.ndarray]
    before: int
    problem: Problem

    def only(self, series: np.ndarray | slice) -> "Recent":
        return replace(self, arrays={name: values[series] for name, values in self.arrays.items()})

    def windows(self, later: int | np.ndarray = 0) -> Windows:
        """Those of a forecast from `later` rows after the origin: one number, or one for each series."""
        lookback, count = self.problem.lookback, len(self.arrays["rows"])
        rows = (self.before - lookback + later + np.zeros(count, np.int64))[:, None]
        rows = rows + np.arange(lookback + self.problem.horizon)
        beside = dict(self.arrays)
        for name in _ALONG_TIME:
            own = rows if name in ("known", "times") else rows[:, :lookback]
            beside[name] = beside[name][np.arange(count)[:, None], own]
        return Windows.of(beside.pop("rows"), beside)


class Histories:
    """All the series of a data set, to be forecast `horizon` rows on."""

    def __init__(
        self, dataset: Dataset, future: Dataset | None, problem: Problem, before: int, horizon: int
    ) -> None:
        self.dataset, self.targets = dataset, targets_of(dataset, len(problem.targets))
        self.last_rows = history_ends(self.targets) - 1
        self._problem, self._before, self._horizon = problem, before, horizon
        self._after = -(-horizon // problem.horizon) * problem.horizon
        self.padding = Padding.of(dataset, before, self._after)
        self._origins = self.padding.places(self.last_rows) + 1
        self._static = problem.static(static_values(dataset, problem.static.columns))
        self._moments: dict[bool, np.ndarray] = {}
        self._future = self._known_ahead(future) if problem.given else None

    def recent(self, series: slice, dtype: str, *, with_moments: bool) -> Recent:
        problem, padding = self._problem, self.padding
        rows = self._origins[series, None] + np.arange(-self._before, self._after)
        sources, real = padding.data_rows(rows)
        known = problem.raw("known", self.dataset, padding, rows)
        if self._future is not None:
            # Rows past the asked horizon only fill the model's own, and are thrown away.
            ahead = self._future[series][:, np.minimum(np.arange(self._after), self._horizon - 1)]
            known[:, self._before :, : len(problem.given)] = ahead
        arrays = {
            "rows": problem.scaling.apply(self.targets.values[sources]).astype(dtype),
            "observed": observed_at(self.targets, padding, rows),
            "real": real,
            "past": problem.past(problem.raw("past", self.dataset, padding, rows)),
            "known": problem.known(known),
            "static": self._static[series],
            "times": padding.days(rows),
            "zero": np.tile(problem.zero, (len(rows), 1, 1)).astype(dtype),
        }
        if with_moments:
            arrays["moments"] = scaled_moments(problem, self.moments(as_scale=True)[series])
        return Recent(arrays, self._before, problem)

    def moments(self, *, as_scale: bool) -> np.ndarray:
        """`series_moments` of the histories, worked out once for all series."""
        if as_scale not in self._moments:
            ranges = np.column_stack([self.dataset.series_bounds()[:-1], self.last_rows + 1])
            self._moments[as_scale] = series_moments(self.targets, ranges, as_scale=as_scale)
        return self._moments[as_scale]

    def _known_ahead(self, future: Dataset | None) -> np.ndarray:
        """(series, horizon, inputs): from `future`, or else from the rows after the last targets."""
        dataset, given = self.dataset, self._problem.given
        rows = self._origins[:, None] + np.arange(self._horizon)
        places = np.array([dataset.columns.index(name) for name in given])
        sources, real = self.padding.data_rows(rows)
        values = _observed_values(dataset, sources, places, real)
        if future is not None:
            future = replace(future, source=setting("future")) if future.source == memory.NAME else future
            _check_one_clock(dataset, future)
            found, real = _matching_rows(
                dataset, future, self.padding.times(rows.ravel()).reshape(rows.shape)
            )
            offered = _observed_values(future, found, np.arange(len(given)), real)
            values = np.where(np.isnan(offered), values, offered)
        for series, lead, place in np.argwhere(np.isnan(values))[:1].tolist():
            where = at(dataset, self.last_rows[series], lead + 1)
            remedy = (
                ", and fills none in. Add it."
                if future
                else f". Give them with {setting('future', 'FILE')}, or in rows at the end whose targets "
                "are empty."
            )
            raise InputError(
                f"{(future or dataset).source} has no value of {given[place]!r} {where}. "
                f"The forecast needs {listing(given)} for each of its {self._horizon} rows{remedy}"
            )
        return values


def _check_one_clock(dataset: Dataset, future: Dataset) -> None:
    """Times with no offset may be local or in UTC, and the wrong guess would shift every input."""
    zoned, plain = (dataset, future) if dataset.calendar.zone else (future, dataset)
    if zoned.calendar.zone and not plain.calendar.zone and 0 < (plain.step_seconds or 0) < 86400:
        raise InputError(
            f"{zoned.source} has times in {zoned.calendar.zone}, and those of {plain.source} have no zone. "
            f"Name theirs, as in {setting('timezone', 'Europe/Berlin')}, or write both in one way."
        )


def _observed_values(dataset: Dataset, rows: np.ndarray, places: np.ndarray, real: np.ndarray) -> np.ndarray:
    seen = real[..., None] & (True if dataset.observed is None else dataset.observed[rows[..., None], places])
    return np.where(seen, dataset.values[rows[..., None], places], np.nan)


def _matching_rows(dataset: Dataset, future: Dataset, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The future's row for each series and time, and whether it has one. An unnamed series serves all."""
    own = np.zeros(len(dataset.series), np.int64)
    if len(future.series) > 1 or (future.series_column and dataset.series_column):
        numbers = dict(zip(future.series, count()))
        own = np.fromiter(map(numbers.get, dataset.series, repeat(-1)), np.int64)
    if dataset.time_column is None:
        times = np.broadcast_to(np.arange(times.shape[1]), times.shape)  # a row's place is its time
    lengths, held = np.diff(future.series_bounds()), future.times(np.arange(len(future.values)))
    distinct, codes = np.unique(np.concatenate([held, times.ravel()]), return_inverse=True)
    keys = np.arange(len(lengths)).repeat(lengths) * len(distinct) + codes[: len(held)]
    wanted = own[:, None] * len(distinct) + codes[len(held) :].reshape(times.shape)
    found = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
    return found, keys[found] == wanted
