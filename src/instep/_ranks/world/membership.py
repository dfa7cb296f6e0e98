"""Becoming a rank, for the life of the process or for a while, and ceasing to be one."""

import atexit
import faulthandler
import fcntl
import os
import stat
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType

from instep._base.errors import InputError, RankError
from instep._base.host.machine import start_ticks
from instep._ranks.watchdog.client import WatchdogClient, exit_now
from instep._ranks.watchdog.status_page import ALARM, TIMEOUT
from instep._ranks.world.connect import Request, connect
from instep._ranks.world.environment import Placement, placement, stall_timeout_from
from instep._ranks.world.rank_log import logging_to
from instep._ranks.world.rendezvous import Exchange
from instep._ranks.world.world import World

_world: World | None = None
_watchdog: WatchdogClient | None = None
_until_exit = ExitStack()


def current() -> World | None:
    """The world of this process, if it has one."""
    return _world


def init(
    *,
    backend: str = "auto",
    device: str | None = None,
    threads: int | None = None,
    stall_timeout: float | None = None,
) -> World:
    """Join the job that started this process, under any launcher, or be a job of one rank.

    Later calls return the same World. `backend` is auto, gloo, nccl or mpi. `device` is cpu (the default),
    cuda or auto; each rank of a host gets its own GPU. `threads` defaults to this rank's share of the cores.
    A rank that keeps others waiting for `stall_timeout` seconds (60), without progress, ends the job.
    """
    global _world, _watchdog
    if _world:
        if _watchdog and stall_timeout is not None:
            _watchdog.record[TIMEOUT] = stall_timeout_from(stall_timeout)
        return _world
    place = placement()
    request = Request(
        os.environ.get("INSTEP_BACKEND", "auto") if backend == "auto" else backend,
        device or os.environ.get("INSTEP_DEVICE", "cpu"),
        threads,
        stall_timeout_from(stall_timeout),
        _process_start() if place.launcher else time.perf_counter(),
    )
    try:
        _world, _watchdog = connect(place, request, _until_exit)
    except RankError:
        if place.launcher == "mpich":
            atexit.register(_abort_mpich)
        raise
    if folder := os.environ.get("INSTEP_TRACE"):
        _world.start_trace(folder)
    if _watchdog and place.launcher != "instep":
        _report_uncaught(_watchdog)
    atexit.register(_leave, os.getpid())
    return _world


@contextmanager
def join(
    *,
    rank: int = 0,
    size: int = 1,
    exchange: Exchange | None = None,
    logs: str | os.PathLike[str] | None = None,
    backend: str = "auto",
    device: str = "cpu",
    threads: int | None = None,
    stall_timeout: float | None = None,
) -> Iterator[World]:
    """Be a rank while inside, in a process that another engine started and may use again.

    `exchange` is that engine's allgather of text. Each rank writes `logs`/rank-N.log. With several ranks, a
    failure comes out of every rank that can still raise as the same RankError (or InputError), which tells of
    the first failure; it is also written to failure.json beside `logs`, on every host. A rank that has not
    left 2 seconds later is ended.
    """
    global _world, _watchdog
    if size > 1 and exchange is None:
        raise ValueError("several ranks need an exchange to find each other")
    folder = Path(logs).absolute() if logs else None
    timeout = stall_timeout_from(stall_timeout)
    request = Request(backend, device, threads, timeout, time.perf_counter(), folder and folder.parent)
    before = _world, _watchdog
    with ExitStack() as undo:
        if folder:
            undo.enter_context(logging_to(folder / f"rank-{rank}.log", quiet=False))
        world, _watchdog = connect(Placement(rank, size), request, undo, exchange)
        _world = world
        try:
            with failing_together(folder):
                yield world
        finally:
            _world, _watchdog = before
            world.finish_trace()


@contextmanager
def failing_together(logs: Path | None = None) -> Iterator[None]:
    """Tell the watchdog of an error inside, and raise the job's first failure, as the other ranks will.

    `logs` is named in the message, and failure.json is written beside it.
    """
    watchdog = _watchdog
    if watchdog and logs:
        watchdog.page.write("logs", str(logs.absolute()))
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if watchdog and isinstance(error, Exception):
            watchdog.fail(error)
        if watchdog:
            watchdog.file(error)
        raise


def _process_start() -> float:
    """When this rank was asked for, on perf_counter's clock, so that imports count as start-up."""
    if started := os.environ.get("INSTEP_STARTED"):
        return float(started)
    if (ticks := start_ticks(os.getpid())) is not None:
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
        return time.perf_counter() - max(age, 0.0)
    return time.perf_counter()


def _report_uncaught(watchdog: WatchdogClient) -> None:
    """Under another launcher: one message from the watchdog, in place of a traceback from every rank."""
    previous, pid = sys.excepthook, os.getpid()

    def report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != pid or not isinstance(error, Exception):
            previous(kind, error, trace)
            return
        if error is not watchdog.verdict():
            watchdog.file(error)
            if not isinstance(error, InputError):
                previous(kind, error, trace)
        if not watchdog.await_verdict():
            previous(kind, error, trace)

    sys.excepthook = report
    if not faulthandler.is_enabled():
        with suppress(OSError):
            faulthandler.enable(
                os.open(watchdog.page.folder / f"stack-{watchdog.rank}", os.O_WRONLY | os.O_APPEND)
            )


def _abort_mpich() -> None:
    """Its mpiexec would wait for a rank that never arrives. MPI_Abort needs MPI_Init, which waits too."""
    with suppress(KeyError, ValueError, OSError):
        sys.stderr.flush()
        deadline = time.monotonic() + 2.0
        while _unread(2) and time.monotonic() < deadline:
            time.sleep(0.02)
        time.sleep(0.3)  # It drops output that it has not yet passed on.
        os.write(int(os.environ["PMI_FD"]), b"cmd=abort exitcode=3\n")


def _unread(descriptor: int) -> bool:
    """Only a pipe tells whether its reader has taken all that was written."""
    is_pipe = stat.S_ISFIFO(os.fstat(descriptor).st_mode)
    return is_pipe and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))


def _leave(pid: int) -> None:
    if os.getpid() != pid or not _world:
        return
    _world.finish_trace()
    if _watchdog and _watchdog.record[ALARM]:
        exit_now(2 if isinstance(_watchdog.await_verdict(), InputError) else 3)
    _until_exit.close()
