"""Each origin's forecasts, set beside the truth and scored as a run's test is."""

from dataclasses import replace
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from instep._base.errors import InputError
from instep._data import forecast_table
from instep._data.output.forecasts import time_column
from instep._data.shares.whole import Whole
from instep._forecast.backtest.origins import Origin
from instep._forecast.evaluate.breakdown import breakdown
from instep._forecast.evaluate.tally import QUANTILES, Tally
from instep._forecast.fit.examples import with_series_names
from instep._forecast.problem.folds import Folds, Origins, history_ends
from instep._forecast.problem.padding import Padding
from instep._forecast.problem.parts import Part, Table
from instep._forecast.problem.problem import targets_of
from instep._forecast.problem.table import truth_at, write_table
from instep._forecast.serve.prediction import predict
from instep._forecast.serve.rewinding import awaiting
from instep._forecast.serve.trained import TrainedModel

_USUAL_LEVELS = (0.1, 0.5, 0.9)
_MOST_SERIES_SHOWN, _MOST_ORIGINS_SHOWN, _MOST_CELLS_SHOWN = 8, 24, 60_000


class Ledger:
    """`first` is the first origin's model, in whose units every origin is scored.

    Where the ranks hold a share of the series each, they forecast their own and add up the scores.
    """

    def __init__(self, whole: Whole, origins: list[Origin], first: TrainedModel, scratch: Path) -> None:
        self._whole, dataset, problem = whole, whole.own, first.problem
        self._dataset, self._targets = dataset, targets_of(dataset, len(problem.targets))
        self._problem, self._origins, self._season = problem, origins, first.forecaster.spec.season
        self._before = max(3 * problem.horizon, 40)
        self._padding = Padding.of(dataset, max(problem.lookback, self._before), 2 * problem.horizon)
        firsts, ends = dataset.series_bounds()[:-1], history_ends(self._targets)
        tested = np.minimum(origins[0].stops, ends)
        folds = Folds(np.column_stack([firsts, tested, tested, ends]), ends, "time")
        masked = [replace(first.members[0], masked=True)]
        files = write_table(
            scratch, dataset, problem, masked, self._padding, folds.ranges("train"), "float64"
        )
        table = Table({name: file.tensor() for name, file in files.items()}, problem, self._padding, folds)
        self._part = table.part("test", problem.lookback, masked=True)
        self._total = Tally(self._windows(origins), self._season, whole.series)
        self._tables: list[pa.Table] = []
        self._examples: list[dict[str, Any]] = []
        self._levels = (problem.quantiles or _USUAL_LEVELS) if first.bands.exist else ()
        self.alike: dict[str, str] = {}  # the origin's column, and the time's
        self.by_origin: list[dict[str, Any]] = []

    def add(self, origin: Origin, model: TrainedModel, *, keep_readings: bool) -> None:
        levels = sorted({*self._levels, *QUANTILES}) if model.bands.exist else []
        curves, part = self._forecast(origin, model, levels, keep_readings), self._windows([origin])
        rows, scaling = part.origins.firsts, self._problem.scaling
        forecast, quantiles = torch.from_numpy(scaling.apply(curves[""])), None
        if levels:
            quantiles = torch.stack(
                [torch.from_numpy(scaling.apply(curves[f"_q{q:g}"])) for q in QUANTILES], -1
            )
        batch, own = part.at(rows), Tally(part, self._season, self._whole.series)
        batch = replace(batch, scored=batch.scored & forecast.isfinite().flatten(0, 1))  # type: ignore[operator]
        for tally in (own, self._total):
            tally.add(rows, batch, batch.inputs.copied_out(), forecast, quantiles)
        own.join_shares(self._whole)
        self.by_origin.append({"origin": origin.label, "scores": _brief(own.scores())})
        self._tables.append(self._table(origin, rows, curves))
        self._keep_examples(origin, rows, curves)

    def table(self) -> pa.Table:
        return pa.concat_tables(self._tables)

    def places(self) -> np.ndarray:
        """For each row of `table`, a number by which it sorts among those of all ranks."""
        whole = self._whole
        each = [whole.numbers[own.due] + number * whole.series for number, own in enumerate(self._origins)]
        return np.concatenate(each).repeat(self._problem.horizon)

    def close(self) -> tuple[Any, dict[str, Any]]:
        """The scores, and what the report draws."""
        whole = self._whole
        self._total.join_shares(whole)
        views = breakdown(self._total)
        worst = np.isin(whole.numbers, [own["name"] for view in views for own in view.get("series", [])])
        named = [(int(whole.numbers[own]), whole.own.series[own]) for own in np.flatnonzero(worst)]
        return self._total.scores(), {
            "columns": self._problem.targets[: len(self._examples[0]["truth"])],
            "examples": self._examples,
            "breakdown": with_series_names(views, dict(chain(*whole.gathered(named, "worst series")))),
            "zone": self._dataset.calendar.zone,
        }

    def _windows(self, origins: list[Origin]) -> Part:
        rows = [self._padding.places(own.stops[own.due] - 1) + own.stale[own.due] + 1 for own in origins]
        series = np.concatenate([np.flatnonzero(own.due) for own in origins])
        return replace(
            self._part, origins=Origins(np.concatenate(rows), np.arange(len(series) + 1), series, 1)
        )

    def _forecast(
        self, origin: Origin, model: TrainedModel, levels: list[float], keep_readings: bool
    ) -> dict[str, np.ndarray]:
        """By suffix, (due series, horizon, targets). One whose last reading is older is forecast further."""
        horizon, curves = self._problem.horizon, dict[str, np.ndarray]()
        shape = (int(origin.due.sum()), horizon, len(self._problem.targets))
        for stale in np.unique(origin.stale[origin.due]).tolist():
            these = origin.due & (origin.stale == stale)
            past = awaiting(self._dataset, self._problem, origin.stops * these, stale + horizon)
            made = predict(
                model, past, quantiles=levels, horizon=stale + horizon, keep_readings=keep_readings
            )
            for suffix, values in made.values.items():
                curves.setdefault(suffix, np.empty(shape))[these[origin.due]] = values[:, stale:]
        return curves

    def _table(self, origin: Origin, rows: np.ndarray, curves: dict[str, np.ndarray]) -> pa.Table:
        horizon, calendar = self._problem.horizon, self._dataset.calendar
        truth = truth_at(self._targets, self._padding, rows[:, None] + np.arange(horizon))
        suffixes = ["", *(f"_q{level:g}" for level in self._levels)]
        kept = {"_truth": truth} | {suffix: curves.get(suffix, truth * np.nan) for suffix in suffixes}
        named = list(enumerate(self._problem.targets))
        columns = {name + suffix: own[..., place] for place, name in named for suffix, own in kept.items()}
        if len(columns) < len(named) * len(kept):
            raise InputError("a target has the name of another one's truth or band. Rename it.")
        table = forecast_table(self._dataset, columns, origin.stops[origin.due] - 1)
        # That counted from each series' last reading, which may lie before the origin.
        time, name = table.num_columns - len(columns) - 1, "origin"
        times = self._padding.times(rows - 1).repeat(horizon)
        ahead = calendar.advance(times, np.tile(np.arange(1, horizon + 1), len(rows)))
        table = table.set_column(time, table.column_names[time], time_column(calendar, ahead))
        while name in table.column_names:
            name += "_"
        self.alike = {name: table.column_names[time]}
        return table.add_column(time + 1, name, time_column(calendar, times))

    def _keep_examples(self, origin: Origin, rows: np.ndarray, curves: dict[str, np.ndarray]) -> None:
        if origin not in self._origins[-_MOST_ORIGINS_SHOWN:]:
            return
        length = self._before + self._problem.horizon
        room = max(1, _MOST_CELLS_SHOWN // (length * min(len(self._origins), _MOST_ORIGINS_SHOWN)))
        width = min(len(self._problem.targets), room)
        most, examples = min(_MOST_SERIES_SHOWN, room // width), []
        for place, series in enumerate(np.flatnonzero(origin.due)[:most]):
            own = rows[place] + np.arange(-self._before, self._problem.horizon)
            own = own[self._padding.data_rows(own)[1].argmax() :]
            edges = {"forecast": "", "low": "_q0.05", "high": "_q0.95"}
            example = {
                "series": self._dataset.series[series],
                "times": self._dataset.calendar.labels(self._padding.times(own)),
                "truth": truth_at(self._targets, self._padding, own)[:, :width].T.tolist(),
                **{k: curves[v][place, :, :width].T.tolist() for k, v in edges.items() if v in curves},
            }
            examples.append((int(self._whole.numbers[series]), example))
        everyone = sorted(chain(*self._whole.gathered(examples, "examples")), key=itemgetter(0))
        self._examples += [example for _, example in everyone[:most]]


def _brief(scores: Any) -> dict[str, Any]:
    """One origin's, without what grows with the horizon, or with the columns where there are several."""
    dropped = {"by_lead", "columns"} if len(scores["columns"]) > 1 else {"by_lead"}

    def without(own: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in own.items() if key not in dropped}

    return without(scores) | {"baselines": {name: without(own) for name, own in scores["baselines"].items()}}
