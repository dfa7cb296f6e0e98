"""Which columns hold the time, and the times that they hold."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instep._base.errors import InputError, listing
from instep._base.spelling import setting
from instep._data.arrow_numpy import from_texts, to_numpy
from instep._data.calendars.calendar import DAY, HOUR, SECOND
from instep._data.layout import Layout
from instep._data.names import UNNAMED, matching, plain, present, require_names, split_names
from instep._data.numbers import Style, has_mark, parse_numbers
from instep._data.parts import NO_TIME, NUMBER, Stamps
from instep._data.tables.cells import Cells
from instep._data.tables.dates import CLOCK_END, DOTTED_CLOCK, parse_clock, parse_date, parse_stamps

TIME_NAME = re.compile(
    r"((utc|local|unix|epoch|obs|observation|mess)_?)?"
    r"(time|date|date[_/]?time|time_?stamps?|ts|ds|dt|t|epoch|unix|zeit|zeitstempel|datum|fecha|period)"
    r"(_?[(\[]?(utc|gmt|local|s|sec|seconds|ms|min|h|epoch|unix)[)\]]?)?"
)
_COUNTER_NAME = re.compile(
    r"(time_?)?(step|idx|index)|cycle|sample|frame|tick|seconds?|hours?|days?|week|month|year|yyyy(mm(dd)?|ddd|doy|ww)|"
    r"year_?(week|month)"
)
_BOUND = re.compile(r"(?:^|_)(?:(start|begin|beginn|beginning|from|von)|end|ende|ending|to|bis)(?:_|$)")
_FIELDS = {
    "year": "year|yr|yyyy|yy|jahr|fiscal_year|ano|año|année|annee",
    "quarter": "quarter|qtr|qrt|q|quartal|trimestre",
    "half": "half|half_?year|semester|halbjahr",
    "month": "month|mon|mo|mm|mnth|monat|mes|mois",
    "week": "week|wk|ww|kw|woche|iso_?week|week_?(of_?year|no|num|number)|epi_?week",
    "doy": "doy|ddd|yday|jday|jd|day_?of_?(the_)?year|julian(_?day)?",
    "day": "day|dy|dd|da|tag|dia|día|jour|day_?of_?month",
    "hour": "hour|hr|hh|he|hb|stunde|hora|heure|hhmm|hrmn|(hour|hr)_?(end|ending|beginning|of_?day)|"
    "(opr|delivery|trading)_?(hr|hour)",
    "minute": "minute|mn|mi",
    "second": "second|sec|ss",
}
_FIELD = re.compile("|".join(f"(?P<{word}>{names})" for word, names in _FIELDS.items()))
_MOST = {
    "year": 9999,
    "half": 2,
    "quarter": 4,
    "month": 12,
    "week": 53,
    "doy": 366,
    "day": 31,
    "hour": 25,
    "minute": 59,
    "second": 60,
}
_SECONDS = {"hour": 3600, "minute": 60, "second": 1}
_INTERVAL = re.compile(
    r"(settlement|trading|delivery)?_?(period|interval|slot|half_?hour)(_?(id|no))?|sp|hours|std"
)
_COUNT = re.compile(r"^[A-Za-z]{0,2} ?(\d+)(?:[.,]0*|\s*-\s*\d\d?)?$")
_MARKS = {"half": "Q", "quarter": "Q", "week": "W"}
_ROMAN = ("I", "II", "III", "IV")


@dataclass
class TimeColumns:
    dates: list[str] = field(default_factory=list)  # one column; or the year, then what `cycle` says
    clock: str | None = None
    # By column: "hour", "minute", "second" or "hhmm"; or a count's seconds and an offset, as "1800s-1800".
    units: dict[str, str] = field(default_factory=dict)
    number: str | None = None  # instead of all the others
    cycle: str = "month"  # and perhaps its day; or "half", "quarter", "week" or "doy"

    @property
    def names(self) -> list[str]:
        return [name for name in (self.number, *self.dates, self.clock, *self.units) if name]

    @property
    def parts(self) -> dict[str, str]:
        """What each column gives."""
        singles = {name: part for name, part in ((self.number, "number"), (self.clock, "clock")) if name}
        cycle = dict.fromkeys(self.dates[1:2], self.cycle)
        return dict.fromkeys(self.dates, "date") | cycle | singles | self.units

    def read(self, cells: Cells, style: Style, order: str | None) -> Stamps:
        """Where a row has no time, a reading has NO_TIME, or NaN if it is of floats."""
        if self.number:
            return Stamps({NUMBER: _numbers(cells[self.number], style)})
        if not self.dates:
            return Stamps({NUMBER: _seconds(cells[self.names[0]])}, clock_only=True)
        column = cells[self.dates[0]]
        if len(self.names) > 1:
            column = _filled_down(column)
        if len(self.dates) > 1:
            column = self._joined([_bare(own) for own in (column, *(cells[name] for name in self.dates[1:]))])
            order = "ymd"
        elif not pa.types.is_temporal(column.type):
            column = column.cast(pa.string())
        if self.clock:
            days = pc.replace_substring_regex(column.cast(pa.string()), r"[T ]0?0:00[0:.]*\s*$", "")
            column = pc.binary_join_element_wise(days, _clock_texts(cells[self.clock]), from_texts([" "])[0])
        stamps = parse_stamps(column, order)
        for name, unit in self.units.items():
            count = _counts(cells[name])
            if unit == "hhmm":
                count, unit = count // 100 * 60 + count % 100, "minute"
            size, offset = (_SECONDS[unit], 0) if unit in _SECONDS else map(int, unit.split("s"))
            real = (count >= 0) & (count * size <= 25 * 3600)  # autumn has a day of 25 hours
            added = np.rint(np.where(real, count * size + offset, 0) * SECOND).astype(np.int64)
            for key, times in stamps.readings.items():
                stamps.readings[key] = np.where(real & (times != NO_TIME), times + added, NO_TIME)
            stamps.days_only = False
        return stamps

    def _joined(self, fields: list[pa.Array]) -> pa.Array:
        year, *rest = fields
        if self.cycle == "half":
            rest = [pc.replace_substring(rest[0], "2", "3")]
        elif self.cycle == "doy":
            rest = [pc.utf8_lpad(rest[0], 3, "0")]
        elif self.cycle == "month" and len(rest) == 1:
            rest.append(from_texts(["1"])[0])
        between = from_texts(["-" + _MARKS.get(self.cycle, "")])[0]
        return pc.binary_join_element_wise(pc.utf8_lpad(year, 2, "0"), *rest, between)


def find_time_columns(
    cells: Cells, kinds: dict[str, str], wanted: str | None, signals: list[str], where: str
) -> TimeColumns | None:
    """`cells` are the table's first rows, and `signals` the columns that the user said are something else."""
    if wanted is not None:
        names = require_names(
            split_names(wanted, list(cells)), list(cells), f"for {setting('time_column')}", where
        )
        if len(names) == 1 and kinds[names[0]] != "clock":
            return TimeColumns(number=names[0]) if kinds[names[0]] == "number" else TimeColumns(names)
        found = _search({name: cells[name] for name in names}, kinds, where)
        if names and (found is None or len(found.names) < len(names)):
            raise InputError(
                f"{where}: the columns {listing(names)} do not make a time. Give {setting('time_column')} a "
                "date and a time of day, or columns called year, month, day, hour and so on."
            )
        return found
    taken = set(signals)
    return _search({name: column for name, column in cells.items() if name not in taken}, kinds, where)


