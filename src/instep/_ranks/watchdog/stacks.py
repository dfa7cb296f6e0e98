"""Have another process write its Python stacks, and read them once they are whole."""

import ctypes
import os
import re
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from instep._ranks.watchdog.client import STACK_SIGNAL

_SECONDS_TO_ANSWER = 1.0
# A dump has no end mark, but the thread that took the signal comes last.
_LAST_THREAD = re.compile(r"^Current thread .*\n.+\n", re.MULTILINE)


def ask(pid: int, path: Path) -> None:
    """`path` is the file to which that process appends its stacks.

    The signal goes to the main thread, which then cannot move while it is described. Sent to a stopped
    process as a whole, it would go to whichever thread woke first.
    """
    os.truncate(path, 0)
    signal_thread = getattr(ctypes.CDLL(None), "tgkill", None)  # Linux, from glibc 2.30.
    if signal_thread is None or signal_thread(pid, pid, STACK_SIGNAL) != 0:
        os.kill(pid, STACK_SIGNAL)


def collect(paths: Mapping[int, Path], asked: Collection[int]) -> dict[int, str]:
    """The text of each rank's file, once the ranks that were asked have answered or had their time."""
    deadline, before = time.monotonic() + _SECONDS_TO_ANSWER, None
    while True:
        overdue = time.monotonic() > deadline
        stacks = {rank: path.read_text(errors="replace") for rank, path in paths.items() if path.exists()}
        answered = stacks == before and all(_LAST_THREAD.search(stacks.get(rank, "")) for rank in asked)
        if not asked or answered or overdue:
            return stacks
        before = stacks
        time.sleep(0.03)
