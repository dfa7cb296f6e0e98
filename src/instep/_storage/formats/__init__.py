"""File formats. Each is a module with `write` and `read`, and a line in FORMATS."""

from collections.abc import Iterator
from importlib import import_module
from typing import IO, TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    from instep._storage.content import Content
    from instep._storage.source import Source

# The name is also the files' extension. Only the format in use is imported.
FORMATS = {
    "hdf5": "instep._storage.formats.hdf5",
    "npy": "instep._storage.formats.npy",
    "npz": "instep._storage.formats.npz",
    "parquet": "instep._storage.formats.parquet",
    "tfrecord": "instep._storage.formats.tfrecord",
}


class Format(Protocol):
    def write(self, file: IO[bytes], content: "Content") -> None: ...

    def read(self, source: "Source", wanted: range, samples: int) -> Iterator[int]:
        """Read every byte of the `wanted` samples, out of the `samples` that the file must hold.

        Yields how many more are complete, after all checks on them. With nothing wanted, it checks only
        the file's structure. Raises Damaged.
        """


def load_format(name: str) -> Format:
    return cast(Format, import_module(FORMATS[name]))
