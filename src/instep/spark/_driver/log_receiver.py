"""Show on the driver what the ranks log and print."""

import json
import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from py4j.protocol import Py4JError

from instep._ranks.world import progress
from instep.spark._executor.log_sender import PRINTED

logger = logging.getLogger("instep.spark")

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_BETWEEN_PROGRESS_LINES = 10.0


class LogReceiver:
    """Where logging is not set up, as in most notebooks, `verbose` writes the log's lines to stderr."""

    def __init__(self, token: str, verbose: bool, stdout: TextIO | None) -> None:
        self._token, self._verbose, self._stdout = token, verbose, stdout
        self._next_line: dict[int, int] = {}
        self._last_shown = time.monotonic()
        self.failure: dict[str, Any] | None = None

    @contextmanager
    def watching(self, context: Any) -> Iterator[None]:
        over = threading.Event()
        thread = threading.Thread(target=self._watch, args=(context, over), name="instep-log-receiver")
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def read(self, report: dict[str, Any]) -> None:
        rank = report["rank"]
        for number, level, text in report["lines"]:
            missed = number - self._next_line.get(rank, 0)
            if missed > 0:
                self._log(logging.INFO, f"{missed} lines of rank {rank} are only in its executor's log.")
            if missed >= 0:
                self._next_line[rank] = number + 1
                if level == PRINTED:
                    (self._stdout or sys.stdout).write(f"[{rank}] {text}\n")
                else:
                    self._log(level, f"rank {rank}: {text}" if rank else text)
        if report["progress"]:
            done, total, text = report["progress"]
            progress(done, total, text)
            if time.monotonic() - self._last_shown > _SECONDS_BETWEEN_PROGRESS_LINES:
                self._log(logging.INFO, f"{text} ({done / (total or 1):.0%})")
        self.failure = self.failure or report["failure"]

    def _log(self, level: int, text: str) -> None:
        self._last_shown = time.monotonic()
        if level <= logging.INFO and not self._verbose:
            logger.debug("%s", text)
        elif logger.hasHandlers():
            logger.log(level, "%s", text)
        else:
            sys.stderr.write(f"instep: {text}\n")

    def _watch(self, context: Any, over: threading.Event) -> None:
        try:
            scheduler, fields, seen = context._jsc.sc().taskScheduler(), dict[str, Any](), set[str]()
            while not over.wait(_SECONDS_BETWEEN_LOOKS):
                latest = _barrier_messages(scheduler, fields)
                messages = {text for text in latest if text.startswith(self._token)}
                for message in messages - seen:
                    self.read(json.loads(message[len(self._token) + 1 :]))
                seen = messages
        except (Py4JError, LookupError) as error:
            logger.warning(
                "Progress will be shown only at the end: this Spark cannot be watched (%s).", error
            )


def _barrier_messages(scheduler: Any, fields: dict[str, Any]) -> Iterator[str]:
    """The latest `allGather` message of every running barrier task. `fields` keeps what reflection found.

    Spark has no public way to read them, nor any other by which a running task can reach the driver:
    accumulators arrive when the task ends, and TorchDistributor opens a port of its own.
    """

    def private(owner: Any, name: str) -> Any:
        if name not in fields:
            # Scala puts the class's name before that of a field which an inner class uses.
            declared = owner.getClass().getDeclaredFields()
            fields[name] = {field.getName().rpartition("$")[2]: field for field in declared}[name]
            fields[name].setAccessible(True)
        return fields[name].get(owner)

    if coordinator := scheduler.barrierCoordinator():
        states = private(coordinator, "states").elements()
        while states.hasMoreElements():
            yield from filter(None, private(states.nextElement(), "messages"))
