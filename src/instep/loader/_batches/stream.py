"""One rank's batches for the rest of an epoch, as NumPy arrays, prepared one window ahead."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from instep._base.order import BlockOrder, Schedule
from instep._base.pools import GeneratorPool
from instep._ranks import world as _world
from instep.loader._batches.arrays import cut
from instep.loader._batches.budget import ROOMY_BYTES, allocator, spare_bytes
from instep.loader._batches.window_reads import Placement, WindowReads
from instep.loader._columns import Column
from instep.loader._sources.opening import Source
from instep.loader._sources.parquet import Arrays
from instep.loader._sources.reader import Reader
from instep.loader._sources.table import TableSource

log = logging.getLogger(__name__)

_REMOTE_THREADS = 3  # beyond the budget, since they mostly wait for the network

Batches = Iterator[tuple[Any, ...]]
"""Each batch has an array for every key of every column."""


@dataclass(frozen=True)
class Stream:
    source: Source
    columns: Sequence[Column]
    order: BlockOrder
    schedule: Schedule
    epoch: int
    rank: int
    threads: int
    memory: int

    def batches(self) -> Generator[tuple[Any, ...], None, None]:
        if not self.schedule.steps:
            return
        threads = self.threads + _REMOTE_THREADS * self.source.remote
        # The inner pool ends first, which cuts short the window that the outer one is waiting for.
        with GeneratorPool(1, "instep-loader") as ahead, GeneratorPool(threads, "instep-decode") as pool:
            windows = self._windows(pool)
            coming = ahead.submit(next, windows, None)
            while True:
                with _booked_as_reading():
                    ready = coming.result()
                if ready is None:
                    return
                coming = ahead.submit(next, windows, None)
                while ready:
                    yield from ready.popleft()

    def _windows(self, pool: Executor) -> Iterator[deque[Batches]]:
        schedule, size = self.schedule, self.order.window_size
        read = self._reader(pool)
        in_order = self.order.lanes == schedule.ranks == 1
        cutters = [_Cutter(column, in_order, self._allocator) for column in self.columns]
        warned = False
        for number in range(schedule.start // size, -(-schedule.batch(schedule.steps - 1).stop // size)):
            reads = WindowReads(self.order, self.epoch, number, schedule, self.rank)
            placement = pool.submit(reads.placement)
            by_column = pool.map(_Cutter.cut, cutters, read(reads), repeat(placement.result()))
            yield deque(zip(*chain(*selection), strict=True) for selection in zip(*by_column, strict=True))
            if self.memory < ROOMY_BYTES:
                self._allocator.release_unused()
                pa.default_memory_pool().release_unused()
            if not warned and (used := sum(cutter.window_bytes for cutter in cutters)) > self.memory / 2:
                warned = True
                log.warning(
                    "%d rows of %s take %d MB, too much for a budget of %d MB. "
                    "Lower window_rows or raise memory.",
                    size,
                    self.source.description,
                    used // 10**6,
                    self.memory // 10**6,
                )

    @property
    def _allocator(self) -> pa.MemoryPool:
        return allocator(self.memory)

    def _reader(self, pool: Executor) -> Callable[[WindowReads], Arrays]:
        source = self.source
        if isinstance(source, TableSource):
            return lambda reads: [source.column(column, reads.ranges) for column in self.columns]
        rows_held = self.order.window_size // (self.schedule.ranks if self.order.lanes > 1 else 1)
        spare = spare_bytes(self.memory, self.columns, rows_held, self.threads)
        reader = Reader(source, self.columns, pool, self.threads, spare, self._allocator)
        return lambda reads: reader.read(reads.ranges, reads.later, reads.stretches)


class _Cutter:
    """Turns one column's windows into batches, and keeps the start of one that the next window ends."""

    def __init__(self, column: Column, in_order: bool, allocator: pa.MemoryPool) -> None:
        self._column, self._in_order, self._allocator = column, in_order, allocator
        self._begun: list[pa.Array] = []
        self.window_bytes = 0

    def cut(self, arrays: list[pa.Array], placement: Placement) -> list[list[Iterator[Any]]]:
        taken = self._take(arrays, placement)
        finished = []
        for selection in placement.selections:
            start = placement.index[selection.rows.start] if self._in_order else selection.rows.start
            rows = taken.slice(start, len(selection.rows))
            if selection.edge:
                self._begun.append(pa.concat_arrays([rows], self._allocator))  # a slice would keep the window
                if selection.order is None:
                    continue
                rows = pa.concat_arrays(self._begun, self._allocator)
                if len(self._begun) > 1:
                    rows = pc.take(rows, selection.order, memory_pool=self._allocator)
                self._begun = []
            finished.append(cut(self._column, rows, selection.batches))
        return finished

    def _take(self, arrays: list[pa.Array], placement: Placement) -> pa.Array:
        """The rows of the index, or all if they are in order. Empties `arrays`, to free them early."""
        window = pa.concat_arrays(arrays, self._allocator) if arrays else self._column.empty()
        arrays.clear()
        self.window_bytes = window.get_total_buffer_size()
        if self._in_order:
            return window
        return pc.take(window, placement.index, boundscheck=False, memory_pool=self._allocator)


def _booked_as_reading() -> Any:
    world = _world.current()
    return (
        world.phase("read")
        if world and threading.current_thread() is threading.main_thread()
        else nullcontext()
    )
