"""Which columns hold the time, and the times that they hold."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instep._base.errors import InputError, listing
from instep._data.arrow_numpy import from_texts, to_numpy
from instep._data.calendars.calendar import DAY, HOUR, SECOND
from instep._data.layout import Layout
from instep._data.names import UNNAMED, matching, plain, present, require_names, split_names
from instep._data.parts import NO_TIME, NUMBER, Stamps
from instep._data.tables.dates import DOTTED_CLOCK, parse_clock, parse_stamps
from instep._data.tables.numbers import Style, parse_numbers

TIME_NAME = re.compile(
    r"((utc|local|unix|epoch|obs|observation|mess)_?)?"
    r"(time|date|date[_/]?time|time_?stamps?|ts|ds|dt|t|epoch|unix|zeit|zeitstempel|datum|fecha|period)"
    r"(_?[(\[]?(utc|gmt|local|s|sec|seconds|ms|min|h|epoch|unix)[)\]]?)?"
)
_COUNTER_NAME = re.compile(
    r"(time_?)?(step|idx|index)|cycle|sample|frame|tick|seconds?|hours?|days?|week|month|year|yyyymm(dd)?"
)
_FIELDS = {
    "year": "year|yr|yyyy|yy|jahr",
    "month": "month|mon|mo|mm|monat",
    "day": "day|dy|dd|tag",
    "hour": "hour|hr|hh|hour_ending|stunde",
    "minute": "minute|mn|mi",
    "second": "second|sec|ss",
}
_MOST = {"year": 9999, "month": 12, "day": 31, "hour": 24, "minute": 59, "second": 60}
_MICROSECONDS = {"hour": HOUR, "minute": 60 * SECOND, "second": SECOND}


@dataclass
class TimeColumns:
    dates: list[str] = field(default_factory=list)  # one column, or year, month and perhaps day
    clock: str | None = None
    units: dict[str, str] = field(default_factory=dict)  # by column: "hour", "minute", "second" or "hhmm"
    number: str | None = None  # instead of all the others

    @property
    def names(self) -> list[str]:
        return [name for name in (self.number, *self.dates, self.clock, *self.units) if name]

    @property
    def parts(self) -> dict[str, str]:
        """What each column gives."""
        singles = {name: part for name, part in ((self.number, "number"), (self.clock, "clock")) if name}
        return dict.fromkeys(self.dates, "date") | singles | self.units

    def read(self, cells: dict[str, pa.Array], style: Style, order: str | None) -> Stamps:
        """Where a row has no time, a reading has NO_TIME, or NaN if it is of floats."""
        if self.number:
            return Stamps({NUMBER: _numbers(cells[self.number], style)})
        if not self.dates:
            return Stamps({NUMBER: _seconds(cells[self.names[0]])}, clock_only=True)
        column = cells[self.dates[0]]
        if len(self.dates) > 1:
            fields = [
                pc.replace_substring_regex(cells[name].cast(pa.string()), r"[.,]0*$", "")
                for name in self.dates
            ]
            column = pc.binary_join_element_wise(*fields, from_texts(["-"])[0])
            order = "ymd"
        elif not pa.types.is_temporal(column.type):
            column = column.cast(pa.string())
        if self.clock:
            days = pc.replace_substring_regex(column.cast(pa.string()), r"[T ]0?0:00[0:.]*\s*$", "")
            column = pc.binary_join_element_wise(days, _clock_texts(cells[self.clock]), from_texts([" "])[0])
        stamps = parse_stamps(column, order)
        for name, unit in self.units.items():
            count = parse_numbers(cells[name], style)[0]
            if unit == "hhmm":
                count, unit = count // 100 * 60 + count % 100, "minute"
            real = (count >= 0) & (count * _MICROSECONDS[unit] <= DAY)
            added = np.rint(np.where(real, count, 0) * _MICROSECONDS[unit]).astype(np.int64)
            for key, times in stamps.readings.items():
                stamps.readings[key] = np.where(real & (times != NO_TIME), times + added, NO_TIME)
            stamps.days_only = False
        return stamps


def find_time_columns(
    cells: dict[str, pa.Array], kinds: dict[str, str], wanted: str | None, signals: list[str], where: str
) -> TimeColumns | None:
    """`cells` are the table's first rows, and `signals` the columns that the user said are something else."""
    if wanted is not None:
        names = require_names(split_names(wanted, list(cells)), list(cells), "for --time-column", where)
        if len(names) == 1 and kinds[names[0]] != "clock":
            return TimeColumns(number=names[0]) if kinds[names[0]] == "number" else TimeColumns(names)
        found = _search({name: cells[name] for name in names}, kinds, where)
        if names and (found is None or len(found.names) < len(names)):
            raise InputError(
                f"{where}: the columns {listing(names)} do not make a time. Give --time-column a date and a "
                "time of day, or columns called year, month, day, hour and so on."
            )
        return found
    taken = set(signals)
    return _search({name: column for name, column in cells.items() if name not in taken}, kinds, where)


