"""Some of a job's ranks, with a connection of their own, for operations that are matched by name.

Such operations have no place in the sequence of collectives, so each rank tells the watchdog which it has
issued and which it waits for. See watchdog/named.py.
"""

from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn

from instep._ranks.collectives.sequencer import Sequencer
from instep._ranks.collectives.transport import NEVER, TorchTransport
from instep._ranks.watchdog.status_page import PROGRESS
from instep._ranks.world.world import World


def open_group(world: World, ranks: list[int]) -> "Group | None":
    """Every rank of the job calls this. Those that are not in `ranks` get None."""
    group = Group(world, ranks) if world.rank in ranks else None
    if calls := world._calls:
        connect = group._connect if group and len(ranks) > 1 else lambda _: None
        calls.run("new group", f"opening a group of the ranks {ranks}", connect, calls)
    return group


class Group:
    """`rank` is this rank's place in `ranks`. A group of one has no transport.

    Its user sets `outstanding`, which the heartbeat calls. It gives None, or `issued` (names), `issues_all`
    (this rank stands in for any operation) and perhaps `wait`: the `name`, `what` and `serial` of an
    operation, whether it is `running`, and whether it is `blocking` all the threads that could issue another.
    """

    transport: TorchTransport

    def __init__(self, world: World, ranks: list[int]) -> None:
        self.ranks, self.size, self.rank = ranks, len(ranks), ranks.index(world.rank)
        self.outstanding: Callable[[], dict[str, Any] | None] = lambda: None
        self._world, self._label = world, ""
        self._watchdog: Any = None

    def book(self, name: str, began: float, agreed: float) -> None:
        """Account for a wait that ends now. Until all ranks had issued the operation, it was for them."""
        self._world._clock.book_collective(name, began, max(began, agreed), perf_counter())

    def moved(self, nbytes: int) -> None:
        """This also counts as progress."""
        self._world._bytes_moved += nbytes * (self.size > 1)
        self._world._record[PROGRESS] += 1

    def check(self) -> None:
        self._watchdog.check()

    def fail(self, error: Exception, **details: Any) -> NoReturn:
        self._watchdog.post_named()
        self._watchdog.fail(error, **details)
        raise error

    def explain(self, error: Exception, **details: Any) -> None:
        """`error` may be caught. If it, or one that quotes it, ends this rank, the report gets these."""
        self._watchdog.page.write(f"explained-{self._world.rank}", {"text": str(error), **details})

    def close(self) -> None:
        if self._watchdog:
            del self._watchdog.named[self._label]
            self._watchdog.on_failure.remove(self.transport.abort)
            self.transport.close()

    def _connect(self, calls: Sequencer) -> None:
        import torch.distributed as dist

        watchdog, label = calls._watchdog, f"group-{calls.sequence}"
        if calls.spans_hosts:
            store: Any = dist.PrefixStore(label, calls.store)
        else:
            store = dist.FileStore(str(watchdog.page.folder / f"store-{label}"), -1)
            store.set_timeout(NEVER)
        self.transport = TorchTransport(
            store, self.rank, self.size, calls.address, self._world.backend == "nccl"
        )
        self._watchdog, self._label = watchdog, label
        watchdog.on_failure.append(self.transport.abort)
        watchdog.named[label] = lambda: (report := self.outstanding()) and report | {"ranks": self.ranks}
        self.transport.barrier()
