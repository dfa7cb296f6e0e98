"""What a thread's frames tell: the user's line, and whether the thread is getting anywhere."""

from __future__ import annotations

import dis
import functools
import os
import re
import sys
import sysconfig
import threading
from pathlib import Path
from types import CodeType, FrameType

_HERE = str(Path(__file__).parent)


def is_working(frame: FrameType | None, share: float) -> bool:
    """Whether a thread that is at `frame`, and has lately used that share of a core, is making progress.

    A script cannot say so itself. Code that runs at all is getting somewhere, unless its innermost loop is a
    `while`, which is how a program polls or spins. There it must be busy in the calls that it makes.
    """
    innermost = frame
    while frame and share:
        loops = [loop for loop in _loops(frame.f_code) if loop[0] <= frame.f_lasti <= loop[1]]
        if loops:
            first, last, is_for = min(loops, key=lambda loop: loop[1] - loop[0])
            return is_for or (share > 0.05 and not (frame is innermost and frame.f_lasti in (first, last)))
        frame = frame.f_back
    return share > 0


@functools.lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[tuple[int, int, bool]]:
    """Each loop's first and last offset, and whether it is a `for`."""
    steps = list(dis.get_instructions(code))
    names = {step.offset: step.opname for step in steps if step.opname != "EXTENDED_ARG"}
    return [
        (step.argval, step.offset, names.get(step.argval, names.get(step.argval + 2)) == "FOR_ITER")
        for step in steps
        if "JUMP" in step.opname and "NO_INTERRUPT" not in step.opname and step.argval <= step.offset
    ]


@functools.lru_cache(maxsize=None)  # noqa: UP033  Python 3.8 has no `cache`.
def is_library(file: str) -> bool:
    """Whether this file came with Python or was installed, and so is not where a user would look."""
    if file.startswith(("<frozen", sysconfig.get_path("stdlib"))) or re.search(
        r"/(site|dist)-packages/", file
    ):
        return True
    packages = [folder for folder in Path(file).parents if os.access(folder / "__init__.py", os.F_OK)]
    return bool(packages) and any(packages[-1].parent.glob("*.dist-info"))


def users_frame(innermost: FrameType, main_thread: int | None = None) -> FrameType:
    """The innermost of the user's own, in this thread or else the main one, or else the caller of torch."""
    frame: FrameType | None = innermost
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith(_HERE) and not is_library(file):
            return frame
        frame = frame.f_back
    if main_thread is not None and main_thread != threading.get_ident():
        return users_frame(sys._current_frames().get(main_thread, innermost))
    while innermost.f_back and re.search(r"/(torch|in_rank)/", innermost.f_code.co_filename):
        innermost = innermost.f_back
    return innermost


def place(frame: FrameType) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} in {frame.f_code.co_name}"
