"""A file seen through one reusable buffer. Every byte that a format asks for passes through it, timed."""

import io
import mmap
from collections.abc import Callable, Iterator
from time import perf_counter_ns
from typing import Any

from instep._storage.stores.contract import Handle, Store
from instep._storage.stores.latency import MOST_UNCOUNTED, Latencies

PAGE = 4096  # direct I/O wants offsets, lengths and addresses in whole blocks

Checksum = Callable[[memoryview, int], int]


class Damaged(Exception):
    """A file is not what its format promises. The message completes "FILE ..."."""


class Corrupt(Damaged):
    """A checksum fails, so the bytes have changed, whatever the parameters are."""


class Reader:
    """One thread's reader, moved from file to file by `open`.

    A sample is never held whole: the buffer stays in the CPU's cache for the checksum, and a rank's memory
    does not depend on the size of its samples.
    """

    _handle: Handle

    def __init__(self, store: Store, transfer_size: int = 0, *, verify: bool = True) -> None:
        self.store = store
        self.verify = verify
        self.transfer_size = -(-(transfer_size or store.transfer_size) // PAGE) * PAGE
        self.name = ""
        self.size = 0
        self.bytes_read = 0
        self.read_latencies, self.open_latencies = Latencies(), Latencies()
        self._buffer = _aligned_buffer(self.transfer_size)
        self._start = self._stop = 0  # the part of the file that the buffer holds

    def open(self, name: str) -> "Reader":
        self.name = name
        began = perf_counter_ns()
        self._handle = self.store.open(name)
        self.open_latencies.recent.append(perf_counter_ns() - began)
        self.open_latencies.tidy()
        self.size = self._handle.size
        self._start = self._stop = 0
        return self

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *exception: object) -> None:
        self._handle.close()

    def view(self, start: int, stop: int, until: int = 0) -> memoryview:
        """The first bytes of start:stop, valid until the next call. It may read ahead to `until`."""
        if stop > self.size:
            raise Damaged(f"is cut short: it has {self.size:,} bytes, and needs at least {stop:,}")
        if not self._start <= start < self._stop:
            self._fill(start, stop if stop > until else until)
        end = stop if stop < self._stop else self._stop
        return self._buffer[start - self._start : end - self._start]

    def views(self, start: int, stop: int, until: int = 0) -> Iterator[memoryview]:
        while start < stop:
            view = self.view(start, stop, until)
            start += len(view)
            yield view

    def read(self, start: int, count: int, until: int = 0) -> bytes:
        if self._start <= start and start + count <= self._stop:
            return self._buffer[start - self._start : start + count - self._start].tobytes()
        return b"".join([view.tobytes() for view in self.views(start, start + count, until)])

    def pass_over(
        self, start: int, stop: int, until: int = 0, checksum: Checksum | None = None, crc: int = 0
    ) -> int:
        """Read these bytes and keep none. Returns `crc`, carried on over them by `checksum`."""
        while start < stop:
            view = self.view(start, stop, until)
            if checksum:
                crc = checksum(view, crc)
            start += len(view)
            if stop - start >= self.transfer_size:
                crc = self._pass_over_transfers(stop, max(stop, until), checksum, crc)
                start = self._stop
        return crc

    def as_file(self) -> Any:
        """For the libraries that parse a format's header."""
        return _File(self)

    def _pass_over_transfers(self, stop: int, until: int, checksum: Checksum | None, crc: int) -> int:
        """Go on from the buffer's end in whole transfers. From the page cache, this loop sets the rate."""
        read_into, note = self._handle.read_into, self.read_latencies.recent.append
        buffer, size, at, count = self._buffer, self.transfer_size, self._stop, 0
        for _ in range(min((stop - at) // size, MOST_UNCOUNTED)):
            began = perf_counter_ns()
            count = read_into(buffer, at, until)
            note(perf_counter_ns() - began)
            self.bytes_read += count
            at += count
            if checksum:
                crc = checksum(buffer if count == size else buffer[:count], crc)
            if count < size:
                break
        self._start, self._stop = at - count, at
        self.read_latencies.tidy()
        return crc

    def _fill(self, start: int, until: int) -> None:
        offset = start if start == self._stop else start - start % PAGE
        length = min(self.transfer_size, -(-(until - offset) // PAGE) * PAGE)
        began = perf_counter_ns()
        count = self._handle.read_into(self._buffer[:length], offset, until)
        self.read_latencies.recent.append(perf_counter_ns() - began)
        self.read_latencies.tidy()
        self.bytes_read += count
        self._start, self._stop = offset, offset + count
        if self._stop <= start:
            raise Damaged(f"is cut short: it ended at byte {self._stop:,} while it was being read")


def _aligned_buffer(size: int) -> memoryview:
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))


class _File(io.RawIOBase):
    def __init__(self, source: Reader) -> None:
        self._source = source
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._source.size)[whence])
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._source.size - self._at)
        data = self._source.read(self._at, left if size is None or size < 0 else min(size, left))
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)


def check_sample_count(found: int, expected: int) -> None:
    if found != expected:
        raise Damaged(f"holds {found:,} samples, and dataset.num_samples_per_file is {expected:,}")
