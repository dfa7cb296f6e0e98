"""A rank's torch.distributed calls, in shared memory, where they can be read even after it has died.

A channel is a sequence of calls that some ranks must all make: a group's, or a sender's to one receiver.
The file has some int64 fields, then each channel's count of calls, then a ring that describes the latest.
"""

from __future__ import annotations

import json
import mmap
import os
import threading
from pathlib import Path

ISSUED, DESCRIBED, CHANNELS, GENERATION, PID, BEATS, ACTIVITY, INSIDE, GAVE_UP, COUNTS = range(10)
RING, SLOTS, SLOT_BYTES = 1 << 19, 512, 256
ANY_SOURCE = "recv from any rank"


class CallLog:
    def __init__(self, folder: str, rank: int) -> None:
        # A wrapper script may run one Python after another, and each goes on where the last left off.
        descriptor = os.open(f"{folder}/torch-{rank}", os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(descriptor, RING + SLOTS * SLOT_BYTES)
        self._bytes = mmap.mmap(descriptor, 0)
        os.close(descriptor)
        self.fields, self.lock = memoryview(self._bytes).cast("q"), threading.RLock()
        self.fields[PID] = os.getpid()
        self._channel_list = Path(folder, f"torch-channels-{rank}")
        self._channels: dict[str, int] = {}

    def channel(self, label: str, ranks: list[int]) -> int:
        """Labels start afresh with each `init_process_group`, as torch's names for groups do."""
        line = json.dumps([f"{self.fields[GENERATION]} {label}", ranks])
        with self.lock:
            if line not in self._channels:
                if 8 * (COUNTS + self.fields[CHANNELS]) >= RING:
                    raise OverflowError("there are too many groups")
                with self._channel_list.open("a") as channels:
                    channels.write(line + "\n")
                self._channels[line] = self.fields[CHANNELS]
                self.fields[CHANNELS] += 1
            return self._channels[line]

    def count(self, channel: int, calls: int = 1) -> int:
        """Returns the number of the last of these calls."""
        with self.lock:
            self.fields[ISSUED] += calls
            self.fields[COUNTS + channel] += calls
            return self.fields[COUNTS + channel]

    def describe(self, number: int, entry: bytes) -> None:
        with self.lock:
            at = RING + self.fields[DESCRIBED] % SLOTS * SLOT_BYTES
            self.fields[at // 8], self._bytes[at + 8 : at + SLOT_BYTES] = number, entry
            self.fields[DESCRIBED] += 1


def entry(
    channel: int, name: str, place: str, option: str = "", data: str = "", device: str = "cpu"
) -> bytes:
    text = f"{channel}\t{name}\t{option}\t{data}\t{device}\t{place}"
    return text.encode(errors="replace")[: SLOT_BYTES - 8].ljust(SLOT_BYTES - 8, b"\0")


def data_words(dtype: object, elements: int) -> str:
    """Shapes may differ between ranks, so long as the number of elements does not."""
    return f" of {str(dtype).rpartition('.')[2]}[{elements}]"
