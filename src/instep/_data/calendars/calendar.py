"""When each row happens: the step between rows, and how to write a time."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from functools import cached_property

import numpy as np

from instep._data.calendars.spellings import zone_named
from instep._data.calendars.years import REAL, first_day, month_length, month_of, year_length

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR
WEEK = 7 * DAY
MONDAY = 4 * DAY  # the first of 1970
WORKDAYS = "1111100"
MIDDLE = 0  # as a `day`: the instant halfway through the month, at which climate data dates its means
_SEASONS = {1: 60, 3600: 24, 86400: 7, 604800: 52}
_UNITS = ((604800, "week"), (86400, "day"), (3600, "hour"), (60, "minute"), (1, "second"), (1e-3, "ms"))
_DAY_NAMES = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


@dataclass(frozen=True)
class Calendar:
    """Times are int64: microseconds from 1970 for dates, or else plain numbers times `scale`.

    Rows are `step` apart, in one of four units:

    - "fixed": the times' own.
    - "month": months. A row falls on `day`, moved by `roll` to a day of `weekmask`. The last business day is
      the 31st rolled backward, and the third Friday is the 15th rolled forward.
    - "weekday": the days of `weekmask`.
    - "hours": the times' own, but only within `hours`.
    """

    unit: str = "fixed"
    step: float = 1
    day: int = 1  # by month: the day of the month, or the last one where the month is shorter
    scale: float | None = 1  # None for dates
    seconds: float | None = None  # plain numbers: the seconds in 1, where that is known
    zone: str | None = None
    wall: bool = False  # the times are what the zone's clocks show, not UTC
    spelling: str = ""  # how the user's column holds dates, where not as timestamps: see forecasts.py
    later_days: tuple[int, ...] = ()  # by month: the other days that have a row, after `day`
    roll: str = ""  # by month: "forward" or "backward"
    weekmask: str = WORKDAYS  # from Monday
    hours: tuple[tuple[int, int], ...] = ()  # the first and last time of each run of rows, from Monday 00:00
    years: str = REAL  # or a climate model's, such as "noleap": see years.py

    def __post_init__(self) -> None:  # JSON gives lists
        object.__setattr__(self, "later_days", tuple(self.later_days))
        object.__setattr__(self, "hours", tuple(map(tuple, self.hours)))

    @property
    def has_dates(self) -> bool:
        return self.scale is None

    @property
    def step_seconds(self) -> float | None:
        if self.scale is not None:
            return self.step / self.scale * self.seconds if self.seconds else None
        month = year_length(self.years) / 12 * DAY / (1 + len(self.later_days))
        return self.step * {"weekday": DAY, "month": month}.get(self.unit, 1) / SECOND

    @property
    def season(self) -> int | None:
        """The rows in the shortest cycle that people live by. A climate model has no weeks."""
        if self.scale is not None:
            return None
        if self.unit == "month":
            rows = 12 * (1 + len(self.later_days)) / self.step
        elif self.unit == "weekday":
            rows = self.weekmask.count("1") / self.step
        elif self.unit == "hours":
            clocks, counts = np.unique(self._week % DAY, return_counts=True)
            rows = len(clocks) if counts.min() == counts.max() else len(self._week)
        elif self.years != REAL and self.step >= DAY and self.step != WEEK:
            rows = round(year_length(self.years)) * DAY / self.step
        else:
            rows = _SEASONS.get(round(self.step / SECOND), DAY / self.step) if self.step >= SECOND else 0
        return int(rows) if rows > 1 and rows == int(rows) else None

    def describe(self) -> str:
        seconds = self.step_seconds
        if seconds is None:
            return f"{self.step / (self.scale or 1):g}"
        count, word, detail = self.step, "month", ""
        if self.unit in ("fixed", "hours"):
            size, word = next((unit for unit in _UNITS if seconds % unit[0] == 0), _UNITS[4 + (seconds < 1)])
            count, detail = seconds / size, f" ({len(self._week)} rows a week)" if self.hours else ""
        elif self.unit == "weekday":
            names = " ".join(name for name, bit in zip(_DAY_NAMES, self.weekmask, strict=True) if bit == "1")
            word, detail = "business day", "" if self.weekmask == WORKDAYS else f" ({names})"
        elif self.later_days:
            return f"1/{1 + len(self.later_days)} month"
        detail += "" if self.years == REAL else f" ({self.years})"
        return f"{count:g} {word}{'s' if count != 1 and word != 'ms' else ''}{detail}"

    def advance(self, times: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The times that lie `steps` rows after `times`."""
        if self.unit == "fixed":
            if self.step == int(self.step):
                return times + steps * int(self.step)
            return times + np.rint(steps * self.step).astype(np.int64)
        slots = self.slots(times) + steps * self._stride
        if self.unit == "hours":
            weeks, place = np.divmod(slots, len(self._week))
            return MONDAY + weeks * WEEK + self._week[place]
        if self.unit == "weekday":
            days = np.busday_offset("1970-01-01", slots, "forward", self.weekmask)
            return days.astype(np.int64) * DAY + times % DAY
        return _tabulated(self._in_months, slots) + (0 if self.day == MIDDLE else times % DAY)

    def steps_between(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """The rows from one time to another: the inverse of `advance`. See `slots` for times between rows."""
        earlier, later = np.asarray(earlier, np.int64), np.asarray(later, np.int64)
        if self.unit != "fixed":
            return (self.slots(later) - self.slots(earlier) + self._stride // 2) // self._stride
        if self.step == int(self.step):
            return (later - earlier + int(self.step) // 2) // int(self.step)
        return np.rint((later - earlier) / self.step).astype(np.int64)

    def slots(self, times: np.ndarray) -> np.ndarray:
        """Each time's number among those that can have a row, where the unit is not fixed.

        A time that cannot has the number of the next that can; by month, that of the nearest.
        """
        if self.unit == "hours":
            weeks, within = np.divmod(times - MONDAY, WEEK)
            return weeks * len(self._week) + np.searchsorted(self._week, within)
        days = np.asarray(times // DAY)
        if self.unit == "weekday":
            days = np.busday_offset(days.astype("M8[D]"), 0, "forward", self.weekmask)
            return np.busday_count(
                np.busday_offset("1970-01-01", 0, "forward", self.weekmask), days, self.weekmask
            )
        if not days.size:
            return days
        each = 1 + len(self.later_days)
        low, high = (month_of(np.array([days.min(), days.max()]), self.years) + np.array([-1, 2])) * each
        table = self._in_months(np.arange(low, high)) // DAY
        return low + _tabulated(((table[1:] + table[:-1]) / 2).searchsorted, days)

    def civil(self, times: np.ndarray) -> np.ndarray:
        """What the local clock and a real calendar show, as datetime64[us]. Needs `has_dates`."""
        if not self.has_dates:
            raise ValueError("These times are plain numbers, and have no dates.")
        times = np.asarray(times, np.int64)
        if self.years != REAL:
            months, day = self._month_and_day(times)
            times = (first_day(months) + np.minimum(day, month_length(months)) - 1) * DAY + times % DAY
        elif self.zone and not self.wall:
            from instep._data.calendars.zones import to_wall  # loads Arrow, which a rank does without

            times = to_wall(times.ravel(), self.zone).reshape(times.shape)
        return times.astype("M8[us]")

    def labels(self, times: np.ndarray) -> list[str]:
        """ISO 8601 for dates, no finer than they need."""
        if self.scale is not None:
            return [f"{number:.15g}" for number in times / self.scale]
        whole_days = self.unit in ("month", "weekday") or self.step % DAY == 0
        whole_days = whole_days and not (times % DAY).any() and (self.wall or not self.zone)
        if self.years != REAL:
            months, day = self._month_and_day(times)
            dates = map("{}-{:02}".format, months.astype("M8[M]"), day)
            clocks = (datetime.min + timedelta(microseconds=int(clock)) for clock in times % DAY)
            return [
                date if whole_days else f"{date} {at.time()}" for date, at in zip(dates, clocks, strict=True)
            ]
        if whole_days:
            return [str(day) for day in (times // DAY).astype("M8[D]")]
        moments = [datetime(1970, 1, 1) + timedelta(microseconds=int(time)) for time in times]
        if self.zone:
            zone = zone_named(self.zone)
            held_in = zone if self.wall else timezone(timedelta(0))
            moments = [moment.replace(tzinfo=held_in).astimezone(zone) for moment in moments]
        return [moment.isoformat(" ") for moment in moments]

    @property
    def _stride(self) -> int:
        """The slots from one row to the next."""
        return 1 if self.unit == "hours" else int(self.step)

    @cached_property
    def _week(self) -> np.ndarray:
        return np.concatenate([np.arange(first, last + 1, int(self.step)) for first, last in self.hours])

    def _in_months(self, slots: np.ndarray) -> np.ndarray:
        months, place = np.divmod(slots, 1 + len(self.later_days))
        first, length = first_day(months, self.years), month_length(months, self.years)
        if self.day == MIDDLE:
            return first * DAY + length * (DAY // 2)
        days = first + np.minimum(np.array([self.day, *self.later_days])[place], length) - 1
        if self.roll:
            days = np.busday_offset(days.astype("M8[D]"), 0, self.roll, self.weekmask)  # type: ignore[call-overload]
        return days.astype(np.int64) * DAY

    def _month_and_day(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        months = month_of(times // DAY, self.years)
        return months, times // DAY - first_day(months, self.years) + 1


def _tabulated(function: Callable[[np.ndarray], np.ndarray], numbers: np.ndarray) -> np.ndarray:
    """Many series share few days and months, so each of those is worked out once."""
    if np.size(numbers) < 1000 or (high := numbers.max()) - (low := numbers.min()) > numbers.size / 2:
        return function(numbers)
    return function(np.arange(low, high + 1))[numbers - low]


def civil_days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Days from 1970, or the least int64 where there is no such date."""
    months = (year - 1970) * 12 + month - 1
    real = (month >= 1) & (month <= 12) & (day >= 1) & (day <= month_length(months))
    return np.where(real, first_day(months) + day - 1, np.iinfo(np.int64).min)


def from_serial_days(days: np.ndarray) -> np.ndarray:
    """A spreadsheet's dates, which count days from 1899-12-30, to the nearest second."""
    return np.rint((days - 25569) * 86400).astype(np.int64) * SECOND
