"""Rows among the data that are not data: blank lines, totals, notes, repeated headers and a second table."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instep._base.spelling import setting
from instep._data.arrow_numpy import from_numpy, from_texts, to_numpy
from instep._data.names import UNNAMED
from instep._data.numbers import MISSING, looks_numeric, parse_number
from instep._data.parts import NO_TIME, Stamps
from instep._data.series.missing_codes import may_be_code
from instep._data.tables.cells import BadRow, Cells, Ragged
from instep._data.tables.dates import parse_stamps
from instep._data.tables.header import kind_of, names_time
from instep._data.tables.roles import Roles
from instep._data.tables.time_columns import field_called

_SUMMARY = re.compile(
    r"(grand |sub)?(totals?|sum|summe|gesamt|mean|average|avg|min(imum)?|max(imum)?|count|std)\b.*"
)
_NOTE, _DATA = "rows_not_data", "data"


def find_stray_rows(
    cells: Cells, ragged: Ragged, roles: Roles, stamps: Stamps | None, written: bool, repairs: Counter[str]
) -> tuple[np.ndarray, int | None]:
    """Which rows to drop, and where a second table starts. Only a `written` table has notes."""
    size = len(next(iter(cells.values())))
    if stamps:
        times = next(iter(stamps.readings.values()), np.zeros(size))
        stray = np.isnan(times) if times.dtype.kind == "f" else times == NO_TIME
    else:
        stray = _wordy_rows(cells, roles, size) if written else np.zeros(size, bool)
    stray[list(ragged)] = True
    # Within a run of stray rows: whether a blank one has passed, and the row of names that followed it.
    parted, names, before = False, None, -1
    for place, row in _texts(cells, np.flatnonzero(stray), roles):
        if place != before + 1:
            parted, names = False, None
        before, shown = place, ragged.get(place, list(row.values()))
        kinds = Counter(map(kind_of, shown))
        words = sum(kind_of(cell) == "text" and bool(re.search(r"[^\W\d]", cell)) for cell in shown)
        try:
            verdict = (
                _ragged_row(place, shown, roles.width) if place in ragged else _row(place, row, roles, stamps)
            )
        except BadRow:
            if names is not None:
                return _end_at(names, shown, stray, stamps)
            if not parted or kinds["date"] or (kinds["number"] and not words):
                raise
            verdict = _NOTE  # a legend, such as "1,measured"
        if verdict == _DATA and parted and words and not kinds["number"] and not roles.texts:
            verdict = _NOTE
        if verdict == _NOTE and parted and words > 1 and words == len(shown) and not _is_header(row):
            names = place
            data_follows = place + 1 < size and not stray[place + 1]
            timed = not stamps or names_time(shown) or any(map(field_called, shown))
            if data_follows and timed and place not in ragged:
                return _end_at(
                    place, list(next(_texts(cells, np.array([place + 1]), roles))[1].values()), stray, stamps
                )
        parted |= not "".join(shown).strip()
        stray[place] = verdict != _DATA
        if stray[place] and not (stamps and verdict == "rows_blank"):
            repairs[verdict] += 1
    return stray, None


def without_tail(head: Cells) -> Cells:
    """The first rows, short of a blank row or total in their later half. A legend would mislead the roles."""
    texts = [column for column in list(head.values())[:3] if pa.types.is_string(column.type)]
    if not texts:
        return head
    blank = np.all([to_numpy(pc.match_substring_regex(own, r"^\s*$"), null=True) for own in texts], axis=0)
    ends = blank | to_numpy(pc.match_substring_regex(texts[0], f"(?i)^{_SUMMARY.pattern}"), null=False)
    later = np.flatnonzero(ends & (np.arange(len(ends)) > len(ends) // 2))
    return {name: column[: later[0]] for name, column in head.items()} if len(later) else head


def refuse_ragged(ragged: Ragged, width: int) -> None:
    for place, row in ragged.items():
        _ragged_row(place, row, width)


def _ragged_row(place: int, row: list[str], width: int) -> str:
    note = "".join(row).strip()
    if note[:1].isdigit() or (
        not note.startswith(("#", "```")) and {"number", "date"} & {*map(kind_of, row)}
    ):
        if _SUMMARY.fullmatch(note.lower()) or _SUMMARY.fullmatch(row[0].lower()):
            return _NOTE
        remedy = "Check that the file is whole" if len(row) < width else "Quote cells that hold the separator"
        raise BadRow(place, f"it has {len(row)} cells, and the header has {width}. {remedy}.")
    return _NOTE if note else "rows_blank"


def _row(place: int, row: dict[str, str], roles: Roles, stamps: Stamps | None) -> str:
    """The key in `repairs` under which a row with no time is dropped, if it is."""
    if not any(row.values()):
        # With no time column, a row of empty cells is a step with no values.
        return "rows_blank" if stamps or roles.keyed else _DATA
    words = [cell.lower() for cell in row.values() if cell.lower() not in MISSING]
    has_number = any(looks_numeric(row[name]) for name in roles.signals)
    if _is_header(row) or (words and _SUMMARY.fullmatch(words[0])):
        return _NOTE
    if not (stamps and roles.time):
        return _NOTE if words and not has_number and words[0].startswith("# ") else _DATA
    time = " ".join(row[name] for name in roles.time.names if row[name].lower() not in MISSING)
    if not has_number and not time[:1].isdigit():
        return _NOTE if words else "rows_blank"
    if roles.guesses.unfolded and not _is_measured(row[next(iter(roles.signals))], roles):
        return "rows_blank"  # the cell of 30 February
    if any(row[name].lower() in MISSING for name in roles.time.names):
        return "rows_without_time"
    like = "that instep can read" if stamps.offsets is None else "with a UTC offset, as the others have"
    like = f"in {setting('date_order', roles.order)}" if roles.order else like
    raise BadRow(
        place,
        f"{time[:80]!r} in column {','.join(roles.time.names)!r} is not a time "
        f"{like}. Write it as 2024-03-31 14:00, or pass "
        f"{setting('time_column')} with another column, or with none to take the rows in their order.",
    )


def _is_measured(cell: str, roles: Roles) -> bool:
    number = parse_number(cell, next(iter(roles.signals.values())))
    return number is None or not (np.isnan(number) or number == 0 or may_be_code(np.array(number)))


def _is_header(row: dict[str, str]) -> bool:
    return all(cell == name or name.startswith(UNNAMED) for name, cell in row.items())


def _end_at(place: int, first: list[str], stray: np.ndarray, stamps: Stamps | None) -> tuple[np.ndarray, int]:
    """A second table that goes on where the first ends may be the same data, of which none must be lost."""
    dates = parse_stamps(from_texts([cell for cell in first if kind_of(cell) == "date"][:1])).readings
    for order, times in (stamps.readings if stamps else {}).items():
        if order in dates and len(dates[order]) and dates[order][0] > times[:place].max(initial=NO_TIME):
            raise BadRow(
                place,
                "a second table starts here, and goes on in time. Give both one header, or save them apart.",
            )
    stray[place:] = True
    return stray, place


def _wordy_rows(cells: Cells, roles: Roles, size: int) -> np.ndarray:
    """With no time to go by: rows with no number in the first signal, and last rows with a total's label."""
    wordy = np.zeros(size, bool)
    for name in list(roles.signals)[:1]:
        if pa.types.is_string(cells[name].type):
            wordy |= to_numpy(pc.match_substring_regex(cells[name], r"^\s*($|[^\s0-9+.(-])"), null=True)
    for name in roles.labels[:1]:
        for place in range(max(0, size - 8), size):
            label = cells[name][place]
            if _SUMMARY.fullmatch(str(label).strip().lower()):
                wordy[place] |= (
                    pc.sum(pc.equal(cells[name], label)).as_py() == 1
                )  # a series may be called Total
    return wordy


def _texts(cells: Cells, places: np.ndarray, roles: Roles) -> Iterator[tuple[int, dict[str, str]]]:
    for start in range(0, len(places), 1000):
        batch = places[start : start + 1000]
        texts = {
            name: cells[name].take(from_numpy(batch)).cast(pa.string()).to_pylist() for name in roles.needed
        }
        for at, place in enumerate(batch.tolist()):
            yield place, {name: (column[at] or "").strip() for name, column in texts.items()}
