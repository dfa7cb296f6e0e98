"""File formats. Each is a module with `write` and `read`, and a name in the workloads' FORMATS."""

from collections.abc import Iterator
from importlib import import_module
from typing import IO, Protocol, cast

from instep._storage.formats.content import Content
from instep._storage.stores.reader import Reader


class Format(Protocol):
    def write(self, file: IO[bytes], content: Content) -> None: ...

    def read(self, source: Reader, wanted: range, samples: int) -> Iterator[int]:
        """Read every byte of the `wanted` samples, out of the `samples` that the file must hold.

        Yields how many more are complete, after all checks on them. With nothing wanted, it checks only
        the file's structure. Raises Damaged.
        """


def load_format(name: str) -> Format:
    """Only the format in use is imported."""
    return cast(Format, import_module(f"{__name__}.{name}"))
