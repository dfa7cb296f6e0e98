"""Run a function as this process's rank: alone, or under a launcher that has already started the others."""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from instep._base.errors import RankError
from instep._base.host.signals import catching
from instep._ranks.watchdog import failure
from instep._ranks.watchdog.client import as_error, error_fields
from instep._ranks.watchdog.judge import raised
from instep._ranks.watchdog.status import Status
from instep._ranks.world import current, failing_together, init, join, placement
from instep._ranks.world.rank_log import logging_to


def run_here(
    function: Callable[..., Any],
    /,
    *args: Any,
    folder: str | os.PathLike[str],
    threads: int | None = None,
    backend: str = "auto",
    device: str = "cpu",
    stall_timeout: float | None = None,
) -> Any:
    """`function(*args)`, with this rank's log, and any failure, written in `folder`."""
    folder, world = Path(folder), current()
    options: dict[str, Any] = {
        "threads": threads,
        "backend": backend,
        "device": device,
        "stall_timeout": stall_timeout,
    }
    rank, size = (world.rank, world.size) if world else placement()[:2]
    with logging_to(folder / f"logs/rank-{rank}.log", quiet=rank > 0), interrupting_on_sigterm(size == 1):
        if rank == 0:
            (folder / failure.FILE).unlink(missing_ok=True)
        if size == 1:
            with join(**options):
                return _run_alone(function, args, folder)
        try:
            init(**options)._begin_job()
        except RankError as error:
            failure.save(error.failure, folder if error.failure else None)
            raise
        with failing_together(folder / "logs"):
            return function(*args)


def _run_alone(function: Callable[..., Any], args: tuple[Any, ...], folder: Path) -> Any:
    try:
        return function(*args)
    except Exception as error:
        step = world.step if (world := current()) else None
        status = Status(0, socket.gethostname(), os.getpid(), step=step, error=error_fields(error))
        report = failure.describe(raised(status), {}, folder / "logs")
        failure.save(report, folder)
        if report["cause"] == "input":
            raise
        raise as_error(report) from error


def interrupting_on_sigterm(wanted: bool = True) -> AbstractContextManager[None]:
    """Let SIGTERM unwind the stack as Ctrl-C does, unless the program has its own plans for it."""
    is_free = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return catching([signal.SIGTERM] if wanted and is_free else [], signal.default_int_handler)
