"""Writing a checkpoint shard, reading it back, and clearing it away."""

import json
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from instep._base.errors import InputError
from instep._base.files import check_format
from instep._base.order import derive_seed
from instep._storage.stores import Store
from instep._storage.stores.errors import explaining
from instep._storage.stores.reader import PAGE, Damaged, Reader

_CHUNK_BYTES = 2**20
_POOL_BYTES = 2**25
_FORMAT = 1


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

    def describe(self, shard: dict[str, Any], checksums: dict[str, int]) -> None:
        """Leave what a later run needs to read one rank's shards, and check them."""
        name = f"{self.folder}/rank-{shard['rank']}.json"
        record = {"format": _FORMAT, "shard": shard, "written": time.time(), "checksums": checksums}
        with explaining(self.store, name, "written"):
            self.store.write(name, [memoryview(json.dumps(record).encode())])

    def kept(self, shard: dict[str, Any], count: int) -> dict[str, int]:
        """The names and checksums of the newest `count` shards like this one that earlier runs kept."""
        with explaining(self.store, "", "listed"):
            pattern = rf"instep-[0-9a-f]+/rank-{shard['rank']}\.json"
            names = [name for name in self.store.names("") if re.fullmatch(pattern, name)]
        records = [record for record in map(self._record, names) if record.get("shard") == shard]
        records.sort(key=lambda record: record["written"])
        found = [item for record in records for item in record["checksums"].items()]
        if len(found) < count:
            raise InputError(
                f"{self.store.locate()} holds {len(found)} checkpoints of {shard['workload']} on "
                f"{shard['ranks']} ranks at this scale, and {count} are to be read. Write them first, with "
                "the same -n and --scale, and checkpoint.num_checkpoints_read=0."
            )
        return dict(found[-count:])

    def _record(self, name: str) -> dict[str, Any]:
        with explaining(self.store, name, "read"), Reader(self.store).open(name) as source:
            content = source.read(0, source.size)
        with suppress(json.JSONDecodeError):  # Its writer was killed, so that set is not whole.
            record = json.loads(content)
            check_format(Path(self.store.locate(name)), record.get("format"), _FORMAT)
            return record
        return {}

    def clear(self) -> None:
        if not self.keep:
            with suppress(OSError):
                for name in list(self.store.names(self.folder)):
                    self.store.remove(name)
                self.store.remove_folder(self.folder)
        if self.store.remote:
            with suppress(OSError):
                self.store.discard_unfinished(self.folder)
