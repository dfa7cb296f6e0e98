"""The next forecast of a few series, for the report. It is `predict`'s own, by the fit that is stored."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from instep._base.errors import InputError
from instep._base.logs import withheld
from instep._data.dataset import Dataset
from instep._forecast.problem.folds import history_ends
from instep._forecast.problem.padding import Padding
from instep._forecast.problem.preparation import Prepared
from instep._forecast.problem.table import truth_at
from instep._forecast.serve.rewinding import awaiting
from instep._runs.result import Result

if TYPE_CHECKING:
    from instep._forecast.forecaster import Forecaster
    from instep._forecast.serve.trained import TrainedModel

_MOST_SERIES = 12
_MOST_CELLS = 20_000
_CELLS_SENT = 200_000
_BANDS = {"low": 0.05, "inner_low": 0.25, "inner_high": 0.75, "high": 0.95}


@dataclass(frozen=True)
class Upcoming:
    """What is forecast from. It is small, since every rank is sent it."""

    dataset: Dataset
    last_rows: np.ndarray  # of each of its series, in the whole data

    @classmethod
    def of(cls, prepared: Prepared) -> "Upcoming | None":
        """From the data's end, or else from the latest origin that has a horizon of known inputs."""
        dataset, problem, folds = prepared.dataset, prepared.problem, prepared.folds
        firsts, stops = dataset.series_bounds()[:-1], folds.ends + prepared.settings.leave_last
        if problem.given:
            stops = np.minimum(stops, history_ends(dataset.with_columns(problem.given)) - problem.horizon)
        able = np.flatnonzero(stops > firsts)
        if not len(able):
            return None
        chosen = few_of(able, problem.horizon, len(problem.targets))
        stops = np.where(np.isin(np.arange(len(stops)), chosen), stops, 0)
        rows = max(problem.lookback + 100, _CELLS_SENT // (len(chosen) * len(dataset.columns)))
        whole = any(member.scaling == "series" for member in prepared.members)
        starts = firsts if whole else np.maximum(firsts, stops - rows)
        sent = awaiting(dataset, problem, stops, problem.horizon, starts)
        skipped = sent.series_bounds()[1:] - problem.horizon * bool(problem.given) - stops[chosen]
        return cls(sent, history_ends(sent.with_columns(problem.targets)) - 1 - skipped)

    def forecast(self, folder: Path, opening: Result, forecaster: "Forecaster") -> dict[str, Any]:
        """Once the weights and bands are in `folder`."""
        from instep._forecast.serve.trained import TrainedModel

        members = [asdict(member) for member in forecaster.members]
        result: Any = {**opening, "status": "done", "model": {"members": members}}
        model = TrainedModel(folder, result, trust_code=True)
        model.forecaster = forecaster
        return curves_of(model, self.dataset, runtime="torch") | {"last_rows": self.last_rows}


def few_of(series: np.ndarray, horizon: int, targets: int) -> np.ndarray:
    count = min(
        len(series), _MOST_SERIES, max(1, _MOST_CELLS // ((_rows_shown(horizon) + horizon) * targets))
    )
    return series[np.arange(count) * len(series) // count]


def curves_of(model: "TrainedModel", dataset: Dataset, **asked: Any) -> dict[str, Any]:
    from instep._forecast.serve import prediction

    levels = list(_BANDS.values()) if model.bands.exist else []
    try:
        with withheld(prediction.__name__) as notes:
            values = prediction.predict(model, dataset, quantiles=levels, **asked).values
    except InputError as error:  # which must not cost the user their run
        return {"curves": {}, "notes": [str(error)]}
    return {"curves": dict(zip(["forecast", *_BANDS], values.values(), strict=False)), "notes": notes}


def upcoming_document(targets: Dataset, made: dict[str, Any]) -> dict[str, Any]:
    """The `next` of forecasts.json, from `curves_of` and the `last_rows` of `targets` that they follow."""
    if not made["curves"]:
        return {"columns": [], "examples": [], "notes": made["notes"]}
    horizon = made["curves"]["forecast"].shape[1]
    before = _rows_shown(horizon)
    padding = Padding.of(targets, before, horizon)
    shown = slice(max(1, _MOST_CELLS // (before + horizon)))
    examples, ends = [], history_ends(targets)
    for number, last_row in enumerate(made["last_rows"]):
        rows = padding.places(last_row) + np.arange(1 - before, 1 + horizon)
        truth, first = truth_at(targets, padding, rows), padding.data_rows(rows)[1].argmax()
        series = padding.series[padding.segment(rows[before - 1])]
        examples.append(
            {
                "series": targets.series[series],
                "times": padding.calendar.labels(padding.times(rows[first:])),
                "truth": truth[first:, shown].T.tolist(),
                "rows_before_end": int(ends[series] - 1 - last_row),
                **{name: curve[number][:, shown].T.tolist() for name, curve in made["curves"].items()},
            }
        )
    return {"columns": targets.columns[shown], "examples": examples, "notes": made["notes"]}


def _rows_shown(horizon: int) -> int:
    return max(min(3 * horizon, 1000), 40)
