"""Decode ranges of rows, choosing for each row group the cheapest way that fits in memory."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from instep.loader._columns import Column
from instep.loader._sources.parquet import Arrays, ParquetSource

# Finding and repacking a column's pages costs about as much as decoding this many values.
_SEEK_ROWS = 70_000


@dataclass(eq=False)
class _Segment:
    """Consecutive rows that are decoded in one go. `decode` gives them for some of the columns."""

    rows: range
    decode: Callable[[Sequence[Column], pa.MemoryPool], Arrays]
    columns: list[pa.ChunkedArray] = field(default_factory=list)

    def cut(self, rows: range) -> list[pa.ChunkedArray]:
        if rows == self.rows:
            return self.columns
        return [column.slice(rows.start - self.rows.start, len(rows)) for column in self.columns]


class Reader:
    """Reads one window after another, and holds what it decoded beyond a window for those to come."""

    def __init__(
        self,
        source: ParquetSource,
        columns: Sequence[Column],
        pool: Executor,
        threads: int,
        spare_bytes: float,
        allocator: pa.MemoryPool,
    ) -> None:
        source.forget_footers()
        self._source, self._columns, self._pool, self._threads = source, columns, pool, threads
        self._allocator = allocator
        spare_rows = spare_bytes / max(1.0, sum(column.row_bytes for column in columns))
        self._hold_rows = int(spare_rows * 0.8)
        self._scratch_rows = spare_rows * 0.1 / threads
        self._held: list[_Segment] = []

    def read(self, ranges: Sequence[range], later: Sequence[range], stretches: int) -> Arrays:
        """`later` is what the epoch will still read, from `stretches` places side by side."""
        pieces, missing = self._from_held(_merged(ranges), later)
        in_use = {segment for _, segment in pieces}
        planned = list(self._plan(missing, later, self._hold_rows // max(1, stretches), in_use))
        self._decode(list(dict.fromkeys(segment for _, segment in planned)))
        pieces = sorted(pieces + planned, key=lambda piece: piece[0].start)
        arrays: Arrays = [[] for _ in self._columns]
        for rows in ranges:
            for span, segment in pieces:
                if common := _common(span, rows):
                    for found, column in zip(arrays, segment.cut(common), strict=True):
                        found += column.chunks
        self._held = [segment for segment in self._held if _overlap(segment.rows, later)]
        return arrays

    def _from_held(
        self, wanted: list[range], later: Sequence[range]
    ) -> tuple[list[tuple[range, _Segment]], list[range]]:
        pieces = []
        for segment in list(self._held):
            spans = [span for rows in wanted if (span := _common(rows, segment.rows))]
            if not spans:
                continue
            around = range(segment.rows.start), range(segment.rows.stop, self._source.rows)
            wanted = [rest for rows in wanted for side in around if (rest := _common(rows, side))]
            if _overlap(segment.rows, later):
                pieces += [(span, segment) for span in spans]
                continue
            # Its last rows are copied out, so that it is gone before its successor is decoded.
            self._held.remove(segment)
            for span in spans:
                copies = [
                    pa.chunked_array([pa.concat_arrays(column.chunks, self._allocator)])
                    for column in segment.cut(span)
                ]
                pieces.append((span, _Segment(span, segment.decode, copies)))
        return pieces, wanted

    def _plan(
        self, missing: list[range], later: Sequence[range], fair_rows: int, in_use: set[_Segment]
    ) -> Iterator[tuple[range, _Segment]]:
        source = self._source
        whole, partly = self._by_group(missing)
        for run in whole:
            rows = range(self._rows(run.start).start, self._rows(run.stop - 1).stop)
            yield rows, _Segment(rows, partial(source.decode_groups, run))
        for group, spans in partly.items():
            own, everything = self._rows(group), partial(source.decode_groups, range(group, group + 1))
            wanted_later = _overlap(own, later)
            little_waste = len(own) - sum(map(len, spans)) - wanted_later <= _SEEK_ROWS
            segment = _Segment(own, everything)
            if (
                little_waste
                and len(own) <= max(fair_rows, self._scratch_rows)
                and self._hold(segment, in_use)
            ):
                yield from ((span, segment) for span in spans)
                continue
            for span in spans:
                reach = _common(own, range(span.start, span.start + fair_rows))
                ahead = [part.stop for rows in later if (part := _common(rows, reach))]
                rows = range(span.start, max([span.stop, *ahead]))
                segment = _Segment(rows, partial(source.decode_pages, group, rows))
                if rows == span or not self._hold(segment, in_use):
                    segment = _Segment(span, partial(source.decode_pages, group, span))
                yield span, segment

    def _by_group(self, missing: list[range]) -> tuple[list[range], dict[int, list[range]]]:
        """Runs of whole row groups, and the spans wanted of the other groups."""
        files, starts = self._source.group_file, self._source.group_starts
        whole: list[range] = []
        partly: dict[int, list[range]] = {}
        for rows in missing:
            first, last = (np.searchsorted(starts, [rows.start, rows.stop - 1], side="right") - 1).tolist()
            for group in range(first, last + 1):
                own = self._rows(group)
                follows = whole and whole[-1].stop == group and files[group - 1] == files[group]
                if _common(own, rows) != own:
                    partly.setdefault(group, []).append(_common(own, rows))
                elif follows and own.stop - starts[whole[-1].start] <= min(self._scratch_rows, _SEEK_ROWS):
                    whole[-1] = range(whole[-1].start, group + 1)
                else:
                    whole.append(range(group, group + 1))
        return whole, partly

    def _hold(self, segment: _Segment, in_use: set[_Segment]) -> bool:
        """Make room for the segment, if need be at the cost of those that this window does not use."""
        if len(segment.rows) + sum(len(held.rows) for held in self._held if held in in_use) > self._hold_rows:
            return False
        while len(segment.rows) + sum(len(held.rows) for held in self._held) > self._hold_rows:
            self._held.remove(next(held for held in self._held if held not in in_use))
        self._held.append(segment)
        in_use.add(segment)
        return True

    def _decode(self, segments: list[_Segment]) -> None:
        """With few segments, their columns are divided too, so that every thread has work to the end."""
        jobs_each = -(-4 * self._threads // max(1, len(segments))) if self._threads > 1 else 1
        parts = min(len(self._columns), jobs_each)
        jobs = [
            (segment, part, self._pool.submit(segment.decode, self._columns[part::parts], self._allocator))
            for segment in segments
            for part in range(parts)
        ]
        for segment, part, job in jobs:
            segment.columns = segment.columns or [None] * len(self._columns)
            segment.columns[part::parts] = [pa.chunked_array(arrays) for arrays in job.result()]

    def _rows(self, group: int) -> range:
        return range(*self._source.group_starts[group : group + 2].tolist())


def _merged(ranges: Sequence[range]) -> list[range]:
    merged: list[range] = []
    for rows in sorted(ranges, key=lambda rows: rows.start):
        joins = merged and merged[-1].stop == rows.start
        merged.append(range(merged.pop().start, rows.stop) if joins else rows)
    return merged


def _common(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _overlap(rows: range, ranges: Sequence[range]) -> int:
    return sum(len(_common(rows, other)) for other in ranges)
