"""Tables in which time also runs along the header: a column for each month, hour, day or date."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from instep._data.arrow_numpy import from_numpy, from_texts
from instep._data.names import UNNAMED, plain, present
from instep._data.numbers import Style, parse_numbers
from instep._data.options import ReadOptions
from instep._data.series.keys import sounds_like_series
from instep._data.tables.cells import Cells, Chunk, Ragged
from instep._data.tables.dates import MONTH_OF, looks_like_clock, looks_like_date
from instep._data.tables.header import kind_of
from instep._data.tables.time_columns import field_called

VALUE = "value"
_NUMBERED = re.compile(r"(h|he|hr|hour|hour_?ending|d|day|m|month|q|qtr)?_?(\d\d?)h?(?:_\d\d?)?")


@dataclass
class Unfolding:
    """Each row becomes one for each of `folded`, with its label in the column `part`."""

    part: str
    folded: dict[str, str]  # by column, its label
    kept: dict[str, str]  # the columns that say whose row it is, and their new names
    summaries: list[str]  # other numbers, such as the year's mean

    def of(self, cells: Cells) -> Cells:
        size, each = len(cells[next(iter(self.folded))]), len(self.folded)
        row, column = np.divmod(np.arange(size * each), each)
        columns = [cells[name] for name in self.folded]
        if len({own.type for own in columns}) > 1:
            columns = [own.cast(pa.string()) for own in columns]
        return {new: cells[name].take(from_numpy(row)) for name, new in self.kept.items()} | {
            self.part: from_texts(list(self.folded.values())).take(from_numpy(column)),
            VALUE: pa.concat_arrays(columns).take(from_numpy(column * size + row)),
        }

    def chunk(self, chunk: Chunk) -> tuple[Cells, Ragged]:
        cells, ragged = chunk()
        each = len(self.folded)
        spread = {
            row * each + at: own if at == each - 1 else []
            for row, own in ragged.items()
            for at in range(each)
        }
        return self.of(cells), spread


def find_unfolding(head: Cells, options: ReadOptions) -> Unfolding | None:
    """Naming the time column, or one of these columns, keeps them as signals."""
    if len(head) < 5 or options.time_column or (options.layout and not options.layout.unfolded):
        return None
    for part, folded in _runs([name for name in head if len(name) < 30]):
        if options.asked_for & set(map(plain, folded)):
            continue
        kinds = {name: _kind(column) for name, column in head.items() if name not in folded}
        words = {field_called(name) for name in kinds}
        kept = {
            name: name
            for name, kind in kinds.items()
            if kind != "number" or field_called(name) or _is_key(name, options)
        }
        first = next(iter(head))
        if (
            part in ("month", "quarter")
            and "year" not in words
            and first in kinds
            and _are_years(head[first])
        ):
            kept[first], words = "year", words | {"year"}
        dated = "date" in kinds.values() or any(plain(name) in ("date", "datum") for name in kinds)
        kept |= {name: name for name in kinds if plain(name) in ("date", "datum")}
        days = (dated and all(_are_days(head[n]) for n in kinds if kinds[n] == "date")) or {
            "year",
            "day",
        } <= words
        fits = {
            "month": "year" in words and not dated,
            "quarter": "year" in words and not dated and "month" not in words,
            "day": {"year", "month"} <= words and not dated,
            "hour": days and "hour" not in words and ("0" not in folded or _run_on(head, list(folded))),
            "time": days,
            "date": not (dated or words - {None}) and "text" in kinds.values(),
        }
        if fits[part] and part not in words and not {part, VALUE} & {*map(plain, kept)}:
            return Unfolding(part, folded, kept, [name for name in kinds if name not in kept])
    return None


def _runs(names: list[str]) -> list[tuple[str, dict[str, str]]]:
    """The parts of a time that these names may be, with each one's label."""
    months = {name: str(MONTH_OF[word]) for name in names if (word := plain(name).rstrip(".")) in MONTH_OF}
    runs = [("month", months)] if len(months) == len(set(months.values())) >= 6 else []
    found = {name: match for name in names if (match := _NUMBERED.fullmatch(plain(name)))}
    if len({match[1] for match in found.values()}) == 1:
        letter, labels = (
            next(iter(found.values()))[1] or "",
            {name: str(int(m[2])) for name, m in found.items()},
        )
        counted = sorted(map(int, labels.values()))
        for part, first, last in (
            ("month", 1, 12),
            ("quarter", 1, 4),
            ("day", 1, 31),
            ("hour", 1, 24),
            ("hour", 0, 23),
            ("hour", 1, 25),
        ):
            if counted == list(range(first, last + 1)) and (letter[:1] == part[0] or not letter):
                runs.append((part, labels))
    digits = [name for name in names if re.search(r"\d", name) and not name.startswith(UNNAMED)]
    if len(digits) * 2 > len(names):
        clocks = {name: name for name in digits if looks_like_clock(name)}
        dates = {name: name for name in digits if re.fullmatch(r"(19|20)\d\d", name) or looks_like_date(name)}
        runs += [
            (part, run)
            for part, run in (("time", clocks), ("date", dates))
            if len(run) >= max(4, len(digits) - 2)
        ]
    return runs


def _kind(column: pa.Array) -> str:
    kinds = [kind_of(str(cell)) for cell in column[:20].to_pylist() if cell is not None]
    return max(("number", "date", "text"), key=kinds.count)


def _is_key(name: str, options: ReadOptions) -> bool:
    said = present(options.series_column or (options.layout and options.layout.series_column) or None, [name])
    return bool(said) or sounds_like_series(name) or plain(name) in map(plain, options.inputs or ())


def _are_years(column: pa.Array) -> bool:
    return _kind(column) == "number" and 1500 < np.nanmedian(parse_numbers(column[:20], Style())[0]) < 2200


def _are_days(column: pa.Array) -> bool:
    return not any(re.search(r"[1-9]\d?:\d\d", str(cell)) for cell in column[:20].to_pylist())


def _run_on(head: Cells, names: list[str]) -> bool:
    """Columns 0 to 23 may be an array's. Hours are more like their neighbours than like those far off."""
    values = np.column_stack([parse_numbers(head[name][:200], Style())[0] for name in names])
    near, far = (np.nansum(np.abs(values[:, lag:] - values[:, :-lag])) / (24 - lag) for lag in (1, 6))
    return bool(near < 0.7 * far)
