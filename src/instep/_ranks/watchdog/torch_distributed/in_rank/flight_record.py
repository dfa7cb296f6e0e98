"""The calls that C++ makes on gloo's groups, at no cost to a step.

They are counted from each group's own sequence number. Only when a rank is blocked, or is failing, are the
latest of them looked up in torch's flight recorder, which is slow to read.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import math
import os
import pickle
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import call_log
from .call_log import CallLog
from .frames import is_library

_DTYPES = {"Byte": "uint8", "Char": "int8", "ComplexFloat": "cfloat", "ComplexDouble": "cdouble"}
_MOST_DESCRIBED = call_log.SLOTS // 4
_LEAST_VERSION = (2, 13)  # Where the recorder is known to be on by default, and to cover gloo.


def is_on() -> bool:
    import torch

    sizes = [os.environ.get(name) for name in ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")]
    large = all(size is None or (size.isdigit() and int(size) >= _MOST_DESCRIBED) for size in sizes)
    return large and torch.__version__ >= _LEAST_VERSION  # type: ignore[operator]


def before_failing(last_words: Callable[[], None]) -> None:
    """Call this before an uncaught error ends the process. gloo throws one in C++ when sizes differ."""
    previous = sys.excepthook

    def hook(*error: Any) -> None:
        last_words()
        previous(*error)

    sys.excepthook = hook
    with contextlib.suppress(OSError):
        set_terminate, handler = (
            ctypes.CDLL("libstdc++.so.6")._ZSt13set_terminatePFvvE,
            ctypes.CFUNCTYPE(None),
        )
        set_terminate.restype = handler

        @handler
        def ours() -> None:
            last_words()
            theirs()

        theirs: Any = set_terminate(ours)
        atexit.register(lambda _: set_terminate(theirs), ours)


class Followed:
    """One group. Between `enter` and `leave`, its sequence number moves for a call that is already noted."""

    def __init__(self, log: CallLog, group: Any, channel: int) -> None:
        self._log, self._group, self.channel = log, weakref.ref(group), channel
        self.since, self._inside = time.time_ns(), 0
        self._seen: int = group._get_sequence_number_for_group()
        # Runs of calls that are only counted: their sequence numbers, and what gives their own.
        self.runs: deque[tuple[range, int]] = deque(maxlen=_MOST_DESCRIBED)

    def count(self) -> None:
        if not self._inside and (now := self._sequence()) > self._seen:
            number = self._log.count(self.channel, now - self._seen)
            self.runs.append((range(self._seen + 1, now + 1), number - now))
            self._seen = now

    def enter(self) -> None:
        self.count()
        self._inside += 1

    def leave(self) -> None:
        with self._log.lock:
            self._seen, self._inside = self._sequence(), self._inside - 1

    def _sequence(self) -> int:
        group = self._group()
        return self._seen if group is None else group._get_sequence_number_for_group()


class FlightRecord:
    """Hold the log's lock to call its methods."""

    def __init__(self, log: CallLog) -> None:
        self._log, self._described_at = log, -1
        self.groups: dict[str, Followed] = {}

    def follow(self, group: Any, channel: int) -> None:
        with self._log.lock:
            self.groups[group.group_name] = Followed(self._log, group, channel)

    def count(self) -> None:
        for followed in self.groups.values():
            followed.count()

    def describe(self, finished: bool) -> None:
        """Describe the counted calls that are still running, or with `finished` the latest of any kind."""
        import torch

        self.count()
        fresh = self._described_at != self._log.fields[call_log.ISSUED]
        if not finished and not (fresh and any(followed.runs for followed in self.groups.values())):
            return
        self._described_at = self._log.fields[call_log.ISSUED]
        c10d: Any = torch._C._distributed_c10d
        # These bytes are this process's own. The JSON form has no frames.
        dump = pickle.loads(c10d._dump_fr_trace(True, True, not finished))
        calls = dump.get("entries", [])
        for call in calls[-_MOST_DESCRIBED:] if finished else calls[:_MOST_DESCRIBED]:
            followed, sequence = self.groups.get(call["process_group"][0]), call["collective_seq_id"]
            if followed and call["time_created_ns"] >= followed.since:
                for run, offset in followed.runs:
                    if sequence in run:
                        self._log.describe(sequence + offset, _entry(followed.channel, call))


def _entry(channel: int, call: dict[str, Any]) -> bytes:
    import torch

    name, dtype = call["profiling_name"].partition(":")[2].replace("sparse_", ""), call["input_dtypes"][0]
    elements = sum(map(math.prod, call["input_sizes"]))
    data = call_log.data_words(getattr(torch, _DTYPES.get(dtype, dtype.lower()), dtype), elements)
    frames = [frame for frame in call.get("frames", []) if frame["filename"].endswith((".py", ">"))]
    frame = next((frame for frame in frames if not is_library(frame["filename"])), frames and frames[-1])
    where = f"{Path(frame['filename']).name}:{frame['line']} in {frame['name']}" if frame else "compiled code"
    return call_log.entry(channel, name, where, data=data)
