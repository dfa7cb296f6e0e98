"""Find the column names and the first row of data, below any title and above any units."""

import re
from collections import Counter
from dataclasses import dataclass, field

from instep._base.errors import InputError
from instep._data.names import UNNAMED, plain
from instep._data.numbers import MISSING, looks_numeric
from instep._data.tables.dates import looks_like_clock, looks_like_date
from instep._data.tables.time_columns import TIME_NAME, field_called

SEARCHED_ROWS = 400
_PLAIN_NUMBER = re.compile(r"\s*-?[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?\s*")
_FIGURE = re.compile(r"\s*[-+\u2212($€£]?[.,]?\d")
_UNIT = re.compile(
    r"[\[(].*[\])]|.*[°%‰µ²³$€£].{0,4}|\S{1,4}/\S{1,4}|deg.*|.*(yyyy|hh:mm).*|utc|gmt|units?|-+|"
    r"[kmg]?(w|wh|v|a|va|var|hz|pa|g|m|s|l|j|bar)|hpa|c|k|f|cm|ppm|ppb|rpm|pu|psi|mph|eur|usd|avg|smp|min|max|tot"
)


@dataclass
class Header:
    names: list[str]
    first_row: int  # of the data
    width: int  # of most rows
    fewest: int  # the cells that a row must have, which are few if rows leave out their last empty ones
    notes: list[str] = field(default_factory=list)


def kind_of(cell: str) -> str:
    """ "number", "date", "missing" or "text"."""
    if _PLAIN_NUMBER.fullmatch(cell):
        return "number"
    cell = cell.strip()
    if cell.lower() in MISSING:
        return "missing"
    if len(cell) > 100 or not any(map(str.isdigit, cell)):
        return "text"
    return (
        "date"
        if looks_like_date(cell) or looks_like_clock(cell)
        else "number"
        if looks_numeric(cell)
        else "text"
    )


