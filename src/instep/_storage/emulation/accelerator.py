"""An emulated accelerator: a sleep whose mean length is the step time."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_MOST_REPAID = 0.1  # of a step; a longer delay is a busy client, and must show


class Accelerator:
    """A sleep ends late by the timer's slack and the wake-up, which is several percent of a 3.5 ms step.

    The next sleep is shorter by that much. Time is only repaid, never borrowed, so n steps take at least
    n step times and AU cannot pass 100%.
    """

    def __init__(
        self,
        step_seconds: float,
        clock: Callable[[], float] = time.perf_counter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._step_seconds, self._clock, self._sleep = step_seconds, clock, sleep
        self._overslept = 0.0

    def compute(self, already: float = 0.0) -> None:
        """Finish a step that began `already` seconds ago."""
        if self._step_seconds:
            due = max(0.0, self._step_seconds - already - self._overslept)
            began = self._clock()
            self._sleep(due)
            self._overslept = min(self._clock() - began - due, _MOST_REPAID * self._step_seconds)

    def forget(self) -> None:
        """Call where the measured steps begin."""
        self._overslept = 0.0


def tighten_timers() -> None:
    """Linux lets this process's sleeps end 50 microseconds late, unless it asks otherwise."""
    with suppress(OSError):
        Path("/proc/self/timerslack_ns").write_text("1000")
