"""The data as it stood at an earlier origin, with the known inputs that were to follow."""

from dataclasses import replace

import numpy as np

from instep._data.dataset import Dataset, make_segments
from instep._data.series.filling import fill
from instep._forecast.problem.padding import Padding
from instep._forecast.problem.problem import Problem


def rewound(dataset: Dataset, stops: np.ndarray, starts: np.ndarray | None = None) -> Dataset:
    """Each series' rows from its start up to its stop. A series that has none is left out."""
    chosen = np.flatnonzero(stops > (dataset.series_bounds()[:-1] if starts is None else starts))
    earlier = replace(dataset.take(chosen, starts, stops), empty_tail=0)
    if earlier.observed is not None:
        # A column that begins late was filled from its first reading, which may lie after the stop.
        means = earlier.values.sum(0, where=earlier.observed) / np.maximum(earlier.observed.sum(0), 1)
        values, observed = np.where(earlier.observed, earlier.values, np.nan), earlier.observed.copy()
        fill(values, earlier.series_bounds(), observed, means.tolist(), earlier.category_places)
        return replace(earlier, values=values, observed=observed)
    return earlier


def awaiting(
    dataset: Dataset, problem: Problem, stops: np.ndarray, horizon: int, starts: np.ndarray | None = None
) -> Dataset:
    """`rewound`, and then `horizon` rows that hold the true known inputs and nothing else."""
    past = rewound(dataset, stops, starts)
    if not problem.given:
        return past
    padding, ends = Padding.of(dataset, 0, horizon), past.series_bounds()[1:]
    last_rows = stops[stops > (dataset.series_bounds()[:-1] if starts is None else starts)] - 1
    sources, _ = padding.data_rows(padding.places(last_rows)[:, None] + np.arange(1, horizon + 1))
    is_known = np.isin(dataset.columns, problem.given)
    ahead = np.where(is_known, dataset.values[sources.ravel()], past.values[ends - 1].repeat(horizon, 0))
    observed = np.ones(past.values.shape, bool) if past.observed is None else past.observed
    series, start, stop = (past.segments[name] for name in ("series", "start", "stop"))
    return replace(
        past,
        values=np.insert(past.values, ends.repeat(horizon), ahead, axis=0),
        observed=np.insert(observed, ends.repeat(horizon), is_known, axis=0),
        segments=make_segments(
            series, start + horizon * series, stop + horizon * (series + (stop == ends[series]))
        ),
    )
