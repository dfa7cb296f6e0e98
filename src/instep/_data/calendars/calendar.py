"""When each row happens: the step between rows, and how to write a time."""

from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import numpy as np

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR
_SEASONS = {1: 60, 3600: 24, 86400: 7, 604800: 52}
_UNITS = ((604800, "week"), (86400, "day"), (3600, "hour"), (60, "minute"), (1, "second"), (1e-3, "ms"))


@dataclass(frozen=True)
class Calendar:
    """Times are int64: microseconds from 1970 for dates, or else plain numbers times `scale`."""

    unit: str = "fixed"  # what `step` counts: "fixed" (the times' own unit), "month" or "weekday"
    step: float = 1
    day: int = 1  # by month: the day of the month, or the last one where the month is shorter
    scale: float | None = 1  # None for dates
    seconds: float | None = None  # plain numbers: the seconds in 1, where that is known
    zone: str | None = None
    wall: bool = False  # the times are what the zone's clocks show, not UTC
    spelling: str = ""  # how the user's column holds dates, where not as timestamps: see forecasts.py

    @property
    def step_seconds(self) -> float | None:
        if self.scale is not None:
            return self.step / self.scale * self.seconds if self.seconds else None
        return self.step * {"fixed": 1, "weekday": DAY, "month": 30.436875 * DAY}[self.unit] / SECOND

    @property
    def season(self) -> int | None:
        """The rows in the shortest cycle that people live by."""
        if self.scale is not None:
            return None
        if self.unit != "fixed":
            rows = (12 if self.unit == "month" else 5) / self.step
        else:
            rows = _SEASONS.get(round(self.step / SECOND), DAY / self.step) if self.step >= SECOND else 0
        return int(rows) if rows > 1 and rows == int(rows) else None

    def describe(self) -> str:
        seconds = self.step_seconds
        if seconds is None:
            return f"{self.step / (self.scale or 1):g}"
        count, word = self.step, "business day" if self.unit == "weekday" else "month"
        if self.unit == "fixed":
            size, word = next((unit for unit in _UNITS if seconds % unit[0] == 0), _UNITS[4 + (seconds < 1)])
            count = seconds / size
        return f"{count:g} {word}{'s' if count != 1 and word != 'ms' else ''}"

    def advance(self, times: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The times that lie `steps` rows after `times`."""
        if self.unit == "fixed":
            if self.step == int(self.step):
                return times + steps * int(self.step)
            return times + np.rint(steps * self.step).astype(np.int64)
        days, clock = np.divmod(times, DAY)
        days = days.astype("M8[D]")
        if self.unit == "weekday":
            days = np.busday_offset(days, steps, roll="forward")
        else:
            months = days.astype("M8[M]") + np.asarray(steps * int(self.step), "m8[M]")
            days = months + (np.minimum(self.day, days_in(months)) - 1).astype("m8[D]")
        return days.astype(np.int64) * DAY + clock

    def labels(self, times: np.ndarray) -> list[str]:
        """ISO 8601 for dates, no finer than they need."""
        if self.scale is not None:
            return [f"{number:.15g}" for number in times / self.scale]
        whole_days = self.unit != "fixed" or self.step % DAY == 0
        if whole_days and not (times % DAY).any() and (self.wall or not self.zone):
            return [str(day) for day in (times // DAY).astype("M8[D]")]
        moments = [datetime(1970, 1, 1) + timedelta(microseconds=int(time)) for time in times]
        if self.zone:
            zone = zone_named(self.zone)
            held_in = zone if self.wall else timezone(timedelta(0))
            moments = [moment.replace(tzinfo=held_in).astimezone(zone) for moment in moments]
        return [moment.isoformat(" ") for moment in moments]


def zone_named(name: str) -> tzinfo:
    if name[0] in "+-" or name == "UTC":
        return datetime.fromisoformat("2000-01-01T00:00" + name.replace("UTC", "Z")).tzinfo or ZoneInfo(name)
    return ZoneInfo(name)


def civil_days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Days from 1970, or the least int64 where there is no such date."""
    months = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    days = months + np.asarray(day - 1).astype("m8[D]")
    real = (month >= 1) & (month <= 12) & (day >= 1) & (day <= days_in(months))
    return np.where(real, days.astype(np.int64), np.iinfo(np.int64).min)


def from_serial_days(days: np.ndarray) -> np.ndarray:
    """A spreadsheet's dates, which count days from 1899-12-30, to the nearest second."""
    return np.rint((days - 25569) * 86400).astype(np.int64) * SECOND


def days_in(months: np.ndarray) -> np.ndarray:
    return ((months + np.timedelta64(1, "M")).astype("M8[D]") - months).astype(np.int64)
