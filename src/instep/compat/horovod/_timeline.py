"""Horovod's timeline: rank 0's trace, in a file of the script's choice."""

import os
from pathlib import Path

from instep._ranks.world import World


class Timeline:
    """Under --profile a trace is being recorded already. It goes on, and the file gets a copy."""

    def __init__(self, world: World, path: str | os.PathLike[str]) -> None:
        self.path, self._world = Path(path).absolute(), world
        self._is_own = world._clock.trace is None
        if self._is_own:
            world.start_trace(self.path.parent)

    def finish(self) -> None:
        clock = self._world._clock
        trace, clock.trace = clock.trace, None if self._is_own else clock.trace
        if trace:
            trace.write(self._world.account(), self.path)