def trained_time_columns(cells: Cells, kinds: dict[str, str], trained: Layout) -> TimeColumns | None:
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
    dates = [name for name in names if parts[name] in ("date", "month", "doy", *_MARKS)]
    if len(dates) == 1 and kinds[dates[0]] == "date" and _main_date(dates, cells, "")[1]:
        return TimeColumns(dates)  # now whole timestamps
    clock = next((name for name in names if parts[name] == "clock"), None)
    units = {name: part for name, part in parts.items() if name not in (*dates, clock)}
    return TimeColumns(dates, clock, units, cycle=parts[dates[1]] if len(dates) > 1 else "month")


def field_called(name: str) -> str | None:
    """The part of a time, such as "month", for which this name may stand."""
    match = (
        _FIELD.fullmatch(re.sub(r"^#_?|_?\((utc|gmt|l?st|local|[ecmp]st)\)$", "", plain(name)))
        if len(name) < 24
        else None
    )
    return next(word for word in _FIELDS if match[word]) if match else None


def bound_of(name: str) -> str | None:
    """ "start" or "end", where the name says that it is that of a period."""
    match = _BOUND.search(plain(re.sub("(?<=[a-z])(?=[A-Z])", "_", name)))
    return match and ("start" if match[1] else "end")


def are_digit_dates(column: pa.Array) -> bool:
    """Numbers such as 20240311 or 202403110200."""
    cells = [f"{number:.0f}" for number in parse_numbers(column[:50], Style())[0] if number.is_integer()]
    valid = sum(
        len(cell) in (8, 10, 12, 14) and "17" < cell < "22" and bool(parse_date(cell[:8])) for cell in cells
    )
    return valid == len(cells) > len(column[:50]) / 2


