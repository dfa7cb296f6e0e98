"""Parquet files as one run of rows, and the ways to decode a part of them."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from instep._base.errors import InputError
from instep._base.lru_cache import LruCache
from instep._base.spark_vectors import BadValue
from instep.loader._columns import Column
from instep.loader._leaves import Leaf, Nest, split
from instep.loader._sources.footers import Footer, Summary, common_leaves, reading, summarise
from instep.loader._sources.listing import File
from instep.loader._sources.pages import Chunk

_OPEN_FILES = 48  # two for each stretch of the shuffle, and some to spare

Arrays = list[list[pa.Array]]
"""For each column, its arrays in the order of the rows."""


class ParquetSource:
    """Row groups are numbered through all files, leaving out the empty ones."""

    def __init__(self, files: Sequence[File], wanted: Sequence[str] | None) -> None:
        self.remote = any(file.filesystem is not None for file in files)
        with ThreadPoolExecutor(16 if self.remote else 1) as pool:
            summaries = list(pool.map(summarise, files))
        # Writers guess the types of a file without rows, so it has no say.
        self._files = [summary for summary in summaries if any(summary.group_rows)]
        self.leaves = common_leaves(self._files or summaries[:1], wanted)
        self.with_nulls = {name for summary in self._files for name in summary.with_nulls}
        groups = [
            (file, number, rows)
            for file, summary in enumerate(self._files)
            for number, rows in enumerate(summary.group_rows)
            if rows
        ]
        self.group_file, self._group_number, group_rows = np.array(groups, np.int64).reshape(-1, 3).T
        self.group_starts = np.concatenate([[0], np.cumsum(group_rows)])
        self.rows = int(self.group_starts[-1])
        self.description = str(files[0]) + (f" and {len(files) - 1} more files" if len(files) > 1 else "")
        identity = blake2b(digest_size=8)
        for summary in self._files:
            identity.update(
                summary.digest + f"{summary.file.path.rpartition('/')[2]} {summary.file.partition}".encode()
            )
        self.fingerprint = identity.hexdigest()
        self._footers: LruCache[Footer] = LruCache(_OPEN_FILES)
        self._chunks: LruCache[Chunk] = LruCache(_OPEN_FILES * len(self.leaves))

    def head(self, leaves: list[Leaf], rows: int) -> list[list[Nest]]:
        pieces = []
        for file, summary in enumerate(self._files):
            if rows <= 0:
                break
            numbers = _stored_numbers(summary, leaves)
            take = min(rows, sum(summary.group_rows))
            rows -= take
            if not numbers:
                pieces.append([_from_folder(summary, leaf, take) for leaf in leaves])
                continue
            with reading(summary.file, "the first rows"), summary.file.open() as opened:
                reader = pq.ParquetReader()
                reader.open(
                    opened, metadata=self._footer(file).metadata, buffer_size=1 << 16, pre_buffer=False
                )
                groups = list(range(len(summary.group_rows)))
                for batch in reader.iter_batches(take, groups, column_indices=numbers, use_threads=False):
                    pieces.append(_nests(summary, leaves, numbers, batch[:take]))
                    take -= len(batch)
                    if take <= 0:
                        break
        return pieces

    def decode_groups(
        self, groups: range, columns: Sequence[Column], allocator: pa.MemoryPool | None = None
    ) -> Arrays:
        """Each column's arrays for whole row groups of one file."""
        file, own_numbers = (
            int(self.group_file[groups.start]),
            self._group_number[groups.start : groups.stop].tolist(),
        )
        summary = self._files[file]
        leaves = [leaf for column in columns for leaf in column.leaves]
        numbers = _stored_numbers(summary, leaves)
        rows = range(*self.group_starts[[groups.start, groups.stop]].tolist())
        place = f"row group {own_numbers[0]}" + (f" to {own_numbers[-1]}" if len(groups) > 1 else "")
        with reading(summary.file, place), summary.file.open(allocator) as opened:
            reader = pq.ParquetReader(allocator)
            metadata = self._footer(file).metadata
            reader.open(opened, metadata=metadata, pre_buffer=self.remote, page_checksum_verification=True)
            table = reader.read_row_groups(own_numbers, column_indices=numbers, use_threads=False)
            if table.num_rows != len(rows):
                raise ValueError(f"it holds {table.num_rows} rows, and the footer says {len(rows)}")
            batches = table.to_batches() if numbers else [table]
        arrays: Arrays = [[] for _ in columns]
        start = rows.start
        for batch in batches:
            nests = iter(_nests(summary, leaves, numbers, batch))
            for column, built in zip(columns, arrays, strict=True):
                built.append(self._build(file, start, column, [next(nests) for _ in column.leaves]))
            start += len(batch)
        return arrays

    def decode_pages(
        self, group: int, rows: range, columns: Sequence[Column], allocator: pa.MemoryPool | None = None
    ) -> Arrays:
        """Each column's arrays for rows that lie in one row group."""
        file = int(self.group_file[group])
        summary = self._files[file]
        self._footer(file)  # the pages' places are remembered across epochs, and hold only while it does
        place = f"row group {self._group_number[group]}"
        with reading(summary.file, place), summary.file.open(allocator) as opened:
            return [
                [
                    self._build(
                        file, rows.start, column, list(self._seek(opened, group, rows, column, allocator))
                    )
                ]
                for column in columns
            ]

    def _seek(
        self, opened: Any, group: int, span: range, column: Column, allocator: pa.MemoryPool | None
    ) -> Iterator[Nest]:
        summary, first = self._files[self.group_file[group]], int(self.group_starts[group])
        for leaf in column.leaves:
            if leaf.name in summary.stored:
                chunk = self._chunks.get((group, leaf.name), self._index, opened, group, leaf.name)
                yield split(chunk.read(opened, range(span.start - first, span.stop - first), allocator))[0]
            else:
                yield _from_folder(summary, leaf, len(span))

    def _index(self, opened: Any, group: int, name: str) -> Chunk:
        file = int(self.group_file[group])
        footer, (number, leaf) = self._footer(file), self._files[file].stored[name]
        list_size = math.prod(size or 0 for size in leaf.lists)
        read_ahead = 1 << 20 if self.remote else 256
        schema = footer.leaf_schemas[number]
        return Chunk(
            opened, footer.metadata, int(self._group_number[group]), number, schema, list_size, read_ahead
        )

    def _footer(self, file: int) -> Footer:
        summary = self._files[file]
        footer = self._footers.get(file, Footer, summary.file)
        if footer.digest != summary.digest:
            raise summary.file.changed()
        return footer

    def forget_footers(self) -> None:
        """So that a file that was replaced between epochs is noticed."""
        self._footers = LruCache(_OPEN_FILES)

    def _build(self, file: int, start: int, column: Column, nests: list[Nest]) -> pa.Array:
        try:
            return column.build(nests)
        except BadValue as bad:
            row = start + bad.row - self.group_starts[np.searchsorted(self.group_file, file)]
            raise InputError(
                f"{self._files[file].file}, row {row} (from 0): column {column.name!r} {bad}"
            ) from None


def _stored_numbers(summary: Summary, leaves: list[Leaf]) -> list[int]:
    return sorted(summary.stored[leaf.name][0] for leaf in leaves if leaf.name in summary.stored)


def _nests(summary: Summary, leaves: list[Leaf], numbers: list[int], batch: Any) -> list[Nest]:
    found = dict(zip(numbers, (nest for array in batch.columns for nest in split(array)), strict=True))
    return [
        found[summary.stored[leaf.name][0]]
        if leaf.name in summary.stored
        else _from_folder(summary, leaf, len(batch))
        for leaf in leaves
    ]


def _from_folder(summary: Summary, leaf: Leaf, rows: int) -> Nest:
    return Nest((), pa.repeat(summary.file.partition[leaf.name], rows))
