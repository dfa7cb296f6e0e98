"""A page of shared memory on which the ranks of a host post what they are doing.

A rank writes its own record with plain stores, so posting costs no system call. The watchdog reads it from
another process, so it can still be read when the rank is frozen or dead. Longer things (an error, a stack,
the verdict) are files beside it.
"""

import json
import mmap
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

# A record is float64 fields, then a ring of (sequence, checksum, time), then the text of each call in it.
PID, HEARTBEAT, PROGRESS, ENTERED, LEFT, STEP, HANDLING_STOP, FINISHED, TIMEOUT, ALARM = range(10)
VERDICT_COMING = -1  # ALARM is 0, then perhaps this, and then the exit code that the verdict calls for.
_RING, _SLOTS, _TEXT_BYTES = 16, 16, 240
_TEXTS = 8 * (_RING + 3 * _SLOTS)
_RECORD_BYTES = _TEXTS + _SLOTS * _TEXT_BYTES
_STRIDE = _RECORD_BYTES // 8


def scratch_root() -> Path:
    """A place that is local to this host, in memory if possible."""
    return Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())


class StatusPage:
    """The records of `ranks`, which are the job's ranks on this host, in order."""

    def __init__(self, folder: Path, ranks: list[int]) -> None:
        self.folder, self.ranks = folder, ranks
        descriptor = os.open(folder / "status", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.ftruncate(descriptor, len(ranks) * _RECORD_BYTES)
            self._bytes = mmap.mmap(descriptor, 0)
        finally:
            os.close(descriptor)
        self._numbers = memoryview(self._bytes).cast("d")
        self._index = {rank: index for index, rank in enumerate(ranks)}

    def record(self, rank: int) -> "memoryview[Any]":
        start = self._index[rank] * _STRIDE
        return self._numbers[start : start + _STRIDE]

    def post(self, rank: int, sequence: int, call: str, time: float) -> int:
        """Say that `rank` enters `call`. Returns the call's checksum."""
        index, slot, text = self._index[rank], sequence % _SLOTS, call.encode()
        at = index * _RECORD_BYTES + _TEXTS + slot * _TEXT_BYTES
        self._bytes[at : at + _TEXT_BYTES] = text[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")
        numbers, at, checksum = self._numbers, index * _STRIDE + _RING + 3 * slot, zlib.crc32(text)
        numbers[at + 1], numbers[at + 2] = checksum, time
        # Last, so that whoever sees this number also sees the rest.
        numbers[at] = numbers[index * _STRIDE + ENTERED] = sequence
        return checksum

    def last_arrival(self, sequence: int, checksum: int) -> float | None:
        """When the latest rank so far entered this collective; None if any entered a different one."""
        numbers, last = self._numbers, 0.0
        for at in range(_RING + 3 * (sequence % _SLOTS), len(numbers), _STRIDE):
            if numbers[at] == sequence:
                theirs, time = numbers[at + 1], numbers[at + 2]
                if theirs != checksum and numbers[at] == sequence:
                    return None
                last = max(last, time)
        return last

    def call(self, rank: int, sequence: int) -> str:
        """What `rank` posted under this number, or "" if it has not, or did so long ago."""
        slot = sequence % _SLOTS
        if self.record(rank)[_RING + 3 * slot] != sequence:
            return ""
        at = self._index[rank] * _RECORD_BYTES + _TEXTS + slot * _TEXT_BYTES
        return self._bytes[at : at + _TEXT_BYTES].rstrip(b"\0").decode(errors="ignore")

    def write(self, name: str, document: Any) -> None:
        scratch = self.folder / f"{name}.{os.getpid()}"
        scratch.write_text(json.dumps(document))
        scratch.replace(self.folder / name)

    def read(self, name: str) -> Any:
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError):
            return None
