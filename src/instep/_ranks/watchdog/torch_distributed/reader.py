"""Read from outside what a rank's recorder has written, so that it can be read when the rank is dead."""

import json
import mmap
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from instep._base.host.machine import seconds_on_core
from instep._ranks.watchdog.torch_distributed.in_rank import call_log
from instep._ranks.watchdog.torch_distributed.in_rank.call_log import (
    COUNTS,
    DESCRIBED,
    RING,
    SLOT_BYTES,
    SLOTS,
)

_BUSY_SHARE = 0.08  # Of a core. Monitors and idle pools use far less.


class Reader:
    def __init__(self, folder: Path, rank: int) -> None:
        self._path, self._channel_list = folder / f"torch-{rank}", folder / f"torch-channels-{rank}"
        self._bytes: mmap.mmap | None = None
        self._calls_read = self._channels_read = self._issued = self._helped = 0
        self._helpers: tuple[float, float | None] = time.monotonic(), None
        self._look_every = max(0.4, float(os.environ.get("INSTEP_STALL_TIMEOUT", 60)) / 4)

    def take(self) -> dict[str, Any] | None:
        """The rank's counts, with the channels and calls that are new. None until it has imported torch."""
        if self._bytes is None:
            try:
                with self._path.open("rb") as file:
                    self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except (OSError, ValueError):
                return None
        data, fields = self._bytes, memoryview(self._bytes).cast("q")
        described = fields[DESCRIBED]  # First, so that the channels of all these calls are known.
        known, channels = fields[call_log.CHANNELS], []
        counts = fields[COUNTS : COUNTS + known].tolist()
        if known > self._channels_read:
            channels = [
                *map(json.loads, self._channel_list.read_text().split("\n")[self._channels_read : known])
            ]
        first = max(self._calls_read, described - SLOTS)
        slots = [RING + number % SLOTS * SLOT_BYTES for number in range(first, described)]
        calls = [
            (fields[at // 8], data[at + 8 : at + SLOT_BYTES].rstrip(b"\0").decode(errors="ignore"))
            for at in slots
        ]
        overwritten = max(0, fields[DESCRIBED] + 1 - SLOTS - first)
        issued = fields[call_log.ISSUED]
        self._note_helpers(fields[call_log.PID], quiet=issued == self._issued)
        self._calls_read, self._channels_read, self._issued = described, known, issued
        return {
            "issued": issued,
            "counts": counts,
            "channels": channels,
            "calls": calls[overwritten:],
            "beats": fields[call_log.BEATS],
            "activity": fields[call_log.ACTIVITY] + _bytes_of_main_thread(fields[call_log.PID]),
            "helped": self._helped,
            "ran": seconds_on_core(f"{fields[call_log.PID]}/task/{fields[call_log.PID]}"),
            "inside": bool(fields[call_log.INSIDE]),
            "gave_up": bool(fields[call_log.GAVE_UP]),
        }

    def _note_helpers(self, pid: int, quiet: bool) -> None:
        """A main thread may only wait for its threads or children, as in a parallel map or a build.

        Finding those reads all of /proc, so it is done only a few times in a stall timeout without calls.
        """
        (then, before), now = self._helpers, time.monotonic()
        if not quiet:
            self._helpers = now, None
        elif now - then > self._look_every:
            used = _seconds_of_helpers(pid)
            self._helped += before is not None and used - before > _BUSY_SHARE * (now - then)
            self._helpers = now, used


def _seconds_of_helpers(pid: int) -> float:
    seconds = 0.0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        seconds -= sum(t.user_time + t.system_time for t in process.threads() if t.id == pid)
        for member in (process, *process.children(recursive=True)):
            seconds += sum(member.cpu_times()[:4])  # With its children that have ended.
    return seconds


def _bytes_of_main_thread(pid: int) -> int:
    """What it has read and written. Printing a line, or taking a batch from a worker, is progress."""
    with suppress(OSError, IndexError):
        words = Path(f"/proc/{pid}/task/{pid}/io").read_bytes().split()
        return int(words[1]) + int(words[3])
    return 0
