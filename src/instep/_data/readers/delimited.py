"""CSV and its kin.

Arrow parses each chunk. One that it cannot, because a row is ragged, goes through Python's csv module.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice

import pyarrow as pa
import pyarrow.csv as arrow_csv

from instep._base.errors import InputError
from instep._data.arrow_numpy import from_texts
from instep._data.limits import check_shape
from instep._data.names import plain
from instep._data.options import ReadOptions
from instep._data.parts import Part
from instep._data.sources import Source
from instep._data.tables.conversion import NO_ROW, BadRow, Cells, Chunk, cells_of, table_part
from instep._data.tables.header import SEARCHED_ROWS, find_header, kind_of
from instep._data.tables.roles import Roles
from instep._data.tables.text import decoded, is_text, row_chunks

KIND = "table"
_SUFFIXES = (".csv", ".tsv", ".psv", ".tab", ".txt", ".dat", ".data")
_LINE_END = re.compile(rb"\r\n?|\n")
_NULLS = ["NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "#N/A", "?"]


def recognises(source: Source) -> bool:
    return source.suffix in _SUFFIXES or (source.folder is None and is_text(source.head))


def parts(source: Source, options: ReadOptions) -> Iterator[Part]:
    table = open_table(source, options)

    def chunks(roles: Roles) -> Iterator[Chunk]:
        rest = table.rest
        if roles.time:
            yield lambda: (table.head, table.notes_in_head)
        else:
            rest = _without_empty_end(chain([table.body], rest), table.separator)
        yield from (partial(table.parse, chunk, roles.needed, roles) for chunk in rest)

    name = str(source.plain_path.with_suffix(""))
    part = table_part(
        table.head, chunks, str(source), name, options, first_row=table.first_row, separator=table.separator
    )
    part.notes += table.notes
    yield part


@dataclass
class TextTable:
    names: list[str]
    separator: str  # a space stands for any run of spaces and tabs
    padded_quotes: bool  # a space comes before an opening quote, which Arrow then takes for text
    first_row: int
    rest: Iterator[bytes]
    notes: list[str]
    head: Cells = field(default_factory=dict)
    notes_in_head: int = 0
    body: bytes = b""  # the text of `head`

    def parse(self, chunk: bytes, names: list[str], roles: Roles | None = None) -> tuple[Cells, int]:
        """These columns as text, or as floats where `roles` expects them and all are plainly written."""
        if self.separator == " ":
            chunk = re.sub(rb"(?m)^ | (?=\r|$)", b"", re.sub(rb"[ \t]+", b" ", chunk))
        quoted = b'"' in chunk
        plain_rows = chunk and not (quoted and (self.padded_quotes or chunk.count(b'"') % 2))
        if plain_rows and roles:
            with suppress(pa.ArrowInvalid):
                return self._by_arrow(chunk, names, roles, quoted), 0
        filler = NO_ROW if roles and not roles.time else ""
        if filler:
            chunk = self._with_blank_lines_marked(chunk)
        if plain_rows:
            with suppress(pa.ArrowInvalid):
                return self._by_arrow(chunk, names, None, quoted), 0
        return self._by_python(decoded(chunk), names, filler)

    def _with_blank_lines_marked(self, chunk: bytes) -> bytes:
        spaces = b" \r\n" if self.separator == "\t" else b" \t\r\n"
        mark = (self.separator.join([NO_ROW] * len(self.names)) + "\n").encode()
        return b"".join(line if line.strip(spaces) else mark for line in chunk.splitlines(keepends=True))

    def _by_arrow(self, chunk: bytes, names: list[str], roles: Roles | None, quoted: bool) -> Cells:
        types = dict.fromkeys(names, pa.string())
        styles = roles.signals if roles else {}
        decimal = "," if any(style.decimal == "," for style in styles.values()) else "."
        types |= {name: pa.float64() for name, style in styles.items() if (style.decimal or ".") == decimal}
        # With no time column, only the text can tell a blank row from a row of missing values.
        nulls = _NULLS + [""] * bool(roles and roles.time)
        table = arrow_csv.read_csv(
            pa.BufferReader(chunk),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(chunk) + 1, column_names=self.names),
            arrow_csv.ParseOptions(
                delimiter=self.separator, newlines_in_values=quoted, ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(
                column_types=types, include_columns=names, null_values=nulls, decimal_point=decimal
            ),
        )
        return cells_of(table)

    def _by_python(self, text: str, names: list[str], filler: str) -> tuple[Cells, int]:
        width, notes = len(self.names), 0
        rows: list[list[str]] = []
        unclosed = "a quote opens a cell and is never closed. Close it, or check that the file is whole."
        try:
            for row in _rows(text, self.separator):
                if len(row) < width or "".join(row[width:]).strip():
                    note = "".join(row).strip(" \t\0\x1a")
                    if (
                        note
                        and not note.startswith(("#", "```"))
                        and {"number", "date"} & {*map(kind_of, row)}
                    ) or note[:1].isdigit():
                        few = (
                            "Check that the file is whole"
                            if len(row) < width
                            else "Quote cells that hold the separator"
                        )
                        raise BadRow(
                            len(rows), f"it has {len(row)} cells, and the header has {width}. {few}."
                        )
                    row, notes = [filler] * width, notes + bool(note)
                rows.append(row)
        except csv.Error:
            raise BadRow(len(rows), unclosed) from None
        if rows and text.count('"') % 2 and any("\n" in cell for cell in rows[-1]):
            raise BadRow(len(rows) - 1, unclosed)
        places = {name: place for place, name in enumerate(self.names)}
        return {name: from_texts([row[places[name]] for row in rows]) for name in names}, notes


def open_table(source: Source, options: ReadOptions, only: set[str] | None = None) -> TextTable:
    """Find the separator and the header, and parse the first chunk: every column, or `only` some."""
    if not (options.encoding or is_text(source.head)):
        raise InputError(f"{source} is not a text table: it holds binary data. Check what wrote it.")
    chunks = row_chunks(source, options.encoding)
    first = next(chunks, b"")
    lines = first.splitlines(keepends=True)[:SEARCHED_ROWS]
    texts = [decoded(line) for line in lines]
    if foreign := re.match(
        r"\s*(<[!?a-zA-Z]|[\[{]\s*[\"{\[]|%PDF|version https://git-lfs)", "".join(texts[:3])
    ):
        what = {"<": "a web page or XML", "%": "a PDF", "v": "a Git LFS pointer"}.get(foreign[1][0], "JSON")
        raise InputError(f"{source} is {what}, not a table. Download the data itself, or save it as CSV.")
    separator = _find_separator(texts)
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
    padded = separator != " " and any(f'{separator} "' in text for text in texts)
    table = TextTable(header.names, separator, padded, header.first_row + 1, chunks, header.notes)
    table.body = first[sum(map(len, lines[: ends[header.first_row]])) :]
    try:
        table.head, table.notes_in_head = table.parse(
            table.body, [n for n in table.names if not only or plain(n) in only]
        )
    except BadRow as bad:
        raise InputError(f"{source}, row {table.first_row + bad.args[0]}: {bad.args[1]}") from None
    return table


def _without_empty_end(chunks: Iterator[bytes], separator: str) -> Iterator[bytes]:
    """Spreadsheets pad a table with rows of separators. They are held back until a row with content comes."""
    held: list[bytes] = []
    for chunk in chunks:
        if content := len(chunk.rstrip(b' \t\r\n"' + separator.encode())):
            end = _LINE_END.search(chunk, content)
            cut = end.end() if end else len(chunk)
            if chunk.count(b'"', cut) % 2:  # the line end lies in a quoted cell
                cut = len(chunk)
            yield from filter(None, [*held, chunk[:cut]])
            held = [chunk[cut:]]
        else:
            held.append(chunk)


def _rows(text: str, separator: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)


def _find_separator(lines: list[str]) -> str:
    """The one that leaves the largest share of cells that are numbers or dates."""
    lines = [line for line in lines if line.strip()]
    if lines and (named := re.fullmatch(r'"?sep=([^\w"\n])"?\s*', lines[0], re.ASCII)) and named[1].isascii():
        return named[1]
    body = [line for line in lines if re.search(r"\d", line) and not line.startswith("#")] or lines
    body = body[len(body) // 2 :]
    body = body[:: max(1, len(body) // 8)]
    shares = {}
    for separator in "\t;|,":
        with suppress(csv.Error):
            rows = [next(_rows(line, separator)) for line in body if separator in line]
            if 2 * sum(len(row) > 1 for row in rows) > len(body):
                kinds = Counter(kind_of(cell) for row in rows for cell in islice(row, 20))
                shares[separator] = 1 - kinds["text"] / kinds.total()
    one_name = len(lines) > 1 and "," not in lines[0] and kind_of(lines[0]) == "text"
    if list(shares) == [","] and one_name and all(kind_of(line) == "number" for line in [lines[1], *body]):
        return ";"  # one column, with decimal commas
    if shares:
        return max(shares, key=shares.__getitem__)
    spaced = sum(len(line.split()) > 1 and kind_of(line) != "number" for line in body)
    return " " if 2 * spaced > len(body) else ";"
