"""Calendars that repeat each week: working days, and opening hours."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from instep._data.calendars.calendar import DAY, MONDAY, SECOND, WEEK, WORKDAYS, Calendar

Candidate = tuple[Calendar, float]  # and how many times the data repeats its pattern


def working_days(times: np.ndarray, calendar: Calendar) -> Iterator[Candidate]:
    days = np.unique((times - MONDAY) // DAY)
    weekdays, counts = np.unique(days % 7, return_counts=True)
    if 1 < len(weekdays) < 7 and _none_rare(counts):
        weekmask = "".join("01"[day in weekdays] for day in range(7))
        yield replace(calendar, unit="weekday", step=1, weekmask=weekmask), len(days) / len(weekdays)


def working_hours(times: np.ndarray, step: int, calendar: Calendar) -> Iterator[Candidate]:
    """Just the times of the week that have rows; then, for shorter data, the same hours on each open day."""
    if len(np.unique(times[: 1 << 20] % WEEK)) * step == WEEK:  # spares large data the sorting below
        return
    times = np.unique(times) - MONDAY
    week, counts = np.unique(times % WEEK, return_counts=True)
    if len(week) * step != WEEK and _none_rare(counts):
        yield _open_at(week, step, calendar), len(times) / len(week)
    clocks, counts = np.unique(times % DAY, return_counts=True)
    if len(clocks) * step != DAY and _none_rare(counts):
        days = np.unique(times // DAY)
        skips_a_weekend = (days % 7 < 5).all() and days[0] // 7 != days[-1] // 7
        weekdays = np.arange(WORKDAYS.count("1") if skips_a_weekend else 7)
        yield _open_at((weekdays[:, None] * DAY + clocks).ravel(), step, calendar), len(times) / len(clocks)


def keeps_hours(times: np.ndarray, step: float) -> bool:
    """Whether rows `step` apart come back day after day at the same times, which leave some of it empty."""
    clocks = len(np.unique(times % DAY))
    return step >= SECOND and clocks * step < 0.97 * DAY and len(np.unique(times)) >= 2 * clocks


def _none_rare(counts: np.ndarray) -> bool:
    """A time that has a row now and then is a stray, and no part of a calendar."""
    return bool(counts.min() >= max(2, np.median(counts) / 2))


def _open_at(week: np.ndarray, step: int, calendar: Calendar) -> Calendar:
    breaks = np.flatnonzero(np.diff(week) != step)
    hours = zip(week[np.append(0, breaks + 1)].tolist(), week[np.append(breaks, -1)].tolist(), strict=True)
    return replace(calendar, unit="hours", step=step, hours=tuple(hours))
