"""Read a few rows from the middle of a row group, without decoding what comes before them.

pyarrow cannot do this: its readers start only at the head of a row group, and it exposes neither page offsets
nor a way to skip rows. With it alone, each of a shuffle's stretches and each rank would decode a large row
group from its start, and hold a reader open for every column.

A column chunk is a chain of pages that each decode alone, given the dictionary. So only the pages' headers
are parsed here. The wanted pages are put into a small Parquet file in memory, and pyarrow decodes that.
"""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from instep.loader._sources.thrift import BINARY, I32, I64, LIST, STRUCT, Cursor, struct

_DATA_V1, _DICTIONARY, _DATA_V2 = 0, 2, 3
_DICTIONARY_ENCODINGS = (2, 8)
_CODECS = {"UNCOMPRESSED": 0, "SNAPPY": 1, "GZIP": 2, "LZO": 3, "BROTLI": 4, "ZSTD": 6}
_ANY_LZ4 = 5  # Arrow's reader for Hadoop's framing falls back to raw LZ4
_STREAM_ROWS = 1 << 16


@dataclass(frozen=True)
class LeafSchema:
    """The schema of a file that has only one of the original's leaves."""

    elements: tuple[bytes, ...]
    physical_type: int


def leaf_schemas(footer: bytes) -> list[LeafSchema]:
    """Groups keep their repetition and lose their annotations, which may not hold for a single child."""
    cursor = Cursor(footer, len(b"PAR1"))
    while (kind := cursor.byte() & 15) != LIST:
        cursor.value(kind)
    count, _ = cursor.list_head()
    leaves = []
    ancestors: list[bytes] = []
    children_left: list[int] = []
    for _ in range(count):
        start = cursor.at
        element = cursor.struct()
        if children_left:
            children_left[-1] -= 1
        if 1 in element and not element.get(5):
            leaves.append(LeafSchema((*ancestors, footer[start : cursor.at]), element[1]))
        else:
            ancestors.append(struct((3, I32, element.get(3, 0)), (4, BINARY, b"group"), (5, I32, 1)))
            children_left.append(element.get(5, 0))
        while children_left and not children_left[-1]:
            ancestors.pop()
            children_left.pop()
    return leaves


@dataclass(frozen=True, slots=True)
class _Page:
    start: int
    stop: int
    values: int = 0
    rows: int | None = None  # as its header has them, if it begins with a row
    uses_dictionary: bool = False


