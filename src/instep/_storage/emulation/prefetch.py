"""One rank's reader threads for one epoch. They run a bounded distance ahead of the accelerator."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from time import perf_counter

from instep._base.host.machine import seconds_without_core
from instep._base.order import Order, share
from instep._storage.emulation.accelerator import Accelerator
from instep._storage.formats import load_format
from instep._storage.stores.errors import explained
from instep._storage.stores.file_names import Names
from instep._storage.stores.reader import Damaged, Reader
from instep._storage.workloads.parameters import Workload

_FILES_AT_ONCE = 4096
_LOOK_EVERY_SECONDS = 0.25

Piece = tuple[int, range]  # a file's number, and the samples to take from it


def pieces(workload: Workload, epoch: int, rank: int, ranks: int) -> Iterator[Piece]:
    """Shuffle the files, lay their samples end to end, and take this rank's share of that row.

    Shares differ by one sample at most, however the files divide; only a share's two ends split a file.
    """
    per_file = workload.num_samples_per_file
    mine = share(range(workload.samples), rank, ranks)
    order = Order(workload.num_files_train, batch_size=1, seed=workload.seed)
    positions = range(mine.start // per_file, -(-mine.stop // per_file)) if mine else range(0)
    for done in range(0, len(positions), _FILES_AT_ONCE):
        block = positions[done : done + _FILES_AT_ONCE]
        for position, number in zip(block, order.samples(epoch, block).tolist(), strict=True):
            first = position * per_file
            yield number, range(max(0, mine.start - first), min(per_file, mine.stop - first))


class _Stopped(Exception):
    """The epoch is over, for better or worse."""


class Prefetcher:
    """Reads are delivered in the order in which they began, as a real loader's are, so a slow one is felt.

    Each turn of reading takes a ticket. A thread gets one only while there is room ahead of the accelerator.
    """

    def __init__(
        self,
        workload: Workload,
        names: Names,
        sources: list[Reader],
        work: Iterator[Piece],
        *,
        on_progress: Callable[[], None],
        patience: float,
        span: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.delivered = 0
        self.busy_seconds = 0.0  # these three are summed over the threads
        self.cpu_seconds = 0.0
        self.runnable_seconds = 0.0
        self._workload, self._names, self._sources, self._work = workload, names, sources, work
        self._on_progress, self._patience, self._span = on_progress, patience, span
        self._format = load_format(workload.format)
        self._preprocessors = {source: Accelerator(workload.preprocess_time) for source in sources}
        self._lock = threading.Lock()
        self._has_room, self._has_data = threading.Condition(self._lock), threading.Condition(self._lock)
        self._room = workload.batches_ahead * workload.batch_size
        self._needed = 0
        self._issued = self._next_due = 0
        self._in_flight: dict[int, Reader] = {}
        self._finished_early: dict[int, int] = {}
        self._failure: BaseException | None = None
        self._stopped = False
        self._threads = [
            threading.Thread(target=self._run, args=(source,), name=f"reader-{number}", daemon=True)
            for number, source in enumerate(sources)
        ]

    def __enter__(self) -> "Prefetcher":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, failed: object, *details: object) -> None:
        with self._lock:
            self._stopped = True
            self._has_room.notify_all()
        if not failed:  # otherwise one may be stuck in a read
            for thread in self._threads:
                thread.join()

    def take(self, count: int) -> None:
        """Wait until the next `count` samples have been read."""
        with self._lock:
            self._needed += count
            if self.delivered < self._needed:
                self._wait_for_data()
            self._room += count
            self._has_room.notify(count)

    def _wait_for_data(self) -> None:
        work_seen, last_progress = -1, perf_counter()
        while self.delivered < self._needed:
            if self._failure:
                raise self._failure
            if self._has_data.wait(_LOOK_EVERY_SECONDS):
                continue
            work_now = sum(source.bytes_read for source in self._sources) + self._sources[0].store.retries
            if work_now != work_seen:
                work_seen, last_progress = work_now, perf_counter()
                self._on_progress()
            elif perf_counter() - last_progress > self._patience and self._next_due in self._in_flight:
                source = self._in_flight[self._next_due]
                raise TimeoutError(
                    f"{source.store.locate(source.name)} has given no byte for {self._patience:.3g} s. "
                    "Check the storage, or raise --stall-timeout."
                )

    def _run(self, source: Reader) -> None:
        try:
            while self._read_piece(source):
                pass
        except _Stopped:
            pass
        except BaseException as error:
            failure = error
            if isinstance(error, Damaged | OSError):
                failure = explained(error, source.store.locate(source.name), "read")
            with self._lock:
                self._failure = self._failure or failure
                self._has_data.notify()
        runnable = seconds_without_core("thread-self")
        with self._lock:
            self.cpu_seconds += time.thread_time()
            self.runnable_seconds += runnable

    def _read_piece(self, source: Reader) -> bool:
        with self._lock:
            self._wait_for_room()
            piece = next(self._work, None)
            if piece is None:
                self._has_room.notify()  # a thread in the middle of a file may need the turn
                return False
            ticket = self._issue(source)
        left = len(piece[1])
        with closing(self._turns(source, *piece)) as turns:
            while left:
                began = perf_counter()
                with self._span():
                    count = next(turns)
                left -= count
                seconds = perf_counter() - began
                with self._lock:
                    self.busy_seconds += seconds
                    self._finish(ticket, count)
                    if left:
                        self._wait_for_room()
                        ticket = self._issue(source)
        return True

    def _turns(self, source: Reader, number: int, wanted: range) -> Generator[int, None, None]:
        with source.open(self._names[number]):
            for count in self._format.read(source, wanted, self._workload.num_samples_per_file):
                if self._workload.preprocess_time:
                    for _ in range(count):
                        self._preprocessors[source].compute()
                yield count
        raise Damaged("holds too few samples")

    def _wait_for_room(self) -> None:
        while self._room < 1:
            if self._stopped:
                raise _Stopped
            self._has_room.wait()
        if self._stopped:
            raise _Stopped

    def _issue(self, source: Reader) -> int:
        self._room -= 1
        self._issued += 1
        self._in_flight[self._issued - 1] = source
        return self._issued - 1

    def _finish(self, ticket: int, count: int) -> None:
        self._room -= count - 1
        del self._in_flight[ticket]
        self._finished_early[ticket] = count
        was_short = self.delivered < self._needed
        while self._next_due in self._finished_early:
            self.delivered += self._finished_early.pop(self._next_due)
            self._next_due += 1
        if was_short and self.delivered >= self._needed:
            self._has_data.notify()