def _calendar_fields(cells: Cells, kinds: dict[str, str]) -> dict[str, str]:
    """The columns that are called year, month and so on, and hold such numbers; by that word."""
    found: dict[str, str] = {}
    before = None
    for name, column in cells.items():
        word, short = field_called(name), plain(name)
        if found.get("hour", "") == before and re.fullmatch(r"(mm|min)(_\d+)?", short):
            word = "minute"
        before, lettered = name, word in ("month", "hour", *_MARKS) or short == "period"
        if not ((word or lettered) and (kinds[name] == "number" or (kinds[name] == "text" and lettered))):
            continue
        numbers = _counts(column)
        numbers = numbers[~np.isnan(numbers)]
        most, letter = numbers.max(initial=0), str(column[0]).strip()[:1].upper()
        if short == "period":
            word = (
                "quarter" if letter == "Q" or most == 4 else "month" if letter == "M" or most == 12 else None
            )
        elif word == "day" and most > 31 and "month" not in found:
            word = "doy"
        elif word == "hour" and 25 < most <= 2400 and (numbers % 100 < 60).all() and not (numbers % 5).any():
            found.setdefault("hhmm", name)
        whole = (numbers >= 0).all() and (
            word == "second" or not (numbers % (0.25 if word == "hour" else 1)).any()
        )
        if word and whole and most <= _MOST[word] and (len(numbers) or word == "month"):
            found.setdefault(word, name)
    return found


def _search(cells: Cells, kinds: dict[str, str], where: str) -> TimeColumns | None:
    fields = _calendar_fields(cells, kinds)
    clocks = [name for name in cells if kinds[name] == "clock"]
    clock = min(
        clocks, key=lambda name: (not TIME_NAME.fullmatch(plain(name)), bound_of(name) == "end"), default=None
    )
    named = [name for name in cells if len(name) < 30 and TIME_NAME.fullmatch(plain(name))]
    numbers = [name for name in named if kinds[name] == "number"]
    likely = [
        n for at, n in enumerate(cells) if kinds[n] == "number" and (at < 3 or n in named or bound_of(n))
    ]
    packed = sorted(
        (name for name in likely if are_digit_dates(cells[name])),
        key=lambda n: (n not in named, bound_of(n) == "end"),
    )
    packed = [
        name for name in packed if name in named or len(cells[name].unique()) > 1 or "yy" in plain(name)
    ]
    # The finest that the table has. Beside a month, weeks that count no further than 6 are the month's own.
    cycles = [["month", "day"], ["doy"], ["week"], ["month"], ["quarter"], ["half"]]
    if {"month", "week"} <= {*fields} and _most(cells[fields["week"]]) <= 6:
        cycles.remove(["week"])
    cycle = next((words for words in cycles if {"year", *words} <= {*fields}), None)

    if dates := [name for name in cells if kinds[name] == "date"]:
        name, has_clock = _main_date(dates, cells, where)
        found = TimeColumns([name])
        if has_clock:
            return found
    elif cycle and not (packed and len(cycle) == 1):
        found = TimeColumns([fields[word] for word in ("year", *cycle)], cycle=cycle[0])
    elif packed:
        found = TimeColumns(packed[:1])
        if _most(cells[packed[0]]) > 1e8 or not (clock or _units(cells, kinds, fields, found)):
            return TimeColumns(number=packed[0])
    else:
        starts = [name for name in likely if bound_of(name) == "start" and "end" in map(bound_of, likely)]
        counters = [name for name in cells if len(name) < 16 and _COUNTER_NAME.fullmatch(plain(name))]
        unnamed = [name for name in list(cells)[:1] if name == "0" or name.startswith(UNNAMED)]
        for name in [*numbers, *starts, *counters, *unnamed]:
            if (
                kinds[name] == "number"
                and len(cells) > 1
                and _runs_like_time(cells[name], name, name in unnamed)
            ):
                return TimeColumns(number=name)
        if unread := [name for name in named if kinds[name] == "text" and len(name) > 2]:
            return TimeColumns(unread[:1])  # so that the error shows a cell
        return TimeColumns(clock=clock) if clock else None
    found.clock, found.units = clock, {} if clock else _units(cells, kinds, fields, found)
    return found


