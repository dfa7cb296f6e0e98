"""Excel workbooks. Cells become text, and then go the way of a CSV file's."""

import warnings
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, time, timedelta
from itertools import islice
from typing import Any

from instep._base.errors import InputError, listing, suggest
from instep._base.extras import require
from instep._base.spelling import setting
from instep._data.arrow_numpy import from_texts
from instep._data.limits import MAX_SHEET_CELLS
from instep._data.names import find_name
from instep._data.options import ReadOptions
from instep._data.parts import Part
from instep._data.sources.files import ZIP, Source
from instep._data.tables.cells import Ragged
from instep._data.tables.conversion import table_part
from instep._data.tables.header import SEARCHED_ROWS, find_header, kind_of

KIND = "table"
_FAR = 20  # empty columns
_OLD_OR_ENCRYPTED = b"\xd0\xcf\x11\xe0"


def recognises(source: Source) -> bool:
    if source.head.startswith((ZIP, _OLD_OR_ENCRYPTED)):
        return source.folder is None or source.suffix in (".xlsx", ".xlsm", ".xls")
    return False


def parts(source: Source, options: ReadOptions) -> Iterator[Part]:
    if source.head.startswith(_OLD_OR_ENCRYPTED):
        raise InputError(
            f"{source} is an old .xls workbook, or has a password. Save it as plain .xlsx or CSV."
        )
    with source.failing_as("workbook", Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which are not read
        with source.open_archive() as archive:
            if not any(name.startswith("xl/") for name in archive.namelist()):
                held = listing(archive.namelist())
                raise InputError(
                    f"{source} is an archive of {held}, not a workbook. Unzip it, or save it as .xlsx."
                )
        openpyxl = require("openpyxl", extra="excel", purpose=f"Reading {source}")
        content = source.seekable()
        with source.path.open("rb") if isinstance(content, str) else content as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            sheet = _choose_sheet(book, source, options.sheet)
            where = f"{source}, sheet {sheet.title!r}" if len(book.worksheets) > 1 else str(source)
            sparse = list(_text_rows(sheet, where))
    rows, notes = _without_empty_columns(sparse, where)
    header = find_header(rows[:SEARCHED_ROWS], where)
    body = rows[header.first_row :]
    while body and not any(body[-1]):
        body.pop()
    cells = {name: from_texts([row[place] for row in body]) for place, name in enumerate(header.names)}
    blank: Ragged = {number: [] for number, row in enumerate(body) if not any(row)}
    name, first = source.stem, header.first_row + 1
    part = table_part(
        cells, lambda _: [lambda: (cells, blank)], where, name, options, first_row=first, separator=""
    )
    part.notes += notes + header.notes
    yield part


def _without_empty_columns(rows: list[dict[int, str]], where: str) -> tuple[list[list[str]], list[str]]:
    """The rows at one width, which a stray cell far to the right does not set."""
    counts = Counter(place for row in rows for place in row)
    width = 0
    for place in sorted(counts):
        if counts[place] > 2 or not width or place < width + _FAR:
            width = place + 1
    places = [place for place in sorted(counts) if place < width]
    _check_cells(where, len(places) * len(rows))
    stray = sum(count for place, count in counts.items() if place >= width)
    notes = [f"Skipped {stray} stray cell{'s' * (stray > 1)}, far to the right of the table."] * bool(stray)
    empty = [""] * len(places)
    return [[row.get(place, "") for place in places] if row else empty for row in rows], notes


def _choose_sheet(book: Any, source: Source, wanted: str | None) -> Any:
    titles = [sheet.title for sheet in book.worksheets]
    if wanted is not None:
        if (place := find_name(wanted, titles)) is None:
            raise InputError(f"{source} has no sheet {wanted!r}. {suggest(wanted, titles)}")
        return book.worksheets[place]
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"] or book.worksheets
    if len(sheets) == 1:
        return sheets[0]
    sizes = [
        sum(
            "number" in map(kind_of, row.values())
            for row in islice(_text_rows(sheet, str(source)), SEARCHED_ROWS)
        )
        for sheet in sheets
    ]
    tables = [sheet for sheet, size in zip(sheets, sizes, strict=True) if size >= max(sizes) / 5]
    if len(tables) > 1:
        names = listing(repr(sheet.title) for sheet in tables)
        raise InputError(
            f"{source} could have its data on the sheets {names}. Name one with {setting('sheet')}."
        )
    return tables[0]


def _text_rows(sheet: Any, where: str) -> Iterator[dict[int, str]]:
    sheet.reset_dimensions()  # what a file claims its size to be is often wrong
    count = 0
    for row in sheet.iter_rows(values_only=True):
        count += len(row) + 1
        _check_cells(where, count)
        yield {
            place: text for place, value in enumerate(row) if value is not None and (text := _as_text(value))
        }


def _as_text(value: Any) -> str:
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat(" ")
    if isinstance(value, timedelta):
        return str(value).replace("1 day, 0:", "24:")
    if isinstance(value, float) and len((text := repr(value)).partition(".")[2]) == 3 and "e" not in text:
        return text + "0"  # a real 1.234 must not look like a thousand
    return str(value)


def _check_cells(where: str, count: int) -> None:
    if count > MAX_SHEET_CELLS:
        raise InputError(
            f"{where} spans more than {MAX_SHEET_CELLS:,} cells, which is the limit. Save it as CSV."
        )
