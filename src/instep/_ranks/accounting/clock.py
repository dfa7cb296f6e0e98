"""Book every second of a rank's life to exactly one phase."""

from collections import defaultdict
from threading import get_ident
from time import perf_counter
from typing import Any

from instep._ranks.accounting.trace import Trace
from instep._ranks.watchdog.status_page import PROGRESS

PHASES = ("startup", "read", "batch", "compute", "communicate", "wait", "evaluate", "checkpoint", "other")


class PhaseClock:
    """A stack of phases, of which the top one is charged. Only the thread that made the clock is timed.

    Other threads' phases overlap that thread's, so they appear in the trace but not in the sums.
    """

    def __init__(self, started: float, record: Any) -> None:
        self.record = record
        self.trace: Trace | None = None
        self.nvtx: Any = None
        self.restart(started)

    def restart(self, started: float) -> None:
        self.started = self._mark = started
        self._seconds: dict[str, float] = defaultdict(float, dict.fromkeys(PHASES, 0.0))
        self._stack = ["startup"]
        self._thread = get_ident()
        self._startup_until_ready = 0.0

    def ready(self) -> None:
        """The world is connected. If no phase ever follows, start-up is taken to have ended here."""
        self._seconds["startup"] += self._seconds["communicate"]  # So far, that was all connecting.
        self._seconds["communicate"] = 0.0
        self._startup_until_ready = self._seconds["startup"] + perf_counter() - self._mark

    def enter(self, name: str) -> float:
        now = perf_counter()
        self.record[PROGRESS] += 1
        if self.nvtx:
            self.nvtx.range_push(name)
        if get_ident() == self._thread:
            stack = self._stack
            self._seconds[stack[-1]] += now - self._mark
            self._mark = now
            if stack[0] == "startup":
                stack[0] = "other"
                if self.trace:
                    self.trace.add("startup", self.started, now)
            stack.append(name)
        return now

    def leave(self, name: str, entered: float) -> None:
        now = perf_counter()
        self.record[PROGRESS] += 1
        if self.nvtx:
            self.nvtx.range_pop()
        if get_ident() == self._thread and len(self._stack) > 1:
            self._seconds[self._stack.pop()] += now - self._mark
            self._mark = now
        if self.trace:
            self.trace.add(name, entered, now)

    def book_collective(self, name: str, start: float, last_arrival: float, end: float) -> list[Any] | None:
        """Until the last rank arrived is `wait`; the rest is `communicate`. Returns the trace's span."""
        if get_ident() == self._thread:
            seconds = self._seconds
            seconds[self._stack[-1]] += start - self._mark
            seconds["wait"] += last_arrival - start
            seconds["communicate"] += end - last_arrival
            self._mark = end
        return self.trace.add_collective(name, start, last_arrival, end) if self.trace else None

    def rebook_as_wait(self, seconds: float) -> None:
        if get_ident() == self._thread:
            seconds = min(seconds, self._seconds["communicate"])
            self._seconds["communicate"] -= seconds
            self._seconds["wait"] += seconds

    def read(self) -> tuple[float, dict[str, float]]:
        """The wall time so far, and the phases that add up to it."""
        now, seconds = perf_counter(), dict(self._seconds)
        seconds[self._stack[-1]] = seconds.get(self._stack[-1], 0.0) + now - self._mark
        if self._stack[0] == "startup":
            later = max(0.0, seconds["startup"] - self._startup_until_ready)
            seconds["startup"] -= later
            seconds["other"] += later
        return now - self.started, seconds


class Phase:
    """A class, because a generator-based context manager costs three times as much."""

    __slots__ = ("_clock", "_entered", "_name")

    def __init__(self, clock: PhaseClock, name: str) -> None:
        self._clock, self._name = clock, name

    def __enter__(self) -> None:
        self._entered = self._clock.enter(self._name)

    def __exit__(self, *_: object) -> None:
        self._clock.leave(self._name, self._entered)