def find_header(rows: list[list[str]], where: str, separator: str = "") -> Header:
    """`rows` are the table's first. Their widths may differ."""
    filled = [number for number, row in enumerate(rows) if "".join(row).strip()]
    if not filled:
        raise InputError(f"{where} is empty. Check that it was written whole.")
    # The table is the rows of that width which holds the most numbers.
    figures = {
        n: sum(map(bool, map(_FIGURE.match, rows[n][:200]))) for n in filled if not _is_comment(rows[n])
    }
    widths: Counter[int] = Counter()
    for number in reversed(figures or filled):
        widths[len(rows[number])] += 1 + 100 * figures.get(number, 0)
    width = widths.most_common(1)[0][0]
    counts = {number: figures.get(number, 0) for number in figures or filled if len(rows[number]) == width}
    body = [rows[number] for number, count in counts.items() if count] or [rows[number] for number in counts]
    body = body[len(body) // 3 :] if len(body) > 2 else body[-1:]
    body = body[:: max(1, len(body) // 7)]
    kinds = [Counter(kind_of(row[place]) for row in body) for place in range(min(width, 200))]
    dated = [place for place, kind in enumerate(kinds) if kind["date"] > max(kind["text"], kind["number"])]
    numeric = [place for place, kind in enumerate(kinds) if kind["number"] > kind["text"]]

    def is_data(row: list[str]) -> bool:
        if _is_comment(row) or _counts_columns(row) or _counts_years(row):
            return False
        if dated:
            return dated[0] < len(row) and len(row) >= min(width, 3) and kind_of(row[dated[0]]) == "date"
        own = {kind_of(row[place]) for place in numeric} if len(row) == width else set()
        return "number" in own and "text" not in own

    data = (number for number in filled if is_data(rows[number]))
    first = next(data, None)
    if first is None:
        names = rows[filled[0]]
        return Header(_named(names, len(names), []), filled[0] + 1, len(names), len(names))
    # Facts about the sites may look like data, until other names follow with more rows.
    for number in (n for n in filled if first < n < (first + filled[-1]) / 2 and n < filled[-1] - 4):
        row = rows[number]
        apart = number <= first + 4 or not "".join(rows[number - 1]).strip()
        if apart and _are_words(row) and len(row) >= width and not _is_comment(row):
            if any(2 * len({*row} & {*earlier} - {""}) >= sum(map(bool, row)) for earlier in rows[:first]):
                continue  # the header again
            first = next((later for later in data if later > number), first)
            break
    above = {number: _as_names(rows[number], width, body, separator) for number in filled if number < first}
    # Names with a row of values below them, and then names again, are those of a table of facts.
    worded = [n for n in above if _are_words(rows[n]) and _merit(rows[n]) > 0.6 * sum(map(bool, rows[n]))]
    facts = [
        n for n in above if n < max(worded, default=0) and _has_values(rows[n]) and not names_time(rows[n])
    ]
    if facts and (above[worded[-1]] or len(rows[worded[-1]]) > width):
        above = {number: cells for number, cells in above.items() if number > facts[-1]}
    fitting = {number: cells for number, cells in above.items() if cells}
    if not fitting:
        for number in [n for n in above if len(rows[n]) > 1 and not _is_comment(rows[n])][-1:]:
            raise InputError(
                f"{where}: row {number + 1} has {len(rows[number])} names, and row {first + 1} has {width} "
                "cells. Give each column a name, and put quotes round cells that hold the separator."
            )
        return Header([str(place) for place in range(width)], first, width, width)

    # Below a full row of words, however poor as names, a row with numbers is data with a bad cell.
    words = next((n for n, cells in fitting.items() if all(cells) and not _has_values(rows[n])), first)
    fitting = {
        number: cells
        for number, cells in fitting.items()
        if number <= words or not _has_values(rows[number]) or names_time(cells)
    }
    best = max(fitting, key=lambda number: (_merit(fitting[number]), number))
    # Rows of units and the like may follow. A row with a number in it is data, and is judged as that.
    start = next((n for n in filled if n > best and (n >= first or _has_values(rows[n]))), first)
    names = fitting[best]
    near = [
        fitting[number] for number in (best - 1, best + 1, best + 2) if number in fitting and number < start
    ]
    near = [row for row in near if len(row) == len(names)]
    if len({*names} - {""}) < sum(map(bool, names)):
        names = _qualified(names, near)
    names = [
        name or next((r[at] for r in near if TIME_NAME.fullmatch(plain(r[at]))), "")
        for at, name in enumerate(names)
    ]
    notes = []
    if skipped := [str(number + 1) for number in filled if number < start and number != best]:
        span = f"row {skipped[0]}" if len(skipped) == 1 else f"{len(skipped)} rows"
        notes.append(f"Took row {best + 1} for the column names, and skipped {span} of titles or units.")
    short = [n for n in figures if n >= start and 1 < len(rows[n]) < len(names) and figures[n] > 1]
    ends_vary = (
        separator != " "
        and len(short) > max(2, (len(filled) - start) // 20)
        and short[0] < (start + filled[-1]) / 2
    )
    if len(names) > width or ends_vary:
        notes.append(f"Rows have fewer cells than the {len(names)} names. Took the last cells for empty.")
    fewest = 2 if len(names) > width or ends_vary else width
    return Header(_named(names, len(names), notes), start, width, min(fewest, width), notes)


def _is_comment(row: list[str]) -> bool:
    return row[0].lstrip().startswith(("#", "%", "//", "```")) and row[0].strip().lower() not in MISSING


def _are_words(row: list[str]) -> bool:
    kinds = Counter(map(kind_of, row))
    return kinds["text"] > 1 and not (kinds["number"] or kinds["date"])


def _counts_columns(row: list[str]) -> bool:
    """The names that pandas gives to an array's columns."""
    cells = row[1:] if row[0] == "" else row
    return len(row) > 1 and cells == [str(place) for place in range(len(cells))]


def _counts_years(row: list[str]) -> bool:
    years = [int(cell) for cell in row if re.fullmatch(r"(19|20)\d\d", cell)]
    return len(years) > max(3, len(row) / 2) and years == list(range(years[0], years[0] + len(years)))


def _has_values(row: list[str]) -> bool:
    kinds = Counter(kind_of(cell) for cell in row if cell.strip() != "1")  # 1 is the unit of a ratio
    return not _is_comment(row) and (kinds["number"] > 0 or kinds["date"] > 0)


def _as_names(row: list[str], width: int, body: list[list[str]], separator: str) -> list[str] | None:
    """The row as one name for each column, or None if it has too few or too many."""
    cells = [" ".join(cell.replace("\ufeff", "").split()) for cell in row]
    if (_is_comment(row) and cells[0] != "#") or (cells[0] == "#" and len(cells) > width):
        cells[0] = cells[0].lstrip("#%/ ")
        cells = cells[1:] if not cells[0] else cells
    while len(cells) > width and not cells[-1]:
        cells.pop()
    if len(cells) < width and not any(cell.strip() for other in body for cell in other[len(cells) :]):
        return cells + [""] * (width - len(cells))
    if len(cells) == width - 1 and (len(cells) > 1 or separator == " "):
        first = [other[0] for other in body]
        if len(set(first)) == len(first) or kind_of(first[0]) == "date":  # R writes row names with no header
            return (
                ["", *cells]
                if separator != "," or kind_of(body[0][1]) != "number" or kind_of(first[0]) != "date"
                else None
            )
    # More names than cells, if the time's name stands over the times. Spaces may only part a name.
    if len(cells) > width and separator != " " and _are_words(cells):
        named = [at for at, cell in enumerate(cells) if names_time([cell]) or field_called(cell)]
        timed = min(named, default=0)
        cell = body[0][timed] if timed < width else ""
        if kind_of(cell) == "date" or (
            kind_of(cell) == "number" and (named or re.fullmatch(r"\d{6,}", cell))
        ):
            return cells
    return cells if len(cells) == width and not cells[0].startswith("```") else None


def _merit(cells: list[str]) -> float:
    """How much a row is like column names: many distinct words, few units or numbers, and a name for time."""
    distinct = {cell.lower() for cell in cells} - {""}
    weak = sum(
        bool(_UNIT.fullmatch(cell)) or kind_of(cell) != "text" or cell.endswith(":") for cell in distinct
    )
    return len(distinct) - 0.75 * weak + 0.6 * (len(distinct) > 1 and names_time(cells))


def names_time(cells: list[str]) -> bool:
    return any(TIME_NAME.fullmatch(plain(cell)) or field_called(cell) == "year" for cell in cells)


def _qualified(names: list[str], near: list[list[str]]) -> list[str]:
    """Tell repeated names apart by the row of group names beside them, in which a blank repeats the last."""
    for row in near:
        group, joined = "", []
        for name, cell in zip(names, row, strict=True):
            group = cell or group
            joined.append(f"{group}_{name}" if group and name and names.count(name) > 1 else name)
        if len({*joined} - {""}) == sum(map(bool, joined)):
            return joined
    return names


def _named(cells: list[str], width: int, notes: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for place in range(width):
        name = wanted = cells[place].strip() or f"{UNNAMED}{place}"
        if name in names:
            name = f"{wanted}_{place + 1}"
            name += "_" * (name in names or name in cells)
            notes += [f"Two columns are called {wanted}, so column {place + 1} is now {name}."] * (
                len(notes) < 8
            )
        names[name] = None
    return list(names)
