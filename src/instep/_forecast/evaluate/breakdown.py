"""Where the errors lie: by lead, hour, weekday, day and series. It is what the report draws."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from instep._data.calendars.years import REAL
from instep._forecast.evaluate.tally import Tally, mean_of_known, ratio

_WORST = 8
_THURSDAY = 3  # the first day of 1970, counted from Monday


def breakdown(tally: Tally) -> list[dict[str, Any]]:
    """One view of all columns together, if there are several, and then one of each of the first columns.

    Every error is a mean absolute one. A series is given by its number.
    """
    targets, views = tally.part.table.problem.targets, tally.by_hour["cells"].shape[1]
    by_lead = {name: tally.viewed(name, sums) for name, sums in tally.by_lead.items()}
    along = {"lead": by_lead, **_along_the_calendar(tally)}
    found = []
    for view in range(len(targets) == 1, views):
        own: dict[str, Any] = {"column": targets[view - 1] if view else None}
        own |= {axis: _means(sums, tally.forecasters, np.s_[:, view]) for axis, sums in along.items()}
        own["coverage"] = ratio(by_lead["within 0.9"], by_lead["banded"])[:, view].tolist()
        if "hour" in along or "weekday" in along:
            own["days"] = _worst_days(tally, view)
        if len(tally.series) > 1:
            own |= _worst_series(tally, view)
        found.append(own)
    return found


def _along_the_calendar(tally: Tally) -> dict[str, Mapping[str, np.ndarray]]:
    step, along = tally.part.table.problem.step_days, dict[str, Mapping[str, np.ndarray]]()
    if not step or not len(tally.days):
        return along
    if step < 1 and np.count_nonzero(tally.by_hour["cells"][:, 0]) > 1:
        along["hour"] = tally.by_hour
    if step < 7 and len(tally.days) >= 5 and tally.part.table.padding.calendar.years == REAL:
        is_weekday = np.eye(7)[(tally.days + _THURSDAY) % 7].T
        along["weekday"] = {name: is_weekday @ sums for name, sums in tally.by_day.items()}
    return along


def _means(sums: Mapping[str, np.ndarray], names: Sequence[str], place: Any) -> dict[str, Any]:
    return {name: ratio(sums[name][place], sums["cells"][place]).tolist() for name in names}


def _worst_days(tally: Tally, view: int) -> list[dict[str, Any]]:
    """A day at the part's edge is left out: a few forecasts, at a few leads, would speak for all of it."""
    cells = tally.by_day["cells"][:, view]
    days = np.flatnonzero(cells > np.median(cells) / 4)
    worst = days[np.argsort(-tally.by_day["model"][days, view] / cells[days], kind="stable")[:_WORST]]
    return [
        {"day": str(tally.days[day].astype("M8[D]"))}
        | _means(tally.by_day, ["bias", *tally.forecasters], (day, view))
        for day in worst
    ]


def _worst_series(tally: Tally, view: int) -> dict[str, Any]:
    """By MASE, or else the largest series would always be the worst."""
    scaled = tally.scaled_errors("model")
    mase = scaled[:, view - 1] if view else mean_of_known(scaled, 1)
    sums = {name: tally.viewed(name, sums)[:, view] for name, sums in tally.by_series.items()}
    scored = np.flatnonzero(sums["cells"])
    worst = scored[np.argsort(-mase[scored], kind="stable")[:_WORST]]
    return {
        "series": [
            {"name": int(tally.series[own]), "mase": float(mase[own])} | _means(sums, tally.forecasters, own)
            for own in worst
        ],
        "series_scored": len(scored),
        "series_won": {name: int((sums["model"] < sums[name]).sum()) for name in tally.baselines.periods},
    }
