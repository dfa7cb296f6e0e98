"""Writing a checkpoint shard, reading it back, and clearing it away."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from instep._base.errors import InputError
from instep._base.order import derive_seed
from instep._storage.stores import Store
from instep._storage.stores.errors import explaining
from instep._storage.stores.reader import PAGE, Damaged, Reader

_CHUNK_BYTES = 2**20
_POOL_BYTES = 2**25


class ShardBytes:
    """Bytes to save, made at memory speed: a random pool, of which every block is stamped on each use.

    No two blocks are equal, so a store cannot deduplicate them, and the pool outreaches compressors' windows.
    """

    def __init__(self, size: int, *key: int | str) -> None:
        self.size = size
        self.checksum = 0  # of the bytes last given
        pool_bytes = min(_POOL_BYTES, -(-size // _CHUNK_BYTES) * _CHUNK_BYTES)
        self._generator = np.random.SFC64(derive_seed(*key))
        self._pool = self._generator.random_raw(pool_bytes // 8).reshape(-1, _CHUNK_BYTES // 8)

    def chunks(self, on_progress: Callable[[], None]) -> Iterator[memoryview]:
        self.checksum = 0
        for number, done in enumerate(range(0, self.size, _CHUNK_BYTES)):
            words = self._pool[number % len(self._pool)]
            words[:: PAGE // 8] = self._generator.random_raw(_CHUNK_BYTES // PAGE)
            chunk = words.view(np.uint8)[: self.size - done].data
            self.checksum = crc32c(chunk, self.checksum)
            yield chunk
            on_progress()


@dataclass(frozen=True)
class ShardFolder:
    """A folder of this run's own, so that nothing else is ever overwritten or removed."""

    store: Store
    keep: bool = False
    folder: str = field(default_factory=lambda: f"instep-{secrets.token_hex(4)}")

    def name(self, number: int, rank: int) -> str:
        return f"{self.folder}/checkpoint-{number}-rank-{rank}.bin"

    def prepare(self) -> None:
        with explaining(self.store, self.folder, "written"):
            self.store.make_folders([self.folder])

    def write(self, name: str, state: ShardBytes, on_progress: Callable[[], None]) -> None:
        with explaining(self.store, name, "written"):
            self.store.write(name, state.chunks(on_progress))

    def read(
        self, name: str, source: Reader, size: int, checksum: int, on_progress: Callable[[], None]
    ) -> None:
        crc = count = 0
        # A shard that ends early shows in the count. The advice for a data file would not fit it.
        with explaining(self.store, name, "read"), source.open(name), suppress(Damaged):
            for view in source.views(0, source.size):
                count += len(view)
                if source.verify:
                    crc = crc32c(view, crc)
                on_progress()
        if count != size or (source.verify and crc != checksum):
            raise InputError(
                f"{self.store.locate(name)} did not read back as it was written ({size:,} bytes written, "
                f"{count:,} read). The storage loses or changes data."
            )

    def clear(self) -> None:
        if not self.keep:
            with suppress(OSError):
                for name in list(self.store.names(self.folder)):
                    self.store.remove(name)
                self.store.remove_folder(self.folder)
