"""Events: where measurements leave the band of their forecasts from a few rows before."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._data import Dataset, forecast_table
from instep._dynamics import alarms
from instep._forecast.problem.folds import Folds, history_ends
from instep._forecast.problem.parts import Part
from instep._forecast.problem.preparation import cut, shaped
from instep._forecast.problem.problem import targets_of
from instep._forecast.serve.evaluation import part_of
from instep._forecast.serve.trained import TrainedModel
from instep._models.blend import point
from instep._models.modal.estimate import NINETY
from instep._models.modal.record import FEWEST_ROWS, Piece, without_gaps
from instep._ranks.world import progress
from instep._report.events import write_events_report
from instep._report.modes import check_place

logger = logging.getLogger(__name__)

_MOST_VALIDATED = 3000  # rows
_CELLS_AT_ONCE = 1 << 19
_EVENTS_DRAWN, _ROWS_AROUND = 8, 50


@dataclass(frozen=True)
class _Scored:
    """Consecutive rows of one series."""

    first: int
    scores: np.ndarray  # (rows, targets)


def detect(
    model: TrainedModel, data: Any, rate: float, report: Path | None, reading: Mapping[str, Any]
) -> pa.Table:
    if not isinstance(rate, Real) or not 1e-12 <= rate <= 0.01:
        raise InputError(
            f"{setting('false_alarms')} is {rate!r}. Give a share of the rows from 1e-12 to 0.01."
        )
    if report:
        check_place(report)
    model.checked_bands()
    problem = model.problem
    dataset = model.read(data, reading).reshaped(repeat_columns=model.settings.repeat_columns)
    ranges = np.column_stack(
        [dataset.series_bounds()[:-1], history_ends(targets_of(dataset, len(problem.targets)))]
    )
    scored = list(_scored(model, dataset, ranges))
    if not scored:
        raise InputError(
            f"{dataset.source} has no row with {problem.lookback} before it, which a forecast by "
            f"{model.folder} needs. Give a longer record."
        )
    limit = _threshold(model, scored, rate)
    events = [
        event for own in scored for event in alarms.events_in(own.scores, own.first, limit, problem.lookback)
    ]
    rows = sum(len(own.scores) for own in scored)
    logger.info(
        "Checked %s rows. A score above %.3g is an alarm, which chance gives up to %.2g times in these.",
        *(f"{rows:,}", limit, rate * rows),
    )
    table = _table(dataset, events)
    if report:
        _write_report(dataset, scored, events, limit, report)
    return table


def _scored(model: TrainedModel, dataset: Dataset, ranges: np.ndarray) -> Iterator[_Scored]:
    """The rows in these ranges, one for each series, that have a whole window before them."""
    problem, forecaster = model.problem, model.forecaster
    part, count = _whole(model, dataset), len(problem.targets)
    leads = sorted({min(lead, problem.horizon) - 1 for lead in alarms.LEADS})
    at_once = max(1, _CELLS_AT_ONCE // ((problem.lookback + problem.horizon) * count))
    for series, start, stop in dataset.segments.tolist():
        rows = np.arange(max(start + problem.lookback, ranges[series, 0]), min(stop, ranges[series, 1]))
        if not len(rows):
            continue
        forecasts, spreads = np.empty((2, len(rows), len(leads), count))
        origins = part.table.padding.places(rows)
        for first in range(0, len(rows), at_once):
            some = slice(first, first + at_once)
            inputs = part.at(origins[some]).inputs
            forecast, windows = forecaster.predict(inputs), inputs.copied_out()
            reach = model.bands.offsets(forecaster.spec, forecast, windows, inputs.beside, (0.05, 0.95))
            forecasts[some] = point(forecast)[:, leads].numpy()
            spreads[some] = (reach[:, leads].diff()[..., 0] / (2 * NINETY)).nan_to_num().numpy()
            progress(int(rows[some][-1]) + 1, len(dataset.values), "forecasting")
        truth, scores = part.table.tensors["rows"][origins].numpy(), np.zeros((len(rows), count))
        if dataset.observed is not None:
            truth = np.where(dataset.observed[rows, :count], truth, np.nan)
            # A forecast from the middle of a gap starts from a guess.
            forecasts = np.where(dataset.observed[rows - 1, None, :count], forecasts, np.nan)
        for place, lead in enumerate(leads):
            if (made := len(rows) - lead) > 0:
                own = alarms.standardised(truth[lead:] - forecasts[:made, place], spreads[:made, place])
                scores[lead:] = np.maximum(scores[lead:], own)
        yield _Scored(int(rows[0]), scores)


def _whole(model: TrainedModel, dataset: Dataset) -> Part:
    """A part that reaches every row. Gaps are interpolated: a held value would end in a jump."""
    count, values = len(model.problem.targets), dataset.values
    if dataset.observed is not None:
        values = values.copy()
        for _, start, stop in dataset.segments.tolist():
            piece = Piece(start, values[start:stop, :count], dataset.observed[start:stop, :count])
            if len(piece) >= FEWEST_ROWS and not piece.seen.all():
                values[start:stop, :count] = without_gaps(piece)
    bounds = dataset.series_bounds()
    folds = Folds(np.column_stack([bounds[:-1], *[bounds[1:]] * 3]), bounds[1:], "time")
    part = part_of(model, replace(dataset, values=values, observed=None), folds)
    # The last rows' horizons run past the data, where nothing is scored.
    ahead = {
        name: torch.cat([rows, rows[-1:].expand(model.problem.horizon, *rows.shape[1:])])
        for name, rows in part.table.tensors.items()
        if name in ("known", "times")
    }
    return replace(part, table=replace(part.table, tensors={**part.table.tensors, **ahead}), stops=None)


def _threshold(model: TrainedModel, scored: list[_Scored], rate: float) -> float:
    scores = _largest(_on_validation(model))
    if len(scores) < alarms.FEWEST_ROWS:
        logger.warning(
            "The validation rows of %s are not at hand or too few, so this data sets the threshold.",
            model.folder,
        )
        scores = _largest(scored)
    if len(scores) < alarms.FEWEST_ROWS:
        raise InputError(
            f"a threshold needs {alarms.FEWEST_ROWS} rows after the lookback of {model.problem.lookback}, "
            f"and the data has {len(scores)}. Give a longer record."
        )
    return alarms.threshold(scores, rate)


def _largest(scored: list[_Scored]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(own.scores.max(axis=1) for own in scored)])


def _on_validation(model: TrainedModel) -> list[_Scored]:
    """By the fit that had not learnt them. Empty if the data was in memory, or has moved or changed."""
    if (source := model.result["config"]["data"]) is None:
        return []
    try:
        dataset = replace(shaped(model.read(source, {}), model.settings), adjacency=model.problem.adjacency)
        model = model.as_tested()
    except InputError:
        return []
    if dataset.fingerprint() != model.result["data"]["fingerprint"] or not model.bands.exist:
        return []
    starts, stops = cut(targets_of(dataset, len(model.problem.targets)), model.settings).ranges("val").T
    lengths = np.diff(np.cumsum(stops - starts).clip(max=_MOST_VALIDATED), prepend=0)
    return list(_scored(model, dataset, np.column_stack([starts, starts + lengths])))


def _series_of(dataset: Dataset, rows: Any) -> list[str]:
    return [dataset.series[number] for number in dataset.series_of(rows)]


def _table(dataset: Dataset, events: list[alarms.Event]) -> pa.Table:
    def times(rows: list[int]) -> pa.ChunkedArray:
        """As a forecast from the row before would write them. One row more gives an empty table its types."""
        before = np.array([*rows, 1]) - 1
        return forecast_table(dataset, {"": np.zeros((len(before), 1))}, before).columns[-2][:-1]

    firsts = [event.first for event in events]
    names = [", ".join(dataset.columns[place] for place in event.columns) for event in events]
    return pa.table(
        {
            "series": pa.array(_series_of(dataset, firsts), pa.string()),
            "start": times(firsts),
            "end": times([event.last for event in events]),
            "score": pa.array([event.score for event in events], pa.float64()),
            "columns": pa.array(names, pa.string()),
        }
    )


def _write_report(
    dataset: Dataset, scored: list[_Scored], events: list[alarms.Event], limit: float, out: Path
) -> None:
    listed = [
        {
            "series": _series_of(dataset, [event.first])[0],
            "times": dataset.time_labels([event.first, event.last]),
            "score": event.score,
            "columns": [dataset.columns[place] for place in event.columns],
        }
        for event in events
    ]
    rows = np.concatenate([own.first + np.arange(len(own.scores)) for own in scored])
    bounds = dataset.series_bounds()
    for place in np.argsort([-event.score for event in events], kind="stable")[:_EVENTS_DRAWN]:
        event, after = events[place], np.searchsorted(bounds, events[place].first, side="right")
        around = np.arange(
            max(bounds[after - 1], event.first - _ROWS_AROUND),
            min(bounds[after], event.first + 2 * _ROWS_AROUND),
        )
        values = dataset.values[around][:, event.columns[:3]]
        if dataset.observed is not None:
            values = np.where(dataset.observed[around][:, event.columns[:3]], values, np.nan)
        listed[place]["trace"] = {
            "times": dataset.time_labels(around),
            "start": int(event.first - around[0]),
            "values": (values - dataset.values[event.first - 1, event.columns[:3]]).T.tolist(),
        }
    # A chart's worth of the scores: the highest of each group of rows, so that no event is thinned away.
    group = -(-len(rows) // 3000)
    highest, firsts = np.maximum.reduceat(_largest(scored), np.arange(0, len(rows), group)), rows[::group]
    several = len(dataset.series) > 1
    labels = [
        f"{name} " * several + time
        for name, time in zip(_series_of(dataset, firsts), dataset.time_labels(firsts), strict=True)
    ]
    marks = (np.searchsorted(rows, [event.first for event in events]) // group).tolist()
    write_events_report(dataset.source, listed, labels, highest.tolist(), marks, limit, out)
