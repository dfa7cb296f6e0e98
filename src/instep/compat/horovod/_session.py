"""What lasts from `init` to `shutdown`: the world, and the process sets with their channels."""

import atexit
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

from instep._base.errors import InputError
from instep._ranks import world as _world
from instep._ranks.world.groups import open_group
from instep.compat.horovod._channel import Channel
from instep.compat.horovod._operations import Barrier


class ProcessSet:
    """Some of the ranks. Give it to `init(process_sets=[...])` or `add_process_set` on every rank."""

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        ranks = list(ranks_or_comm) if isinstance(ranks_or_comm, Iterable) else [None]
        if not all(isinstance(rank, Integral) for rank in ranks):
            raise InputError(
                f"A ProcessSet takes a list of ranks, and was given {ranks_or_comm!r}. "
                "MPI communicators are not supported."
            )
        self.ranks: list[int] = sorted(map(int, ranks))
        self.process_set_id: int | None = None
        self.mpi_comm = None

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This rank's place in the set."""
        if self.process_set_id is None:
            return None
        return channel_of(self).group.rank

    def included(self) -> bool:
        return session().world.rank in self.ranks

    def __reduce__(self) -> Any:
        """The global set stays itself when a function that names it is sent to the ranks."""
        return "global_process_set" if self is global_process_set else (ProcessSet, (self.ranks,), vars(self))


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0


class Timeline:
    """Rank 0's trace, in the script's own file. A trace that --profile has begun goes on, and is copied."""

    def __init__(self, world: _world.World, path: str | os.PathLike[str]) -> None:
        self.path, self._world = Path(path).absolute(), world
        self._is_own = world._clock.trace is None
        if self._is_own:
            world.start_trace(self.path.parent)

    def finish(self) -> None:
        clock = self._world._clock
        trace, clock.trace = clock.trace, None if self._is_own else clock.trace
        if trace:
            trace.write(self._world.account(), self.path)


@dataclass
class Session:
    world: _world.World
    places: list[tuple[int, int]]  # Each rank's local rank, and how many share its host.
    forked: bool = False
    sets: dict[int, ProcessSet] = field(default_factory=dict)
    channels: dict[int, Channel] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    timeline: Timeline | None = None

    @property
    def across_hosts(self) -> tuple[int, int]:
        """This rank's place among those that have its local rank, one on each host, and their number."""
        alike = [rank for rank, (local, _) in enumerate(self.places) if local == self.world.local_rank]
        return alike.index(self.world.rank), len(alike)

    def number(self, kind: str) -> int:
        """0, 1, 2 and so on, for things that every rank makes in the same order."""
        self.counts[kind] = self.counts.get(kind, -1) + 1
        return self.counts[kind]


_session: Session | None = None


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Join the job that started this process, under any launcher. Process sets can be added at any time."""
    global _session
    if is_initialized():
        return
    _end(finish=False)
    world = _world.init()
    everyone = list(range(world.size))
    if (
        comm is not None
        and (comm if isinstance(comm, list) else [*range(getattr(comm, "size", 0))]) != everyone
    ):
        raise InputError("init(comm=...) with only some of the ranks is not supported. Use a ProcessSet.")
    places = world.gather_values([world.local_rank, world.local_size], "hvd.init")
    _session = Session(world, places)
    _set_variables(_session)
    if (path := os.environ.get("HOROVOD_TIMELINE")) and path != "DYNAMIC":
        start_timeline(path)
    global_process_set.ranks = everyone
    _open(global_process_set)
    atexit.unregister(_end_at_exit)
    atexit.register(_end_at_exit)  # After the world's, so that it runs first.
    for process_set in [] if isinstance(process_sets, str) else process_sets or []:
        if _find(process_set) is None:
            add_process_set(process_set)


def shutdown() -> None:
    """Finish what this rank has issued, and leave. `init` may be called again."""
    _end(finish=is_initialized())


def is_initialized() -> bool:
    return _session is not None and _session.world is _world.current()


def session() -> Session:
    if _session is None or _session.world is not _world.current():
        raise InputError("Horovod has not been initialized; call hvd.init() first.")
    return _session


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record rank 0's collectives, for a trace that `stop_timeline` or `shutdown` writes."""
    now = session()
    if now.world.rank == 0 and not (now.timeline and now.timeline.path == Path(file_path).absolute()):
        stop_timeline()
        now.timeline = Timeline(now.world, file_path)


