"""Send what a rank logs and prints to the driver while it runs, over Spark's own connection.

A running task has one way to put text on the driver: `allGather`, whose coordinator lives there and keeps
each task's latest message. A thread in every rank calls it a few times a second, and `LogReceiver` reads.
"""

import json
import logging
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

PRINTED = -1  # in the place of a log level
_MOST_LINES = 1000
_LONGEST_LINE = 2000
_REPEATS = 4  # A line rides in this many rounds, as the driver may miss some.
_LATEST = 5  # These ride in every round, so that a driver that was held up still learns how things stand.


class LogSender(logging.Handler):
    """`token` begins each report, and tells this stage's from those of others on the same driver."""

    def __init__(self, context: Any, token: str, size: int) -> None:
        super().__init__()
        self._context, self._token = context, token
        self._interval = max(0.25, size / 50)  # A round's replies grow with the square of the size.
        self._lines: deque[tuple[int, int, str]] = deque(maxlen=_MOST_LINES)
        self._count = 0
        self._progress: Any = None
        self._failure: dict[str, Any] | None = None
        self._done, self._adding = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._carry, name="instep-log-sender", daemon=True)
        self._delivered = False

    def emit(self, record: logging.LogRecord) -> None:
        if progress := getattr(record, "progress", None):
            self._progress = progress
        elif record.levelno >= logging.INFO:
            self.add(record.levelno, record.getMessage())

    def add(self, level: int, text: str) -> None:
        with self._adding:
            self._lines.append((self._count, level, text[:_LONGEST_LINE]))
            self._count += 1

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Start the rounds. Nothing else may call `allGather` from now on."""
        logger = logging.getLogger("instep")
        level = logger.level
        logger.addHandler(self)
        logger.setLevel(logging.DEBUG)
        self._thread.start()
        printed: Any = _Printed(sys.stdout, self)
        try:
            with redirect_stdout(printed):
                yield
        finally:
            printed.end_line()
            logger.removeHandler(self)
            logger.setLevel(level)

    def finish(self, failure: dict[str, Any] | None, patience: float | None) -> bool:
        """Whether every rank has finished too, within `patience` seconds."""
        self._failure = failure
        self._done.set()
        if self._thread.ident is None:
            self._thread.start()
        self._thread.join(patience)
        return self._delivered

    def report(self, first: int = 0) -> dict[str, Any]:
        with self._adding:
            lines = [line for line in self._lines if line[0] >= first]
        return {
            "rank": self._context.partitionId(),
            "lines": lines,
            "progress": self._progress,
            "failure": self._failure,
        }

    def _carry(self) -> None:
        firsts = deque([0], maxlen=_REPEATS)
        with suppress(Exception):  # The stage has failed, and Spark says so itself.
            while not self._delivered:
                done = self._done.wait(self._interval)
                first = min(firsts[0], self._count - _LATEST)
                firsts.append(self._count)
                reports = self._context.allGather(f"{self._token}{done:d}{json.dumps(self.report(first))}")
                self._delivered = all(report.startswith(f"{self._token}1") for report in reports)


class _Printed:
    def __init__(self, stream: TextIO, sender: LogSender) -> None:
        self._stream, self._sender, self._rest = stream, sender, ""

    def write(self, text: str) -> int:
        *lines, rest = (self._rest + text).split("\n")
        self._rest = rest[-_LONGEST_LINE:]
        for line in lines:
            self._sender.add(PRINTED, line)
        return self._stream.write(text)

    def end_line(self) -> None:
        if self._rest:
            self.write("\n")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
