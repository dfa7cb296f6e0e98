"""One rank's timeline, in bounded memory, written as Chrome trace events."""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import get_ident
from time import perf_counter
from typing import Any

from instep._base.files import replacing

FORMAT = 1
_ANCHOR = "instep.anchor"


class Trace:
    """Keeps the first and the last `keep` spans, and at most `keep` operator calls.

    `offset` turns this host's `perf_counter` into the clock that all ranks share.
    """

    def __init__(self, path: Path, rank: int, host: str, offset: float, keep: int) -> None:
        self._path, self._rank, self._host, self._offset, self._keep = path, rank, host, offset, keep
        self._first: list[list[Any]] = []
        self._last: deque[list[Any]] = deque(maxlen=keep)
        self._count = 0
        self._thread = get_ident()
        self._profiles: list[tuple[Any, float]] = []

    def add(self, name: str, start: float, end: float, last_arrival: float | None = None) -> list[Any]:
        span = [name, start, end, get_ident(), last_arrival]
        (self._first if self._count < self._keep else self._last).append(span)
        self._count += 1
        return span

    def add_collective(self, name: str, start: float, last_arrival: float, end: float) -> list[Any]:
        return self.add(name, start, end, last_arrival)

    @contextmanager
    def operators(self, cuda: bool) -> Iterator[None]:
        # The layer under torch.profiler, which itself imports the compiler stack and so takes seconds.
        from torch.autograd import profiler

        profile = profiler.profile(use_kineto=True, use_device="cuda" if cuda else None)
        with profile:
            with profiler.record_function(_ANCHOR):  # Ties the profiler's clock to ours.
                anchor = perf_counter()
            yield
        self._profiles.append((profile, anchor))

    def write(self, account: dict[str, Any], path: Path | None = None) -> None:
        operator_events, operators = self._operator_events()
        lanes = {self._thread: 0}
        events = [
            self._label("process_name", 0, name=f"rank {self._rank} ({self._host})"),
            self._label("process_sort_index", 0, sort_index=self._rank),
            self._label("thread_name", 0, name="phases"),
        ]
        if operator_events:
            events += [self._label("thread_name", 1, name="operators"), *operator_events]
        for name, start, end, thread, arrival in [*self._first, *self._last]:
            lane = lanes.setdefault(thread, len(lanes) + 2)
            if arrival is None:
                events.append(self._span(name, "phase", start, end, lane))
                continue
            for part, begin, finish in (("wait", start, arrival), ("communicate", arrival, end)):
                if finish > begin:
                    events.append(self._span(part, "collective", begin, finish, lane, collective=name))
        if dropped := self._count - len(self._first) - len(self._last):
            gap = self._first[-1][2], self._last[0][2]
            events.append(self._span(f"{dropped} spans left out", "gap", *gap, 2))
        about = {"rank": self._rank, "dropped_spans": dropped, "operators": operators, "account": account}
        path = path or self._path
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=False) as scratch:
            scratch.write_text(
                json.dumps({"format": FORMAT, **about, "traceEvents": events}, separators=(",", ":"))
            )

    def _operator_events(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The calls on our clock, and each operator's own time, without that of the operators it calls."""
        events: list[dict[str, Any]] = []
        totals: dict[str, dict[str, Any]] = {}
        for profile, anchor in self._profiles:
            calls = sorted(profile.kineto_results.events(), key=lambda c: (c.start_ns(), -c.duration_ns()))
            origin = next(call.start_ns() for call in calls if call.name() == _ANCHOR)
            open_calls: dict[Any, list[tuple[float, dict[str, Any]]]] = {}
            for call in calls:
                if (name := call.name()) == _ANCHOR:
                    continue
                start, seconds = anchor + (call.start_ns() - origin) / 1e9, call.duration_ns() / 1e9
                total = totals.setdefault(name, {"name": name, "calls": 0, "seconds": 0.0})
                total["calls"] += 1
                total["seconds"] += seconds
                callers = open_calls.setdefault((call.device_type(), call.start_thread_id()), [])
                while callers and callers[-1][0] <= start:
                    callers.pop()
                if callers:
                    callers[-1][1]["seconds"] -= seconds
                callers.append((start + seconds, total))
                if len(events) < self._keep:
                    lane = 1 if call.device_type().name == "CPU" else 1000
                    events.append(self._span(name, "operator", start, start + seconds, lane))
        return events, sorted(totals.values(), key=lambda total: -total["seconds"])[:50]

    def _span(self, name: str, kind: str, start: float, end: float, lane: int, **args: str) -> dict[str, Any]:
        # Whole microseconds at both ends, so that rounding cannot push a span out of its parent.
        begin, finish = int((start + self._offset) * 1e6), int((end + self._offset) * 1e6)
        span = {"name": name, "cat": kind, "ph": "X", "ts": begin, "dur": finish - begin}
        return span | {"pid": self._rank, "tid": lane} | ({"args": args} if args else {})

    def _label(self, kind: str, lane: int, **args: Any) -> dict[str, Any]:
        return {"name": kind, "ph": "M", "pid": self._rank, "tid": lane, "args": args}
