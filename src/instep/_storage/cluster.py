"""Where the ranks run: started by instep, on one host or several, or already started by a site's launcher."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from instep._base.errors import InputError
from instep._base.host.machine import usable_memory
from instep._ranks.launch import Ranks, run_here
from instep._ranks.launch.hosts import deal
from instep._ranks.world import init, placement
from instep._runs import Claim, claim, claim_on_rank_0

_RANK_BYTES = 2**24


@dataclass(frozen=True)
class Cluster:
    hosts: tuple[str, ...] = ()
    remote_shell: str | None = None
    stall_timeout: float = 60.0

    def most_ranks(self, per_host: int) -> int:
        """The hosts' slots where any are given, as in `a:4,b:2`, and otherwise `per_host` on each."""
        dealt = deal(None, self.hosts)
        if any(":" in host for host in self.hosts):
            return sum(len(host.ranks) for host in dealt)
        return per_host * len(dealt)

    def claim(self, folder: Path, writes: Sequence[str] = ()) -> AbstractContextManager[Claim]:
        """The folder for the ranks' logs, a failure's report and `writes`."""
        names = ["logs", "failure.json", *writes]
        if placement().size == 1:
            return claim(folder, names, "results_dir")
        return claim_on_rank_0(init(stall_timeout=self.stall_timeout), folder, names, "results_dir")

    def run(self, function: Callable[[Any], Any], job: Any, ranks: int, folder: Path) -> list[Any] | None:
        """`function(job)` on every rank, and its results. Under a launcher, only rank 0 gets them."""
        place = placement()
        if place.launcher:
            if place.size != ranks:
                raise InputError(
                    f"-n is {ranks}, but {place.launcher} started {place.size} ranks. Leave -n out."
                )
            results = run_here(_gathered, function, job, folder=folder, stall_timeout=self.stall_timeout)
            return None if place.rank else results
        most = usable_memory() // _RANK_BYTES
        if ranks > most and set(self.hosts) <= {"localhost", "127.0.0.1"}:
            raise InputError(f"This host has memory for about {most} ranks, not {ranks}. Add --hosts.")
        with Ranks(
            ranks,
            preload=[function.__module__, *["torch"] * (ranks > 1)],  # for the barrier
            threads=1,
            hosts=self.hosts,
            remote_shell=self.remote_shell,
            stall_timeout=self.stall_timeout,
        ) as team:
            return team.run(function, job, folder=folder)


def _gathered(function: Callable[[Any], Any], job: Any) -> list[Any]:
    return init().gather_values(function(job), name="results")
