"""Settle what a column of times means, now that all of it has been seen."""

import re
from dataclasses import dataclass, replace
from datetime import date
from zoneinfo import ZoneInfoNotFoundError

import numpy as np

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._data.calendars.calendar import DAY, SECOND, Calendar, civil_days, from_serial_days
from instep._data.calendars.spellings import zone_named
from instep._data.calendars.steps import is_regular
from instep._data.calendars.years import REAL
from instep._data.calendars.zones import to_utc, to_wall
from instep._data.layout import Layout
from instep._data.names import plain
from instep._data.options import ReadOptions
from instep._data.parts import DATE, NO_TIME, NUMBER, Part, Stamps

_ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_EPOCHS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_SECONDS_IN = {
    r"t|time|time_?stamps?|ts|(.*_)?\W?(s|secs?|seconds?)\W?": 1,
    r"(.*_)?\W?(ms|milliseconds?)\W?": 1e-3,
    r"(.*_)?\W?(min|minutes?)\W?": 60,
    r"(.*_)?\W?(h|hours?)\W?": 3600,
    r"days?": 86400,
}
_FIRST_DAY, _LAST_DAY = -719162, 2932896  # years 1 and 9999


@dataclass
class Timeline:
    times: np.ndarray
    calendar: Calendar  # with no step yet
    offsets: np.ndarray | None = None
    clock_only: bool = False
    numbers: str | None = None  # as in the layout
    date_order: str | None = None

    def wall_times(self) -> np.ndarray:
        """What the local clocks showed."""
        if self.offsets is not None:
            return self.times + self.offsets.astype(np.int64) * SECOND
        return to_wall(self.times, self.calendar.zone) if self.calendar.zone else self.times

    def across_midnight(self, series: np.ndarray) -> tuple["Timeline", int]:
        """Times of day, with a day added where a series' clock goes back over 12 hours; and how often."""
        day = round(86400 * (self.calendar.scale or 1))
        order = np.argsort(series, kind="stable")
        times, midnights = self.times.copy(), 0
        for rows in np.split(order, np.flatnonzero(np.diff(series[order])) + 1):
            gaps = np.diff(times[rows])
            short = gaps[(gaps != 0) & (np.abs(gaps) <= day // 2)]
            rising = np.mean(short > 0) if len(short) else 1
            if 0.2 < rising < 0.8:
                continue  # shuffled rows, whose jumps mean nothing
            if rising < 0.5:  # newest first
                rows, gaps = rows[::-1], -gaps[::-1]
            times[rows[1:]] += np.cumsum(gaps < -day // 2) * day
            midnights += int(np.count_nonzero(gaps < -day // 2))
        return replace(self, times=times), midnights

    def localised(self, zone: str, series: np.ndarray) -> "Timeline":
        """In `zone`. Of two rows in the hour that autumn repeats, the second is the later."""
        try:
            zone_named(zone)
        except (ZoneInfoNotFoundError, ValueError, OSError, IndexError) as error:
            raise InputError(
                f"{setting('timezone')} {zone!r} is unknown. Give a name such as Europe/Berlin."
            ) from error
        if self.calendar.scale is not None or self.calendar.years != REAL:
            return self
        times = self.times
        if self.calendar.zone is None:
            times, late = to_utc(times, zone), to_utc(times, zone, "latest")
            times, seen = times.copy(), set()
            for row in np.flatnonzero(times != late)[:: -1 if times[0] > times[-1] else 1]:
                key = (series[row], self.times[row])
                times[row] = late[row] if key in seen else times[row]
                seen.add(key)
        return Timeline(times, replace(self.calendar, zone=zone))


def settle_times(chunks: list[Stamps], part: Part, source: str, options: ReadOptions) -> Timeline:
    place = f"{source}: column {part.time_column!r}"
    if len({(NUMBER in c.readings, c.offsets is not None, c.zone is not None) for c in chunks}) > 1:
        raise InputError(
            f"{place} mixes dates with plain numbers, or times that have a UTC offset with times that have "
            "none. Write all the times in one way."
        )
    if len(years := {chunk.years for chunk in chunks}) > 1:
        raise InputError(f"{place} mixes the calendars {' and '.join(sorted(years))}. Give files of one.")
    if NUMBER in chunks[0].readings:
        numbers = np.concatenate([chunk.readings[NUMBER] for chunk in chunks])
        found = _from_numbers(numbers, part, place, all(chunk.clock_only for chunk in chunks), options.layout)
        found.calendar = replace(found.calendar, seconds=chunks[0].seconds or found.calendar.seconds)
        return found
    times, order = _choose_order(chunks, part, place, options)
    if not _FIRST_DAY <= times.min() // DAY <= times.max() // DAY < _LAST_DAY:
        raise InputError(f"{place} has a date outside the years 1 to 9999. Correct or remove it.")
    if all(chunk.short_years for chunk in chunks):
        times = _with_centuries(times, part, options.layout)
    spelling = "date" if all(chunk.days_only for chunk in chunks) else ""
    calendar = Calendar(scale=None, zone=chunks[0].zone, spelling=spelling, years=chunks[0].years)
    if chunks[0].offsets is None:
        return Timeline(times, calendar, date_order=order)
    offsets = np.concatenate([chunk.offsets for chunk in chunks if chunk.offsets is not None])
    latest = int(offsets[times.argmax()])
    zone = f"{'-' if latest < 0 else '+'}{abs(latest) // 3600:02}:{abs(latest) // 60 % 60:02}"
    return Timeline(times, replace(calendar, zone=zone if latest else "UTC"), offsets, date_order=order)


def _choose_order(
    chunks: list[Stamps], part: Part, place: str, options: ReadOptions
) -> tuple[np.ndarray, str | None]:
    unsure = [chunk for chunk in chunks if DATE not in chunk.readings]
    orders = [order for order in _ORDER_NAMES if all(order in chunk.readings for chunk in unsure)]
    if not orders:
        misfits = {order: date for chunk in unsure for order, date in chunk.misfits.items()}
        raise InputError(
            f"{place} mixes date orders: {misfits.get('dmy')!r} cannot be day first, and "
            f"{misfits.get('mdy')!r} cannot be month first. Write all the dates in one way."
        )
    if options.layout and options.layout.date_order in orders:
        orders = [str(options.layout.date_order)]
    readings: dict[str, np.ndarray] = {}
    for order in orders if unsure else [DATE]:
        times = np.concatenate([chunk.readings.get(order, chunk.readings.get(DATE, ())) for chunk in chunks])
        if not any(np.array_equal(times, other) for other in readings.values()):
            readings[order] = times
    if len(readings) == 1:
        return next(iter(readings.values())), orders[0] if unsure and len(orders) == 1 else None

    example = next((chunk.example for chunk in unsure if chunk.example), "")
    regular = [order for order, times in readings.items() if is_regular(times)]
    if len(regular) == 1:
        order, why = regular[0], "only that gives a regular series"
    elif "dmy" in readings and re.match(r"\d+\.\d+\.\d{4}", example) and "dmy" in (regular or readings):
        order, why = "dmy", "dates with dots are written so"
    else:
        ways = []
        for order, times in readings.items():
            first, last = np.array([times.min(), times.max()]).astype("M8[us]").astype("M8[D]")
            ways.append(f"{_ORDER_NAMES[order]} ({setting('date_order', order)}), from {first} to {last}")
        raise InputError(
            f"{place} has dates such as {example!r}, which are ambiguous. They can be read "
            f"{', or '.join(ways)}. Pass the one that fits."
        )
    part.notes.append(
        f"Read dates such as {example} {_ORDER_NAMES[order]}: {why}. {setting('date_order')} settles it."
    )
    return readings[order], order


def _with_centuries(times: np.ndarray, part: Part, trained: Layout | None) -> np.ndarray:
    """Years of two digits, as one run that ends near training's end, or else not long after today."""
    months = (times // DAY).astype("M8[D]").astype("M8[M]")
    years = months.astype(np.int64) // 12 + 1970
    distinct = np.unique(years)
    gaps = np.diff(distinct, append=distinct[0] + 100)
    if gaps.max() > 1:
        run = np.where(years > distinct[gaps.argmax()], years - 100, years)
    else:  # a century or more, which only the rows' order tells apart
        run = np.rint(np.unwrap(years, period=100)).astype(np.int64)
    latest = trained.last_year + 49 if trained and trained.last_year else date.today().year + 10
    run += (latest - run.max()) // 100 * 100
    part.guesses = replace(part.guesses, last_year=int(run.max()))
    part.notes.append(f"Took the years of two digits for {run.min()} to {run.max()}.")
    moved = months + ((run - years) * 12).astype("m8[M]")
    return times + (moved.astype("M8[D]") - months.astype("M8[D]")).astype(np.int64) * DAY


def _from_numbers(
    numbers: np.ndarray, part: Part, place: str, clock_only: bool, trained: Layout | None
) -> Timeline:
    known = trained.time_numbers if trained else None
    name = plain(part.time_column or "")
    low, high = numbers.min().item(), numbers.max().item()
    if max(-low, high) >= 2**62:
        raise InputError(
            f"{place} holds {max(-low, high):g}, too large for a time. Check {setting('time_column')}."
        )
    whole = numbers.dtype.kind == "i" or not (numbers % 1).any()
    if whole:
        numbers = numbers.astype(np.int64, copy=False)
    if (
        not clock_only
        and known != "plain"
        and not re.fullmatch(r"(time_?)?(step|index|idx)|cycle|sample|frame|tick", name)
    ):
        digits = len(str(int(low)))
        if (
            whole
            and known in (None, "digits")
            and digits == len(str(int(high)))
            and (times := _from_digits(numbers, digits, name)) is not None
        ):
            spelling = "year" if digits == 4 else "date" if digits <= 8 else ""
            return Timeline(times, Calendar(scale=None, spelling=spelling), numbers="digits")
        for unit, per_second in _EPOCHS.items():
            if 1e8 * per_second <= low <= high < 1e10 * per_second:
                factor = SECOND / per_second
                times = (
                    numbers * int(factor)
                    if whole and factor >= 1
                    else numbers // 1000
                    if whole
                    else np.rint(numbers * factor)
                )
                return Timeline(
                    times.astype(np.int64, copy=False),
                    Calendar(scale=None, zone="UTC", spelling=unit),
                    numbers="epoch",
                )
        if 10_000 < low <= high < 80_000 and (known == "serial" or _are_serial_days(numbers, name, whole)):
            part.notes.append(f"Read the numbers in {part.time_column} as a spreadsheet's dates.")
            return Timeline(
                from_serial_days(numbers),
                Calendar(scale=None, spelling="date" if whole else ""),
                numbers="serial",
            )
    whole = whole and not (trained and trained.calendar.scale not in (None, 1))
    scale = 1 if whole else 10.0 ** min(12, 14 - int(np.log10(max(-low, high, 1))))
    seconds = next((size for pattern, size in _SECONDS_IN.items() if re.fullmatch(pattern, name)), None)
    times = numbers if whole else np.rint(numbers * scale).astype(np.int64)
    return Timeline(
        times,
        Calendar(scale=scale, seconds=1 if clock_only else seconds),
        clock_only=clock_only,
        numbers="plain",
    )


def _from_digits(numbers: np.ndarray, digits: int, name: str) -> np.ndarray | None:
    """Times written as 2024, 202403, 20240311 and so on down to seconds, if every one can be."""
    if (
        digits == 7 and 1500 <= numbers[0] // 1000 < 2200 and re.search("date|doy|yyyy|jul", name)
    ):  # year and day
        first, day = civil_days(numbers // 1000, *np.ones((2, 1), np.int64)), numbers % 1000
        return (first + day - 1) * DAY if 1 <= day.min() <= day.max() <= 366 else None
    if digits == 6 and 1500 <= numbers[0] // 100 < 2200 and re.search("week|yyyyww", name):
        fourth = civil_days(numbers // 100, np.array(1), np.array(4))  # which lies in ISO's first week
        week = numbers % 100
        return (fourth - (fourth + 3) % 7 + 7 * (week - 1)) * DAY if week.max() <= 53 else None
    if digits not in (4, 6, 8, 10, 12, 14) or not 1500 <= int(str(numbers[0])[:4]) < 2200:
        return None
    if digits <= 6 and not re.search(r"year|yr|jahr|date|month|period|yyyy|^ds$", name):
        return None
    padded = numbers * 10 ** (14 - digits) + {4: 101_000_000, 6: 1_000_000}.get(digits, 0)
    month, day, hour, minute, second = (padded // 10**power % 100 for power in (8, 6, 4, 2, 0))
    days = civil_days(padded // 10**10, month, day)
    if (days == NO_TIME).any() or hour.max() > 24 or max(minute.max(), second.max()) > 59:
        return None
    return days * DAY + (hour * 3600 + minute * 60 + second) * SECOND


def _are_serial_days(numbers: np.ndarray, name: str, whole: bool) -> bool:
    """Days from 1899-12-30: by the column's name, or because they step by a usual part of a day."""
    if re.search(r"dat[eu]|^ds$|month|week", name):
        return True
    gaps = np.diff(np.unique(numbers[:1000]))
    if whole or not len(gaps):
        return False
    minutes = np.array([1, 2, 5, 10, 15, 20, 30, 60, 120, 180, 240, 360, 480])
    return bool(np.isclose(np.median(gaps) * 1440, minutes, rtol=2e-3).any())