def trained_time_columns(
    cells: dict[str, pa.Array], kinds: dict[str, str], trained: Layout
) -> TimeColumns | None:
    """Those that training had, if these rows have them."""
    names = present(trained.time_column, list(cells))
    if (
        len(names) == 1
        and names[0].startswith(UNNAMED)
        and (kinds[names[0]] == "number") != bool(trained.time_numbers)
    ):
        return None  # then an index of times, and now one of rows
    if len(names) < 2:
        return find_time_columns(cells, kinds, names[0], [], "") if names else None
    parts = {name: matching(trained.time_parts, name) or "date" for name in names}
    dates = [name for name in names if parts[name] == "date"]
    if len(dates) == 1 and kinds[dates[0]] == "date" and _main_date(dates, cells, "")[1]:
        return TimeColumns(dates)  # now whole timestamps
    clock = next((name for name in names if parts[name] == "clock"), None)
    return TimeColumns(
        dates, clock, {name: part for name, part in parts.items() if part not in ("date", "clock")}
    )


def field_called(name: str) -> str | None:
    """The part of a time, such as "month", for which this name may stand."""
    return _FIELD_OF.get(plain(name).lstrip("#")) if len(name) < 16 else None


def calendar_fields(cells: dict[str, pa.Array], kinds: dict[str, str]) -> dict[str, str]:
    """The columns that are called year, month and so on, and hold such numbers; by that word."""
    found = {}
    for name, column in cells.items():
        word = field_called(name)
        if word and word not in found and kinds[name] in ("number", "text" if word == "month" else ""):
            numbers = parse_numbers(column, Style())[0]
            numbers = numbers[~np.isnan(numbers)]
            if ((numbers >= 0) & (numbers <= _MOST[word]) & ((numbers % 1 == 0) | (word == "second"))).all():
                found[word] = name
    return found


_FIELD_OF = {name: word for word, names in _FIELDS.items() for name in names.split("|")}


def _search(cells: dict[str, pa.Array], kinds: dict[str, str], where: str) -> TimeColumns | None:
    fields = calendar_fields(cells, kinds)
    units = {fields[word]: word for word in _MICROSECONDS if word in fields and "hour" in fields}
    clocks = [name for name in cells if kinds[name] == "clock"]
    clock = min(clocks, key=lambda name: not TIME_NAME.fullmatch(plain(name)), default=None)
    named = [name for name in cells if len(name) < 30 and TIME_NAME.fullmatch(plain(name))]
    numbers = [name for name in named if kinds[name] == "number"]

    if dates := [name for name in cells if kinds[name] == "date"]:
        name, has_clock = _main_date(dates, cells, where)
        if has_clock:
            return TimeColumns([name])
        found = TimeColumns([name])
    elif "year" in fields and "month" in fields:
        found = TimeColumns([fields[word] for word in ("year", "month", "day") if word in fields])
    elif (clock or units or len(numbers) > 1) and (
        packed := [name for name in numbers if _are_dates(cells[name])]
    ):
        found = TimeColumns(packed[:1])
    else:
        counters = [name for name in cells if len(name) < 16 and _COUNTER_NAME.fullmatch(plain(name))]
        unnamed = [name for name in list(cells)[:1] if name == "0" or name.startswith(UNNAMED)]
        for name in [*numbers, *counters, *unnamed]:
            if (
                kinds[name] == "number"
                and len(cells) > 1
                and _runs_like_time(cells[name], name, name in unnamed)
            ):
                return TimeColumns(number=name)
        if unread := [name for name in named if kinds[name] == "text" and len(name) > 2]:
            return TimeColumns(unread[:1])  # so that the error shows a cell
        return TimeColumns(clock=clock) if clock else None
    if clock:
        found.clock = clock
    elif units:
        found.units = units
    elif name := next((name for name in numbers if plain(name) in ("time", "zeit")), ""):
        most = np.nanmax(parse_numbers(cells[name], Style())[0], initial=0)
        repeats = len(cells[found.dates[-1]].unique()) < len(cells[name])
        found.units = {name: "hour" if most <= 24 else "hhmm"} if most <= 2400 and repeats else {}
    return found


