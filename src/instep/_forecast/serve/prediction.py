"""Forecast the rows that follow each series."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import NormalDist
from typing import Any

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError, listing
from instep._base.spelling import setting
from instep._data import Dataset, forecast_table
from instep._data.options import DEFAULT_MAX_GAP
from instep._forecast.config.settings import checked
from instep._forecast.problem.inputs import at
from instep._forecast.problem.members import in_rows
from instep._forecast.serve import screening
from instep._forecast.serve.recent import Histories, Recent
from instep._forecast.serve.runtimes import for_arrays
from instep._forecast.serve.trained import TrainedModel
from instep._models.blend import point
from instep._models.contract import Predict, Windows
from instep._models.transform import filled

logger = logging.getLogger(__name__)

MOST_VALUES = 500_000_000  # in one forecast
_CELLS_AT_ONCE = 1 << 18  # for the model
_PIECES_SCREENED = 4  # together, since each row back costs a call of the model for a few series
_LEAST_COVERAGE = 0.8
_MOST_NAMED = 5


@dataclass(frozen=True)
class Prediction:
    histories: Histories
    values: dict[str, np.ndarray]  # by what follows a target's name: (series, horizon, targets)

    @property
    def dataset(self) -> Dataset:
        return self.histories.dataset

    def table(self) -> pa.Table:
        named = list(enumerate(self.histories.targets.columns))
        columns = {
            name + suffix: own[..., place] for suffix, own in self.values.items() for place, name in named
        }
        if len(columns) < len(named) * len(self.values):
            raise InputError("a target has the name of another one's band. Rename it, or ask for no band.")
        return forecast_table(self.dataset, columns, self.histories.last_rows)


def predict(
    model: TrainedModel,
    data: Any,
    *,
    future: Any = None,
    quantiles: Sequence[float] | None = None,
    interval: float | None = None,
    horizon: int | str | None = None,
    runtime: str = "auto",
    keep_readings: bool = False,
    reading: Mapping[str, Any] | None = None,
) -> Prediction:
    problem, reading = model.problem, reading or {}
    levels = _levels(model, quantiles, interval)
    horizon = checked({"horizon": horizon}).get("horizon", problem.horizon)
    dataset = model.read(data, reading).reshaped(repeat_columns=model.settings.repeat_columns)
    horizon = in_rows(horizon, "horizon", dataset)
    if (size := len(dataset.series) * horizon * len(problem.targets) * (1 + len(levels))) > MOST_VALUES:
        raise InputError(
            f"this forecast has {size:,} values, and the limit is {MOST_VALUES:,}. "
            "Give fewer series at a time."
        )
    if future is not None and not problem.given:
        logger.warning("%s has no known inputs, so the future that was given is not used.", model.folder)
    ahead = model.read(future, reading, problem.given) if future is not None and problem.given else None
    histories = Histories(dataset, ahead, problem, problem.lookback + screening.RECENT_ROWS, horizon)
    if model.spec.masked and 2 * (longest := np.diff(dataset.series_bounds()).max()) < problem.lookback:
        logger.warning(
            "The model looks back %d rows, and no series has over %d. More history would help.",
            problem.lookback,
            longest,
        )
    cells = (problem.lookback + horizon) * len(problem.targets)
    forecaster = for_arrays(model, runtime, cells * len(dataset.series))
    forecasting = _Forecasting(model, histories, forecaster, sorted(set(levels.values())), horizon)
    at_once = max(1, _CELLS_AT_ONCE // cells)
    screened = _PIECES_SCREENED * at_once
    with np.errstate(all="ignore"):  # a formula computes both sides of each choice, and drops one
        pieces = [
            forecasting(slice(first, first + screened), at_once, keep_readings)
            for first in range(0, len(dataset.series), screened)
        ]
    forecasting.say_what_was_found()
    curves = np.moveaxis(np.concatenate(pieces), -1, 0)
    places = {"": 0} | {suffix: 1 + forecasting.levels.index(level) for suffix, level in levels.items()}
    values = problem.scaling.undo(curves)
    # Rounding on the way back from the table's units must not leave a value that is at its floor below zero.
    values[curves == model.bands.floor.astype(model.dtype)] = 0
    return Prediction(histories, {suffix: values[place] for suffix, place in places.items()})


def _levels(
    model: TrainedModel, quantiles: Sequence[float] | None, interval: float | None
) -> dict[str, float]:
    """The level of each band, by what follows the target's name."""
    asked = (
        model.problem.quantiles
        if quantiles is None
        else checked({"quantiles": quantiles}).get("quantiles", ())
    )
    levels = {f"_q{level:g}": level for level in asked}
    if interval is not None:
        if isinstance(interval, bool) or not isinstance(interval, int | float) or not 0.1 <= interval <= 0.99:
            raise InputError(f"interval is {interval!r}. It must be from 0.1 to 0.99, such as 0.9.")
        levels |= {"_lower": round(0.5 - interval / 2, 12), "_upper": round(0.5 + interval / 2, 12)}
    if levels:
        model.checked_bands()
        held = model.result.get("test", {}).get("coverage", {}).get("0.9")
        if held is not None and held < _LEAST_COVERAGE and not model.result.get("refitted"):
            logger.warning(
                "This run's 90%% intervals held only %.0f%% of its test values, "
                "so these are likely too narrow. "
                f"Train with a larger or more varied validation part ({setting('split')}).",
                100 * held,
            )
    return levels


