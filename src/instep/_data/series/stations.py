"""Put stations side by side, as the nodes of a graph."""

from dataclasses import replace

import numpy as np

from instep._base.errors import InputError, listing
from instep._base.spelling import setting
from instep._data.dataset import Dataset, make_segments
from instep._data.series.filling import fill
from instep._data.storing.store import Store

_LEAST_SHARE = 0.8


def side_by_side(dataset: Dataset, named: set[str], max_gap: int, store: Store) -> tuple[Dataset, list[str]]:
    """One series with a column for each signal at each station, and the stations that it has.

    It keeps those that are `named`, or else report in over 80% of the hours in which any does.
    """
    bounds, width = dataset.series_bounds(), len(dataset.columns)
    seen = np.ones(dataset.values.shape, bool) if dataset.observed is None else dataset.observed
    times = dataset.times(np.arange(len(seen)))
    reported = seen.any(axis=1)
    shares = np.add.reduceat(reported, bounds[:-1], dtype=np.int64) / len(np.unique(times[reported]))
    chosen = np.isin(dataset.series, list(named)) if named & {*dataset.series} else shares > _LEAST_SHARE
    kept = np.flatnonzero(chosen)
    if not len(kept) or dataset.calendar.unit != "fixed":
        raise InputError(
            f"No station in {dataset.source} reports in more than 80% of the hours, so they cannot be the "
            f"nodes of a graph. Give stations that cover the same time, or {setting('resample')} them by "
            "the day."
        )
    hours = np.unique(times[np.repeat(chosen, np.diff(bounds))])
    counts = np.diff(hours) // int(dataset.calendar.step)
    firsts = np.append(0, np.flatnonzero(counts > max_gap + 1) + 1)
    places = np.append(0, np.cumsum(np.where(counts > max_gap + 1, 1, counts)))
    values = store.empty((int(places[-1]) + 1, width * len(kept)), np.float64)
    values[:] = np.nan
    for node, series in enumerate(kept):
        own = slice(bounds[series], bounds[series + 1])
        # A signal that a station never reports keeps its stand-in, so that no column is all NaN.
        trusted = seen[own] | ~seen[own].any(axis=0)
        values[places[np.searchsorted(hours, times[own])], node :: len(kept)] = np.where(
            trusted, dataset.values[own], np.nan
        )
    observed = store.empty(values.shape, bool)
    fill(values, np.array([0, len(values)]), observed)
    for node, series in enumerate(kept):
        observed[:, node :: len(kept)] &= seen[bounds[series] : bounds[series + 1]].any(axis=0)

    stations = [dataset.series[series] for series in kept]
    notes = [f"Put the stations side by side: {listing(stations)}."]
    if not named and (dropped := [name for name in dataset.series if name not in stations]):
        notes.append(f"Left out {listing(dropped)}: they report in 80% of the hours or fewer.")
    return replace(
        dataset,
        values=values,
        observed=None if observed.all() else observed,
        columns=[f"{column}_{station}" for column in dataset.columns for station in stations],
        series=["stations"],
        series_column=None,
        series_keys={},
        segments=make_segments(0 * firsts, places[firsts], np.append(places[firsts][1:], len(values))),
        first_times=hours[firsts],
        features=width,
        notes=dataset.notes + notes,
    ), stations
