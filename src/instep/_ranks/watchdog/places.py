"""The line of the user's that a stack points to."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from instep._ranks.watchdog.torch_distributed.in_rank.frames import is_library

_PACKAGE = Path(__file__).parents[2]
_PLUMBING = (*(str(_PACKAGE / part) for part in ("_ranks", "compat", "_base/workers.py")), "<frozen")


def frames_in(dump: str) -> list[tuple[str, int, str]]:
    """The main thread's frames, outermost first, from faulthandler's text, which lists that thread last."""
    main_thread = re.split(r"^(?:Current thread|Thread) 0x.*$", dump, flags=re.MULTILINE)[-1]
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', main_thread)
    return [(file, int(line), function) for file, line, function in reversed(found)]


def place_in(frames: Sequence[Sequence[Any]]) -> str | None:
    """The line that the user would look at: the innermost of their own, or failing that of instep's."""
    frames = [frame for frame in frames if not frame[0].startswith(_PLUMBING)]
    own = [frame for frame in frames if frame[0].startswith(str(_PACKAGE)) or not is_library(frame[0])]
    chosen = [frame for frame in own if frame[0] != "<string>"] or frames
    return f"{Path(chosen[-1][0]).name}:{chosen[-1][1]} in {chosen[-1][2]}" if chosen else None
