"""A rank's side of the watchdog: it shows signs of life, files its errors, and hears the verdict."""

import faulthandler
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from instep._base.errors import InputError, InstepError, RankError
from instep._ranks.watchdog.status_page import ALARM, FINISHED, HEARTBEAT, PID, STEP, TIMEOUT, StatusPage

# Its default action is to do nothing, so it is safe to send to a process that has no handler yet.
STACK_SIGNAL = signal.SIGURG
_HEARTBEAT_SECONDS = 0.25
_BEATS_TO_UNWIND = 6
_VERDICT_SECONDS = 10.0


class WatchdogClient:
    def __init__(self, page: StatusPage, rank: int, stall_timeout: float) -> None:
        self.page, self.rank, self.record = page, rank, page.record(rank)
        self.on_failure: list[Callable[[], None]] = []  # Each ends a wait that the main thread may be in.
        self.named: dict[str, Callable[[], Any]] = {}  # For each Group, what it has outstanding.
        self._named_posted: dict[str, Any] = {}
        self._posting = threading.Lock()
        self._left = threading.Event()
        self._verdict: InstepError | None = None
        self._stacks = offer_stacks(page.folder, rank)
        self.record[STEP], self.record[FINISHED], self.record[TIMEOUT] = -1, 0, stall_timeout
        self.record[PID] = os.getpid()
        self._heart = threading.Thread(target=self._beat, name="instep-heartbeat", daemon=True)
        self._heart.start()

    def check(self) -> None:
        """Raise the job's failure, if there is one."""
        if self.record[ALARM] and (verdict := self.await_verdict()):
            raise verdict from None

    def verdict(self) -> InstepError | None:
        if self._verdict is None and self.record[ALARM] > 0:
            self._verdict = as_error(self.page.read("verdict"))
        return self._verdict

    def file(self, error: BaseException, **details: Any) -> None:
        if not self.record[ALARM]:
            file_error(self.page.folder, self.rank, error, **details)

    def post_named(self) -> None:
        with self._posting, suppress(OSError):
            reports = {group: report for group, ask in self.named.copy().items() if (report := ask())}
            if reports != self._named_posted:
                self.page.write(f"named-{self.rank}", reports)
                self._named_posted = reports

    def await_verdict(self) -> InstepError | None:
        deadline = time.monotonic() + _VERDICT_SECONDS
        while not self.verdict() and time.monotonic() < deadline:
            time.sleep(0.02)
        return self.verdict()

    def fail(self, error: BaseException, **details: Any) -> NoReturn:
        """File this error, and raise the job's first failure, which may be another rank's."""
        self.file(error, **details)
        if verdict := self.await_verdict():
            raise verdict from None
        raise RankError(f"rank {self.rank} failed, and the watchdog did not answer: {error}") from error

    def leave(self) -> None:
        if not self._left.is_set():
            self._left.set()
            self.verdict()  # The status page's folder may be gone as soon as every rank has finished.
            self.record[FINISHED] = 1
            faulthandler.unregister(STACK_SIGNAL)
            os.close(self._stacks)
            self._heart.join()  # Until it ends, that thread holds the status page's descriptor.

    def _beat(self) -> None:
        alarmed = 0
        while not self._left.wait(_HEARTBEAT_SECONDS):
            self.post_named()
            self.record[HEARTBEAT] += 1
            alarmed += self.verdict() is not None
            for end_wait in self.on_failure if alarmed == 1 else ():
                end_wait()
            if alarmed > _BEATS_TO_UNWIND:  # The main thread is somewhere that an exception cannot reach.
                exit_now(int(self.record[ALARM]))


def offer_stacks(folder: Path, rank: int) -> int:
    """Write every thread's stack on a signal. faulthandler needs no GIL, so a frozen rank answers too."""
    descriptor = os.open(folder / f"stack-{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)
    (folder / f"pid-{rank}").write_text(str(os.getpid()))
    return descriptor


def error_fields(error: BaseException) -> dict[str, Any]:
    """An error as the watchdog wants it. The start-up hook of `instep run` writes the same fields."""
    return {
        "type": "InputError" if isinstance(error, InputError) else type(error).__name__,
        "text": str(error),
        "traceback": "".join(traceback.format_exception(error)),
        "frames": [[f.filename, f.lineno, f.name] for f in traceback.extract_tb(error.__traceback__)],
        "time": time.time(),
        "pid": os.getpid(),
    }


def file_error(folder: Path, rank: int, error: BaseException, **details: Any) -> None:
    path = folder / f"error-{rank}"
    with suppress(OSError):  # The job is over and its status page is gone.
        if not path.exists():
            path.write_text(json.dumps(error_fields(error) | details))


def as_error(failure: dict[str, Any] | None) -> InstepError:
    """The exception for a failure. `shown` says that the watchdog has already printed it."""
    failure = dict(failure or {"message": "the job has failed."})
    shown = failure.pop("shown", False)
    message = failure["message"]
    error = InputError(message) if failure.get("cause") == "input" else RankError(message, failure)
    vars(error).update(shown=shown, failure=failure)
    return error


def exit_now(code: int) -> NoReturn:
    """End without the interpreter's teardown, which is slow with torch and can block in a broken group."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)