class _Forecasting:
    """Forecasts some series at a time, and remembers what the user should be told about them."""

    def __init__(
        self, model: TrainedModel, histories: Histories, predict: Predict, levels: list[float], horizon: int
    ) -> None:
        self._model, self._histories, self.levels, self._horizon = model, histories, levels, horizon
        self._predict, self._spec, self._bands = predict, model.spec, model.bands
        self._found: dict[str, tuple[int, list[str]]] = {}

    def __call__(self, series: slice, at_once: int, keep_readings: bool) -> np.ndarray:
        """(series, horizon, targets, 1 + levels), in the table's units."""
        model, problem = self._model, self._model.problem
        recent = self._histories.recent(series, model.dtype, with_moments=self._spec.scaling == "series")
        absent, stuck = screening.rows_since_observed(recent), screening.stuck(recent)
        max_gap = (
            DEFAULT_MAX_GAP if model.settings.reading.max_gap is None else model.settings.reading.max_gap
        )
        if not self._spec.masked:
            self._fill(recent, absent > max_gap, series.start)
        if not keep_readings and self._bands.exist:
            for own, back, columns, values in screening.drop_wild_readings(recent, self._next_row):
                readings = values * problem.scaling.scale[columns] + problem.scaling.mean[columns]
                places = (
                    f"{problem.targets[column]} = {reading + 0:.6g} {self._at(series.start + one, 1 - back)}"
                    for one, column, reading in zip(own, columns, readings, strict=True)
                )
                keep = setting("keep_readings", True)
                finding = f"Far outside their own forecast, so taken as absent ({keep} keeps them)"
                self._note(finding, len(own), places)
        history = recent.arrays["rows"][:, : recent.before].copy()
        pieces = (recent.only(slice(first, first + at_once)) for first in range(0, len(history), at_once))
        curves = np.concatenate(list(map(self._roll, pieces)))
        dead = absent >= problem.lookback
        doubtful = (stuck | (absent > max_gap)) & ~dead
        if self.levels and doubtful.any():
            curves = np.where(doubtful[:, None, :, None], self._widened(curves, series), curves)
        curves = np.where(dead[:, None, :, None], np.nan, self._bands.floored(curves, history))
        for finding, which in {
            "No recent reading, so no forecast": dead,
            "No new reading for some time, so the band is as wide as the series' own spread": doubtful,
        }.items():
            found = np.argwhere(which)
            places = (f"{problem.targets[column]} {self._at(series.start + one, 0)}" for one, column in found)
            self._note(finding, len(found), places)
        return curves.astype(np.float64, copy=False)

    def say_what_was_found(self) -> None:
        for finding, (count, places) in self._found.items():
            rest = f" and {count - len(places)} more" if count > len(places) else ""
            logger.warning("%s: %s%s.", finding, listing(places), rest)

    def _note(self, finding: str, count: int, places: Iterator[str]) -> None:
        """Only the first few places are put into words."""
        if count:
            before, named = self._found.get(finding, (0, []))
            self._found[finding] = before + count, [*named, *islice(places, _MOST_NAMED - len(named))]

    def _at(self, series: int, later: int) -> str:
        return at(self._histories.dataset, self._histories.last_rows[series], later)

    def _fill(self, recent: Recent, stale: np.ndarray, first: int) -> None:
        """A model with no mask learnt from whole windows, so it is given the likeliest whole one."""
        rows, observed, real = (
            recent.arrays[name][:, : recent.before] for name in ("rows", "observed", "real")
        )
        usable = real[..., None] & (observed | ~stale[:, None])
        if not usable.all():
            rows[:] = np.where(usable.any(1, keepdims=True), filled(rows, usable, self._spec.season), rows)
        short = first + np.flatnonzero(~real[:, -self._spec.lookback :].all(1))
        self._note(
            f"The model looks back {self._spec.lookback} rows, so absent ones were filled in",
            len(short),
            (
                f"the forecast from {self._at(own, 0).removeprefix('in ').removeprefix('at ')}"
                for own in map(int, short)
            ),
        )

    def _once(self, inputs: Windows, levels: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        forecast = self._predict(inputs)
        if not levels:
            return point(forecast), point(forecast)[..., None][..., :0]
        return point(forecast), self._bands.offsets(
            self._spec, forecast, inputs.copied_out(), inputs.beside, levels
        )

    def _next_row(self, recent: Recent, later: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        forecast, reach = self._once(recent.windows(later), (0.005, 0.995))
        return forecast[:, 0], reach[:, 0]

    def _roll(self, recent: Recent) -> np.ndarray:
        """Past the model's own horizon, it forecasts on from its own forecast, and the errors add up."""
        own, pieces, first, carried = self._spec.horizon, [], None, None
        for later in range(0, self._horizon, own):
            forecast, offsets = self._once(recent.windows(later), self.levels)
            if first is None or carried is None:
                first = offsets
            else:  # its own forecast is calmer than real rows are, which must not narrow the band
                offsets = np.sign(first) * np.hypot(carried, np.maximum(abs(offsets), abs(first)))
            carried = abs(offsets[:, -max(1, own // 4) :]).mean(1, keepdims=True)
            pieces.append(np.concatenate([forecast[..., None], forecast[..., None] + offsets], -1))
            ahead = slice(recent.before + later, recent.before + later + own)
            recent.arrays["rows"][:, ahead], recent.arrays["observed"][:, ahead] = forecast, True
        return np.concatenate(pieces, 1)[:, : self._horizon]

    def _widened(self, curves: np.ndarray, series: slice) -> np.ndarray:
        scaling = self._model.problem.scaling
        mean, spread = np.moveaxis(self._histories.moments(as_scale=False)[series], 1, 0)
        scores = np.array([NormalDist().inv_cdf(level) for level in (0.5, *self.levels)])
        usual = scaling.apply(mean)[:, None, :, None] + (spread / scaling.scale)[:, None, :, None] * scores
        usual = usual.astype(curves.dtype)
        return np.where(
            scores < 0, np.minimum(curves, usual), np.where(scores > 0, np.maximum(curves, usual), curves)
        )
