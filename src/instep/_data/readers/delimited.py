"""CSV and its kin, which Arrow parses a chunk at a time."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from instep._base.errors import InputError
from instep._data.arrow_numpy import from_numpy, from_texts
from instep._data.limits import check_shape
from instep._data.names import plain
from instep._data.options import ReadOptions
from instep._data.parts import Part
from instep._data.sources.files import Source
from instep._data.tables.cells import BadRow, Cells, Chunk, Ragged, cells_of
from instep._data.tables.conversion import table_part
from instep._data.tables.header import SEARCHED_ROWS, Header, find_header
from instep._data.tables.roles import Roles
from instep._data.tables.stray_rows import refuse_ragged
from instep._data.tables.text import decoded, find_separator, is_text, row_chunks

KIND = "table"
_SUFFIXES = (".csv", ".tsv", ".psv", ".tab", ".txt", ".dat", ".data")
_NULLS = ["NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "#N/A", "?"]
_BLANK = "\x1a"


def recognises(source: Source) -> bool:
    return source.suffix in _SUFFIXES or (source.folder is None and is_text(source.head))


def parts(source: Source, options: ReadOptions) -> Iterator[Part]:
    table = open_table(source, options)

    def chunks(roles: Roles) -> Iterator[Chunk]:
        rest = table.rest
        if roles.time:
            yield lambda: (table.head, table.ragged)
        else:
            rest = _without_empty_end(chain([table.body], rest), table.separator)
        yield from (partial(table.split, chunk, roles.needed, roles) for chunk in rest)

    part = table_part(
        table.head,
        chunks,
        str(source),
        source.stem,
        options,
        first_row=table.first_row,
        separator=table.separator,
    )
    part.notes += table.header.notes
    yield part


@dataclass
class TextTable:
    header: Header
    separator: str
    rest: Iterator[bytes]
    body: bytes  # the text of `head`
    head: Cells = field(default_factory=dict)
    ragged: Ragged = field(default_factory=dict)

    @property
    def first_row(self) -> int:
        return self.header.first_row + 1

    def parse(self, chunk: bytes, names: list[str]) -> tuple[Cells, Ragged]:
        """These columns as text, where a row of data with too few or too many cells is an error."""
        cells, ragged = self.split(chunk, names)
        refuse_ragged(ragged, len(self.header.names))
        return cells, ragged

    def split(self, chunk: bytes, names: list[str], roles: Roles | None = None) -> tuple[Cells, Ragged]:
        """These columns as text, or as floats where `roles` expects them and all are plainly written."""
        mark, quotes = self.separator.encode(), chunk.count(b'"') if b'"' in chunk else 0
        if self.separator == " ":
            chunk = re.sub(rb"(?m)^ | (?=\r|$)", b"", re.sub(rb"[ \t]+", b" ", chunk))
        elif quotes and b' "' in chunk:  # after a space, Arrow takes a quote for text
            chunk = re.sub(
                b"(" + re.escape(mark) + b') +"(?=[^"' + re.escape(mark) + b"\r\n])", rb'\1"', chunk
            )
        if roles and quotes % 2 == 0:
            with suppress(pa.ArrowInvalid):
                return self._by_arrow(chunk, names, roles), {}

        # A blank line is made ragged, unlike a row of empty cells. One at the end shows an open quote.
        blank = (self.separator * len(self.header.names) + _BLANK + "\n").encode()
        lines = (chunk if chunk.isascii() else decoded(chunk).encode()).splitlines()
        spaces = b" \t\0\x1a".replace(mark, b"")
        chunk = b"".join(line + b"\n" if line.strip(spaces) else blank for line in [*lines, b""])
        skipped: dict[int, str] = {}
        cells = self._by_arrow(
            chunk, names, None, lambda row: skipped.update({row.number - 1: row.text}) or "skip"
        )
        last = len(cells[names[0]]) + len(skipped) - 1
        if skipped.pop(last, "").encode() != blank[:-1]:
            raise BadRow(
                last, "a quote opens a cell and is never closed. Close it, or check that the file is whole."
            )
        return self._with_skipped(cells, skipped, last) if skipped else (cells, {})

    def _by_arrow(self, chunk: bytes, names: list[str], roles: Roles | None, on_ragged: Any = None) -> Cells:
        types = dict.fromkeys(names, pa.string())
        styles = {name: style for name, style in roles.signals.items() if name in types} if roles else {}
        decimal = "," if any(style.decimal == "," for style in styles.values()) else "."
        types |= {name: pa.float64() for name, style in styles.items() if (style.decimal or ".") == decimal}
        # With no time column, only the text can tell a blank row from a row of missing values.
        nulls = _NULLS + [""] * bool(roles and roles.time)
        usual = self.header.names[: self.header.width]
        table = arrow_csv.read_csv(
            pa.BufferReader(chunk),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(chunk) + 1, column_names=usual),
            arrow_csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=b'"' in chunk,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            arrow_csv.ConvertOptions(
                column_types=types,
                include_columns=names,
                include_missing_columns=True,
                null_values=nulls,
                decimal_point=decimal,
            ),
        )
        return cells_of(table)

    def _with_skipped(self, cells: Cells, skipped: dict[int, str], size: int) -> tuple[Cells, Ragged]:
        """Put back the rows that Arrow skipped: whole if they differ only in empty cells, or else empty."""
        names, ragged, rows = self.header.names, {}, []
        for number, text in skipped.items():
            row = (
                [] if text.endswith(_BLANK) else next(csv.reader([text[:100_000]], delimiter=self.separator))
            )
            fewest = (
                len(names) if number - 1 in ragged else self.header.fewest
            )  # a legend's rows are short too
            if len(row) < fewest or "".join(row[len(names) :]).strip():
                ragged[number], row = row, []
            rows.append(dict(zip(names, row, strict=False)))
        places = np.fromiter(skipped, np.int64)
        order = from_numpy(np.argsort(np.append(np.delete(np.arange(size), places), places)))
        added = {name: from_texts([row.get(name, "") for row in rows]) for name in cells}
        return {name: pa.concat_arrays([cells[name], added[name]]).take(order) for name in cells}, ragged


def open_table(source: Source, options: ReadOptions, only: set[str] | None = None) -> TextTable:
    """Find the separator and the header, and parse the first chunk: every column, or `only` some."""
    if not (options.encoding or is_text(source.head)):
        raise InputError(f"{source} is not a text table: it holds binary data. Check what wrote it.")
    chunks = row_chunks(source, options.encoding)
    first = next(chunks, b"")
    lines = first.splitlines(keepends=True)[:SEARCHED_ROWS]
    texts = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", decoded(b"".join(lines)))
    if foreign := re.match(
        r"\s*(<[!?a-zA-Z]|[\[{]\s*[\"{\[]|%PDF|version https://git-lfs)", "".join(texts[:3])
    ):
        what = {"<": "a web page or XML", "%": "a PDF", "v": "a Git LFS pointer"}.get(foreign[1][0], "JSON")
        raise InputError(f"{source} is {what}, not a table. Download the data itself, or save it as CSV.")
    separator = find_separator(texts)
    check_shape(source, 0, max((text.count(separator) + 1 for text in texts if separator != " "), default=0))
    if separator == " ":
        texts = [" ".join(text.split()) + "\n" for text in texts]
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
    rows, ends = [], [0]
    with source.failing_as("table", csv.Error):
        for row in reader:
            rows.append([] if re.fullmatch(r"sep=.?", separator.join(row)) else row)
            ends.append(reader.line_num)
    header = find_header(rows, str(source), separator)
    table = TextTable(header, separator, chunks, first[sum(map(len, lines[: ends[header.first_row]])) :])
    names = [name for name in header.names if not only or plain(name) in only]
    try:
        table.head, table.ragged = (table.parse if only else table.split)(table.body, names)
    except BadRow as bad:
        raise bad.placed(source, table.first_row) from None
    return table


def _without_empty_end(chunks: Iterator[bytes], separator: str) -> Iterator[bytes]:
    """Spreadsheets pad a table with rows of separators. They are held back until a row with content comes."""
    held: list[bytes] = []
    for chunk in chunks:
        if content := len(chunk.rstrip(b' \t\r\n"' + separator.encode())):
            end = re.compile(rb"\r\n?|\n").search(chunk, content)
            cut = end.end() if end else len(chunk)
            if chunk.count(b'"', cut) % 2:  # the line end lies in a quoted cell
                cut = len(chunk)
            yield from filter(None, [*held, chunk[:cut]])
            held = [chunk[cut:]]
        else:
            held.append(chunk)
