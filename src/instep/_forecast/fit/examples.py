"""A few windows of the run: forecasts for the report to plot, and samples to check an export on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from instep._base.files import to_json, write_text
from instep._forecast.fit.maps import maps_of
from instep._forecast.fit.upcoming import upcoming_document
from instep._forecast.problem.folds import Origins
from instep._forecast.problem.inputs import static_values
from instep._forecast.problem.preparation import Prepared
from instep._forecast.problem.problem import Problem
from instep._forecast.problem.scaling import series_moments
from instep._forecast.problem.table import observed_at
from instep._runs import names
from instep._runs.result import Outcome
from instep._runs.tensors import write_tensors

FORMAT = 1
LEVELS = (0.05, 0.95)
_MOST = 8
_MOST_CELLS = 60_000


def example_origins(prepared: Prepared) -> np.ndarray:
    """Evenly spaced windows of the last part that has any: not picked for looking good."""
    parts: list[Origins] = [prepared.origins(part) for part in ("test", "val", "train")]
    origins, problem = next((part for part in parts if len(part)), None), prepared.problem
    if origins is None:
        return prepared.padding.places(prepared.folds.ends[:1] - 1) + 1
    cells = (problem.lookback + problem.horizon) * len(problem.targets)
    count = min(len(origins), _MOST, max(2, _MOST_CELLS // cells))
    return origins.rows((2 * np.arange(count) + 1) * len(origins) // (2 * count))


def write_examples(folder: Path, prepared: Prepared, outcome: Outcome) -> None:
    """Takes from `outcome` what is only for the report."""
    scaled = outcome.pop("examples")  # (examples, horizon, columns, 3): the forecast and its 90% band
    problem, padding, targets = prepared.problem, prepared.padding, prepared.targets
    origins = example_origins(prepared)
    rows = origins[:, None] + np.arange(-problem.lookback, problem.horizon)
    values, observed = targets.values[padding.data_rows(rows)[0]], observed_at(targets, padding, rows)
    series = padding.series[padding.segment(origins)]
    write_tensors(folder / names.SAMPLES, _samples(prepared, rows, series, values, observed))

    first = max(0, problem.lookback - max(4 * problem.horizon, 60))
    shown = slice(max(1, _MOST_CELLS // rows[:, first:].size))
    truth = np.where(observed, values, np.nan)[:, first:, shown]
    examples = []
    for number, curves in enumerate(scaled):
        forecast, low, high = (problem.scaling.undo(curves[..., place])[:, shown].T for place in range(3))
        example: dict[str, Any] = {
            "series": targets.series[series[number]],
            "times": padding.calendar.labels(padding.times(rows[number, first:])),
            "truth": truth[number].T.tolist(),
            "forecast": forecast.tolist(),
        }
        examples.append(
            example | ({} if np.isnan(low).all() else {"low": low.tolist(), "high": high.tolist()})
        )
    document: dict[str, Any] = {"format": FORMAT, "columns": problem.targets[shown], "examples": examples}
    if "upcoming" in outcome:
        document["next"] = upcoming_document(targets, outcome.pop("upcoming"))
    if "breakdown" in outcome:
        document["breakdown"] = with_series_names(outcome.pop("breakdown"), targets.series)
        document["maps"] = maps_of(prepared, origins[-1], problem.scaling.undo(scaled[-1, -1, :, 0]))
    document["zone"] = padding.calendar.zone
    write_text(folder / names.FORECASTS, to_json(document, indent=None))


def with_series_names(
    views: list[dict[str, Any]], names: Sequence[str] | Mapping[int, str]
) -> list[dict[str, Any]]:
    return [
        view | {"series": [own | {"name": names[own["name"]]} for own in view.get("series", [])]}
        for view in views
    ]


def _samples(
    prepared: Prepared, rows: np.ndarray, series: np.ndarray, values: np.ndarray, observed: np.ndarray
) -> dict[str, np.ndarray]:
    """`windows` is in the table's units, and the rest in the user's, as an exported file takes them."""
    problem: Problem = prepared.problem
    dataset, padding, before = prepared.dataset, prepared.padding, slice(problem.lookback)
    samples = {"windows": problem.scaling.apply(values[:, before]), "times": 86400 * padding.days(rows)}
    if prepared.members[0].masked:
        samples["windows"][~observed[:, before]] = np.nan
    samples["past"] = problem.raw("past", dataset, padding, rows[:, before])
    samples["known"] = problem.raw("known", dataset, padding, rows)
    samples["static"] = static_values(dataset, problem.static.columns)[series]
    if any(member.scaling == "series" for member in prepared.members):
        samples["moments"] = series_moments(prepared.targets, prepared.folds.ranges("train"))[series]
    return samples
