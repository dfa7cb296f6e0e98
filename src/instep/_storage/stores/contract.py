"""What the benchmark asks of a place that holds files. Names are relative, with / between their parts."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import IO, Protocol


class Handle(Protocol):
    """One file, open for reading by one thread."""

    size: int

    def read_into(self, buffer: memoryview, offset: int, until: int) -> int:
        """Read at most len(buffer) bytes at `offset`. The caller means to go on reading up to `until`."""

    def close(self) -> None: ...


class Store(Protocol):
    """A store is sent to the ranks, so it must pickle. Its failures are OSErrors."""

    cached: bool  # whether reads go through the client's page cache
    remote: bool  # whether every byte read crosses the network, unseen by the kernel's disk counters
    transfer_size: int  # the default

    @property
    def retries(self) -> int:
        """How often this process has had to ask again. While it grows, the store is slow and not silent."""

    def locate(self, name: str = "") -> str:
        """The full path or URL, for messages."""

    def names(self, folder: str) -> Iterator[str]:
        """The files in a folder and in its subfolders; none if it is absent."""

    def open(self, name: str) -> Handle: ...

    def size(self, name: str) -> int: ...

    def make_folders(self, folders: Iterable[str]) -> None: ...

    def create(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """A seekable file that appears whole or not at all. FileExistsError if the name is taken."""

    def write(self, name: str, chunks: Iterable[memoryview]) -> None:
        """Stream a new file, and return when it is durable."""

    def remove(self, name: str) -> None: ...

    def remove_folder(self, folder: str) -> None:
        """Remove a folder if it is empty."""

    def discard_unfinished(self, folder: str, names: str = ".*") -> None:
        """Remove what killed writers left, of the files in `folder` whose names fit that pattern."""

    def evict(self, name: str) -> None:
        """Drop this one file from this host's page cache."""

    def free_bytes(self) -> int | None: ...
