"""torch's OpenMP team: the entry to it, and keeping it from spinning on cores that others need."""

import ctypes
import os
import resource
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

from instep._base.host.machine import seconds_without_core

_LOOK_EVERY = 0.05  # seconds
_LOOK_AGAIN = 1.0
_CROWDED = 0.15  # seconds without a core, over all threads, in each second


@cache
def torch_parallel() -> Any:
    """`parallel(function, argument, threads, 0)` on the runtime that torch is linked to, or None.

    torch must be imported.
    """
    try:
        parallel = ctypes.CDLL(sys.modules["torch._C"].__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


@contextmanager
def sleeping_waits() -> Iterator[None]:
    """Inside, an OpenMP thread that waits for another sleeps at once.

    GNU OpenMP spins for milliseconds, unless it has more threads than the process has CPUs. Its settings are
    read as it loads, which in a user's process was long ago. So a second team is made, and left asleep.
    """
    with ThreadPoolExecutor(1, "instep-idle-team") as owner:  # The team ends with the thread that made it.
        if parallel := torch_parallel():
            nothing = ctypes.CDLL(None).free
            owner.submit(parallel, nothing, None, len(os.sched_getaffinity(0)) + 1, 0).result()
        yield


@contextmanager
def yielding_when_crowded() -> Iterator[None]:
    """Spinning pays only while every thread has a core. The threads stay as many, so no result changes."""
    # OpenMP ends the process if a thread cannot start, and these limits count threads' stacks.
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    if limits != {resource.RLIM_INFINITY} or not Path("/proc/self/schedstat").exists():
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(done,), name="instep-crowding", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _watch(done: threading.Event) -> None:
    def crowded(seconds: float) -> bool:
        before, started = _seconds_without_core(), perf_counter()
        if done.wait(seconds):
            return False
        return _seconds_without_core() - before > _CROWDED * (perf_counter() - started)

    with suppress(RuntimeError):  # No thread can start: Python is exiting.
        while not done.is_set():
            # A look reads a file for each thread, and a large host has many.
            if crowded(max(_LOOK_EVERY, (os.cpu_count() or 1) / 200)) and "torch._C" in sys.modules:
                with sleeping_waits():
                    while crowded(_LOOK_AGAIN):
                        pass


def _seconds_without_core() -> float:
    return sum(seconds_without_core(f"self/task/{task.name}") for task in Path("/proc/self/task").iterdir())