def _units(cells: Cells, kinds: dict[str, str], fields: dict[str, str], days: TimeColumns) -> dict[str, str]:
    """The columns of numbers that give the time within these days."""
    units = {fields[word]: word for word in _SECONDS if word in fields and "hour" in fields}
    if "hhmm" in fields:
        return {fields["hhmm"]: "hhmm"}
    if len(cells[days.dates[-1]].unique()) == len(cells[days.dates[-1]]):
        return {} if units and (_counts(cells[fields["hour"]]) % 1 > 0).any() else units  # hours worked
    for name in (name for name in cells if kinds[name] in ("number", "text") and name not in days.dates):
        if not units and plain(name) in ("time", "zeit") and 0 < _most(cells[name]) <= 2400:
            return {name: "hour" if _most(cells[name]) <= 24 else "hhmm"}
        if _INTERVAL.fullmatch(plain(name)) and len(units) < 2:
            counts = _counts(cells[name])
            first, each = np.nanmin(counts, initial=2), len(np.unique(counts[~np.isnan(counts)]))
            each = {25: 24, 50: 48, 100: 96}.get(each, each)
            if first in (0, 1) and each in ((2, 4, 6, 12) if units else (24, 48, 96, 144, 288)):
                size = (3600 if units else 86400) // each
                # Within hours that are named by their ends, so are the intervals.
                ending = units and _most(cells[fields["hour"]]) >= 24
                return units | {
                    name: f"{size}s{size * (1 - int(first)) - 3600 if ending else -size * int(first)}"
                }
    return units


def _most(column: pa.Array) -> float:
    return float(np.nanmax(_counts(column), initial=0))


def _bare(column: pa.Array) -> pa.Array:
    """The number in Q3, HE07, III, 00 - 01 or 3.0, as text."""
    encoded = column.cast(pa.string()).dictionary_encode()
    texts = [text.strip() for text in encoded.dictionary.to_pylist()]
    texts = [str(_ROMAN.index(text) + 1) if text in _ROMAN else _COUNT.sub(r"\1", text) for text in texts]
    return from_texts([text.replace(",", ".") for text in texts]).take(encoded.indices)


def _counts(column: pa.Array) -> np.ndarray:
    return parse_numbers(_bare(column) if pa.types.is_string(column.type) else column, Style())[0]


def _filled_down(column: pa.Array) -> pa.Array:
    """A year or a date that is written only where it changes, as in merged cells."""
    given = column
    if pa.types.is_string(column.type):
        given = pc.if_else(
            pc.match_substring_regex(column, r"\S"), column, pa.nulls(len(column), pa.string())
        )
    return pc.fill_null_forward(given) if given.null_count > len(given) / 2 else column


def _main_date(names: list[str], cells: Cells, where: str) -> tuple[str, bool]:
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

    starts = [name for name in names if bound_of(name) == "start"]
    names = [name for name in names if not (starts and bound_of(name) == "end")]
    best = max(names, key=merit)
    # The starts and ends of periods, or one time in two zones, give the same series.
    rivals = [n for n in names if merit(n) == merit(best) and np.ptp(times[n] - times[best]) > HOUR]
    if rivals and not TIME_NAME.fullmatch(plain(best)):
        if len(named := [name for name in rivals if TIME_NAME.fullmatch(plain(name))]) != 1:
            raise InputError(
                f"{where} has times in {listing([best, *rivals])}. Name one with {setting('time_column')}."
            )
        best = named[0]
    return best, has_clock(best)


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
    if re.search(r"time|dat[eu]|zeit|unix|^ds$", plain(name)) and not _COUNTER_NAME.fullmatch(plain(name)):
        return bool(steady or even or numbers.min() > 1e4)
    # A month or an hour that comes round again is a part of the time, and not the time.
    wraps = field_called(name) not in (None, "year") and (gaps < 0).any()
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
    dotted = has_mark(texts, ".")
    if has_mark(texts, "-") and len(pc.utf8_slice_codeunits(texts, -5).unique()) > 3:  # and not UTC offsets
        texts = pc.replace_substring_regex(texts, CLOCK_END, r"\1")
    return pc.replace_substring_regex(texts, DOTTED_CLOCK, r"\1:\2:\3") if dotted else texts


def _seconds(column: pa.Array) -> np.ndarray:
    """Times of day with no date."""
    encoded = _clock_texts(column).dictionary_encode()
    clocks = [parse_clock(text) for text in encoded.dictionary.to_pylist()]
    seconds = np.array([clock[0] / SECOND if clock else np.nan for clock in [*clocks, None]])
    return seconds[to_numpy(encoded.indices, null=len(clocks))]
