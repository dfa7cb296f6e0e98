"""Calendars that repeat each month: on one day of it or a few, perhaps moved to a working day."""

from dataclasses import replace

import numpy as np

from instep._base.row_blocks import row_blocks
from instep._data.calendars.calendar import DAY, HOUR, MIDDLE, MONDAY, WORKDAYS, Calendar
from instep._data.calendars.years import REAL, first_day, month_length, month_of

_MONTH = 30.436875 * DAY
_MOST_DAYS = 6  # pentads
_USUAL_FIRST = list(dict.fromkeys([31, 1, 15, 8, 22, *range(1, 31)]))  # where the data fits several


def by_month(times: np.ndarray, gaps: np.ndarray, calendar: Calendar) -> Calendar | None:
    """The monthly calendar that these dates keep, if any. Its step is left at one month."""
    short = gaps < 0.85 * _MONTH
    each = max(2, round(_MONTH / gaps[short].mean())) if short.mean() > 0.5 else 1
    if each > _MOST_DAYS:
        return None
    times = np.unique(np.concatenate([np.unique(times[block]) for block in row_blocks(0, len(times), 1)]))
    monthly = replace(calendar, unit="month", step=1)
    # The dates of rows every two or four weeks drift, though too slowly to see in a few of them.
    drifts = np.ptp(gaps) < HOUR or not (gaps % gaps.min()).any()
    if each > 1:
        if drifts or len(times) < 3 * each:
            return None
        share, rule = _best_rule(times, each, monthly)
        return rule if share >= 0.95 else None
    months = month_of(times // DAY, calendar.years)
    day, length = times // DAY - first_day(months, calendar.years) + 1, month_length(months, calendar.years)
    wanted = 31 if (day == length).all() else int(day.max())
    for rule in (replace(monthly, day=wanted), replace(monthly, day=MIDDLE)):
        if _on(times, rule).all() and (rule.day == MIDDLE or len(np.unique(times % DAY)) == 1):
            return rule
    if (day != np.minimum(wanted, length)).any() and drifts:
        return None
    share, rule = _best_rule(times, 1, monthly)
    if share >= 0.8 and (share == 1 or len(times) >= 10):  # holidays move the others
        return rule
    if np.ptp(day) > 6:
        return None
    return replace(monthly, day=31 if (length - day).max() <= 4 else int(np.bincount(day).argmax()))


def _best_rule(times: np.ndarray, each: int, monthly: Calendar) -> tuple[float, Calendar]:
    """The `each` days of the month, and the roll, that explain the greatest share of the times."""
    weekdays = np.unique((times - MONDAY) // DAY % 7)
    masks = [WORKDAYS, "".join("01"[day in weekdays] for day in range(7))] if monthly.years == REAL else []
    rolls = [replace(monthly, roll=roll, weekmask=mask) for mask in masks for roll in ("backward", "forward")]
    fits = []
    for rule in (monthly, *rolls):
        hits = np.array([_on(times, replace(rule, day=day)) for day in _USUAL_FIRST])
        days, left = set(), np.ones(len(times), bool)
        for _ in range(each):
            best = int(hits[:, left].sum(axis=1).argmax())
            days.add(_USUAL_FIRST[best])
            left &= ~hits[best]
        first, *later = sorted(days)
        fits.append((1 - float(left.mean()), replace(rule, day=first, later_days=tuple(later))))
    return max(fits, key=lambda fit: fit[0])


def _on(times: np.ndarray, rule: Calendar) -> np.ndarray:
    return rule.advance(times, np.zeros((), np.int64)) == times