def _main_date(names: list[str], cells: dict[str, pa.Array], where: str) -> tuple[str, bool]:
    """The date column that is the time, and whether it has times of day."""
    times = {}
    for name in names:
        readings = parse_stamps(cells[name][:500]).readings
        times[name] = next(iter(readings.values())) if readings else np.full(len(cells[name][:500]), NO_TIME)

    def has_clock(name: str) -> bool:
        return bool((times[name][times[name] != NO_TIME] % DAY).any())

    def merit(name: str) -> tuple[bool, bool, int]:
        varied = len(np.unique(times[name]))
        return (
            varied > 1,
            bool(TIME_NAME.fullmatch(plain(name))) and (has_clock(name) or varied > 250),
            varied,
        )

    best = max(names, key=merit)
    # The starts and ends of periods, or one time in two zones, give the same series.
    rivals = [n for n in names if merit(n) == merit(best) and np.ptp(times[n] - times[best]) > HOUR]
    if rivals and not TIME_NAME.fullmatch(plain(best)):
        if len(named := [name for name in rivals if TIME_NAME.fullmatch(plain(name))]) != 1:
            raise InputError(f"{where} has times in {listing([best, *rivals])}. Name one with --time-column.")
        best = named[0]
    return best, has_clock(best)


def _are_dates(column: pa.Array) -> bool:
    return bool(10**7 < np.nanmax(parse_numbers(column[:50], Style())[0], initial=0) < 22 * 10**6)


def _runs_like_time(column: pa.Array, name: str, must_be_epoch: bool) -> bool:
    """A signal may be called T or period, so a column of numbers must also behave as times do."""
    numbers = parse_numbers(column, Style())[0]
    if np.isnan(numbers).mean() > 0.5:
        numbers = parse_numbers(column, Style(","))[0]
    numbers = numbers[np.isfinite(numbers)]
    if len(numbers) < 2:
        return False
    gaps, sorted_gaps = np.diff(numbers), np.diff(np.unique(numbers))
    even = len(sorted_gaps) > 0 and np.mean(np.isclose(sorted_gaps, np.median(sorted_gaps), rtol=0.15)) > 0.7
    steady = max(np.mean(gaps >= 0), np.mean(gaps <= 0)) >= 0.9
    if must_be_epoch:
        return bool(even and steady and any(3e8 < numbers.min() / 1000**power < 5e9 for power in range(4)))
    if re.search(r"time|dat[eu]|zeit|unix", plain(name)) and not _COUNTER_NAME.fullmatch(plain(name)):
        return bool(steady or even or numbers.min() > 1e4)
    # A month or an hour that comes round again is a part of the time, and not the time.
    wraps = plain(name) in _FIELD_OF and plain(name) != "year" and (gaps < 0).any()
    is_year = plain(name) == "year" and len(sorted_gaps) < len(numbers) / 1000
    return bool(even and steady and not wraps and not is_year)


def _numbers(column: pa.Array, style: Style) -> np.ndarray:
    if pa.types.is_duration(column.type):
        return parse_numbers(column.cast(pa.duration("us"), safe=False).view(pa.int64()), Style())[0] / SECOND
    if not pa.types.is_floating(column.type):
        with suppress(pa.ArrowInvalid):  # nanoseconds since 1970 have more digits than a float
            column[:20].cast(pa.int64())
            return to_numpy(column.cast(pa.int64()), null=NO_TIME)
    numbers = parse_numbers(column, Style(style.decimal))[0]
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _clock_texts(column: pa.Array) -> pa.Array:
    texts = column.cast(pa.string())
    dotted = pc.any(pc.match_substring(texts, ".")).as_py()
    return pc.replace_substring_regex(texts, DOTTED_CLOCK, r"\1:\2:\3") if dotted else texts


def _seconds(column: pa.Array) -> np.ndarray:
    """Times of day with no date."""
    encoded = _clock_texts(column).dictionary_encode()
    clocks = [parse_clock(text) for text in encoded.dictionary.to_pylist()]
    seconds = np.array([clock[0] / SECOND if clock else np.nan for clock in [*clocks, None]])
    return seconds[to_numpy(encoded.indices, null=len(clocks))]