def stop_timeline() -> None:
    timeline, session().timeline = session().timeline, None
    if timeline:
        timeline.finish()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Every rank calls this, members or not."""
    chosen = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    size, ranks = session().world.size, chosen.ranks
    if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= size:
        raise InputError(f"A process set has different ranks from 0 to {size - 1}, and this has {ranks}.")
    if _find(chosen) is not None:
        raise InputError(f"There is already a process set of the ranks {ranks}. Use that one.")
    _open(chosen)
    return chosen


def remove_process_set(process_set: ProcessSet) -> bool:
    """Every rank calls this. False if the set is the global one, or is not in use."""
    number = process_set.process_set_id
    if not number or number not in session().sets:
        return False
    what = f"removing the process set {process_set.ranks}"
    channel_of(global_process_set).run(Barrier("remove_process_set", what))
    if channel := session().channels.pop(number, None):
        channel.close(finish=True)
    session().sets.pop(number).process_set_id = None
    return True


def channel_of(process_set: ProcessSet) -> Channel:
    now = session()
    if now.forked:
        raise InputError("A process forked from a rank, such as a loader's worker, cannot use collectives.")
    number = process_set.process_set_id if isinstance(process_set, ProcessSet) else None
    if number in now.channels:
        return now.channels[number]
    if number not in now.sets:
        raise InputError(f"{process_set!r} is not in use. Pass it to add_process_set on every rank.")
    raise InputError(
        f"Rank {now.world.rank} is not in {process_set}. Check process_set.included() before using it."
    )


def set_numbered(process_set_id: int) -> ProcessSet:
    if process_set_id not in session().sets:
        raise InputError(f"No process set has the id {process_set_id!r}. Add it with add_process_set.")
    return session().sets[process_set_id]


def check_root(root_rank: Any, process_set: ProcessSet) -> int:
    if root_rank not in channel_of(process_set).group.ranks:
        raise InputError(f"root_rank is {root_rank!r}, which is not among the ranks of {process_set}.")
    return int(root_rank)


def _find(process_set: ProcessSet) -> ProcessSet | None:
    return next((known for known in session().sets.values() if known.ranks == process_set.ranks), None)


def _set_variables(now: Session) -> None:
    """`instep run --horovod` has set the first four already. Other launchers have not."""
    world, names = now.world, ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")
    place = world.rank, world.size, world.local_rank, world.local_size, *now.across_hosts
    os.environ.update({f"HOROVOD_{name}": str(number) for name, number in zip(names, place, strict=True)})
    os.environ["HOROVOD_HOSTNAME"] = world.host


def _open(process_set: ProcessSet) -> None:
    now = session()
    number = process_set.process_set_id = now.number("process set")
    now.sets[number] = process_set
    if group := open_group(now.world, process_set.ranks):
        now.channels[number] = Channel(group)


def _end(finish: bool) -> None:
    global _session
    ending, _session = _session, None
    if ending and not ending.forked:
        for channel in ending.channels.values():
            channel.close(finish)
        for number, process_set in ending.sets.items():
            process_set.process_set_id = None if number else 0
        if ending.timeline:
            ending.timeline.finish()


def _end_at_exit() -> None:
    _end(finish=is_initialized() and not hasattr(sys, "last_value"))


def _note_fork() -> None:
    if _session:
        _session.forked = True


os.register_at_fork(after_in_child=_note_fork)