class Chunk:
    """The pages of one leaf in one row group."""

    def __init__(
        self,
        file: Any,
        metadata: Any,
        group: int,
        leaf: int,
        schema: LeafSchema,
        list_size: int,
        read_ahead: int,
    ) -> None:
        chunk, column = metadata.row_group(group).column(leaf), metadata.schema.column(leaf)
        self._schema = schema
        self._codec = _CODECS.get(chunk.compression, _ANY_LZ4)
        self._writer = (metadata.created_by or "").encode()  # Arrow makes up for some old writers' faults
        self._dictionary, self._pages = _walk(file, chunk, column.max_repetition_level, read_ahead)
        rows, announced = metadata.row_group(group).num_rows, [page.rows for page in self._pages]
        # In lists, a row may run on from one page into the next. Version 2 pages are meant to hold whole
        # rows and to count them, but pyarrow 11 and older split rows, and count values.
        counted = None not in announced and sum(filter(None, announced)) == rows
        self._runs_on = column.max_repetition_level > 0 and not counted
        self._lead = _lead_page(column, chunk.compression) if self._runs_on else b""
        if not self._runs_on:
            counts = (page.rows or 0 if column.max_repetition_level else page.values for page in self._pages)
            self._rows_before = [0, *accumulate(counts)]
        elif chunk.num_values == rows * list_size:
            values_before = [0, *accumulate(page.values for page in self._pages)]
            self._rows_before = [-(-values // list_size) for values in values_before]
        else:
            counts = (len(self._open(file, [page], page.values).read_column(0)) - 1 for page in self._pages)
            self._rows_before = [0, *accumulate(counts)]
        if self._rows_before[-1] != rows:
            raise ValueError(f"its pages hold {self._rows_before[-1]} rows, and the footer says {rows}")

    def read(self, file: Any, rows: range, allocator: pa.MemoryPool | None) -> pa.Array:
        first = bisect_right(self._rows_before, rows.start) - 1
        stop = min(bisect_right(self._rows_before, rows.stop - 1 + self._runs_on), len(self._pages))
        held = self._rows_before[stop] - self._rows_before[first]
        skip = rows.start - self._rows_before[first] + self._runs_on
        reader = self._open(file, self._pages[first:stop], held, allocator)
        if held <= len(rows) + 2 * _STREAM_ROWS:
            chunks = reader.read_column(0).slice(skip, len(rows)).chunks
            # A slice would keep all the pages' rows alive.
            return (
                chunks[0]
                if len(chunks) == 1 and held < 1.1 * len(rows)
                else pa.concat_arrays(chunks, allocator)
            )
        chunks, left = [], len(rows)
        for batch in reader.iter_batches(_STREAM_ROWS, [0], use_threads=False):
            if skip < len(batch):
                chunks.append(batch.column(0).slice(skip, left))
                left -= len(chunks[-1])
            skip = max(0, skip - len(batch))
            if not left:
                break
        return pa.concat_arrays(chunks, allocator)

    def _open(self, file: Any, pages: list[_Page], rows: int, allocator: pa.MemoryPool | None = None) -> Any:
        needs_dictionary = self._dictionary and any(page.uses_dictionary for page in pages)
        dictionary = self._dictionary if self._dictionary and needs_dictionary else _Page(0, 0)
        spans = [range(dictionary.start, dictionary.stop), range(pages[0].start, pages[-1].stop)]
        size = len(spans[0]) + len(self._lead) + len(spans[1])
        footer = self._footer(size, sum(page.values for page in pages) + self._runs_on, rows + self._runs_on)
        parts = [b"PAR1", spans[0], self._lead, spans[1], footer, len(footer).to_bytes(4, "little"), b"PAR1"]
        # Not Arrow's: glibc does not use an aligned block again for the next of its size, so the heap grows.
        buffer = pa.py_buffer(np.empty(sum(map(len, parts)), np.uint8))
        view, at = memoryview(buffer).cast("B"), 0
        for part in parts:
            if isinstance(part, bytes):
                view[at : at + len(part)] = part
            elif isinstance(part, range) and part:
                file.seek(part.start)
                if file.readinto(view[at : at + len(part)]) < len(part):
                    raise ValueError("a page runs past the end of the file")
            at += len(part)
        reader = pq.ParquetReader(allocator)
        reader.open(pa.BufferReader(buffer), page_checksum_verification=True)
        return reader

    def _footer(self, size: int, values: int, rows: int) -> bytes:
        column = struct(
            (1, I32, self._schema.physical_type),
            (2, LIST, (I32, [])),  # encodings
            (3, LIST, (BINARY, [])),  # path
            (4, I32, self._codec),
            (5, I64, values),
            (6, I64, size),
            (7, I64, size),
            (9, I64, 4),  # where the pages start
        )
        chunk = struct((2, I64, 4), (3, STRUCT, column))
        group = struct((1, LIST, (STRUCT, [chunk])), (2, I64, size), (3, I64, rows))
        return struct(
            (1, I32, 1),
            (2, LIST, (STRUCT, self._schema.elements)),
            (3, I64, rows),
            (4, LIST, (STRUCT, [group])),
            (6, BINARY, self._writer),
        )


def _lead_page(column: Any, compression: str) -> bytes:
    """A page with one dummy row, which takes up the end of a row that began in an earlier page."""
    levels = bytes([2, 0, 2, column.max_definition_level])  # repetition and definition, as runs of one
    value = bytes(max(16, column.length))
    codec = "lz4_raw" if compression not in _CODECS else compression.lower()
    stored = value if codec == "uncompressed" else pa.compress(value, codec, asbytes=True)
    header = struct((1, I32, 1), (2, I32, 0), (3, I32, 1), (4, I32, 0), (5, I32, 2), (6, I32, 2))
    sizes = (2, I32, len(levels + value)), (3, I32, len(levels + stored))
    return struct((1, I32, _DATA_V2), *sizes, (8, STRUCT, header)) + levels + stored


def _walk(file: Any, chunk: Any, depth: int, read_ahead: int) -> tuple[_Page | None, list[_Page]]:
    """The dictionary page and the data pages, from their headers alone."""
    at = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < at:
        at = chunk.dictionary_page_offset
    dictionary, pages, values_left = None, [], chunk.num_values
    block, block_start = b"", at
    while values_left > 0:
        cursor = Cursor(block, at - block_start)
        try:
            header = cursor.struct()
            body = block_start + cursor.at
            splits_a_row = depth and header[1] == _DATA_V2 and header[8][1] and _first_level(cursor, depth)
        except IndexError:
            had = max(0, block_start + len(block) - at)
            block, block_start = file.read_at(max(read_ahead, 4 * had), at), at
            if len(block) <= had or had > 1 << 24:
                raise ValueError("a page header does not end") from None
            continue
        if header[3] < 0:
            raise ValueError("a page has a negative size")
        start, at = at, body + header[3]
        if header[1] == _DICTIONARY:
            dictionary = _Page(start, at)
        elif header[1] in (_DATA_V1, _DATA_V2):
            old = header[1] == _DATA_V1
            about = header[5 if old else 8]
            uses_dictionary = about[2 if old else 4] in _DICTIONARY_ENCODINGS
            rows = None if old or splits_a_row else about[3]
            pages.append(_Page(start, at, about[1], rows, uses_dictionary))
            values_left -= about[1]
    return dictionary, pages


def _first_level(cursor: Cursor, depth: int) -> int:
    """Version 2 pages begin with repetition levels, never compressed: a run's length, then its low bits."""
    cursor.varint()
    return cursor.byte() & ((1 << depth.bit_length()) - 1)
