"""The phrases that failure messages are made of."""

import re
import signal
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from instep._ranks.watchdog.status import Status
from instep._ranks.watchdog.torch_distributed.in_rank.frames import is_library

_PACKAGE = Path(__file__).parents[2]
_PLUMBING = (str(_PACKAGE / "_ranks"), str(_PACKAGE / "compat"), "<frozen")


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 1`, `ranks 0, 2 and 3`, `ranks 0-6 and 8-63`."""
    numbers, runs = sorted(ranks), list[list[int]]()
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    words = [word for run in runs for word in ([f"{run[0]}-{run[-1]}"] if len(run) > 3 else map(str, run))]
    if len(words) > 10:
        words[9:] = [f"others ({len(numbers)} in all)"]
    joined = f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)
    return f"rank {joined}" if len(numbers) == 1 else f"ranks {joined}"


def identify(statuses: Sequence[Status]) -> str:
    if len(statuses) == 1:
        return f"rank {statuses[0].rank} ({statuses[0].host}, pid {statuses[0].pid})"
    return name_ranks(status.rank for status in statuses)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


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
