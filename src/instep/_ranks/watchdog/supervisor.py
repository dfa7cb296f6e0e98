"""Hear every host's reports, and find out whether and why the job has failed."""

import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from instep._ranks.watchdog import failure
from instep._ranks.watchdog.judge import Judge, Verdict
from instep._ranks.watchdog.link import Link, Message, readable
from instep._ranks.watchdog.reporter import report_interval
from instep._ranks.watchdog.status import Status
from instep._ranks.watchdog.torch_distributed.judge import TorchJudge
from instep._ranks.watchdog.wording import name_ranks

_MOST_STACKS = 32
_LEAST_HOST_SILENCE = 5.0


class Supervisor:
    """`hear` is given the messages that are not the watchdog's own, each with its link."""

    def __init__(
        self,
        links: list[Link],
        size: int,
        stall_timeout: float,
        hear: Callable[[Link, Message], None] | None = None,
    ) -> None:
        self.links, self.statuses = links, [Status(rank) for rank in range(size)]
        self.run_logs: str | None = None  # Where the ranks say that they keep their own logs.
        self._judge, self._hear = Judge(stall_timeout), hear
        self._torch_judge = TorchJudge(self._judge)
        self._ranks: dict[Link, list[int]] = {}
        self._heard: dict[Link, float] = {}
        self._stacks: dict[int, str] = {}
        self._asked: set[Link] = set()
        self.now, self._last_tick = 0.0, time.monotonic()

    def expect(self, link: Link, ranks: Iterable[int]) -> None:
        """These ranks have started behind `link`, which may be lost before it first reports on them."""
        self._ranks[link], self._heard[link] = list(ranks), self.now

    def listen(self, seconds: float) -> None:
        ready = readable([link for link in self.links if link.open], seconds)
        # A long gap means that this process was suspended, and the ranks probably with it.
        tick = time.monotonic()
        self.now, self._last_tick = self.now + min(tick - self._last_tick, 1.0), tick
        for link in ready:
            self._heard[link] = self.now
            for message in link.receive():
                if message["kind"] == "statuses":
                    self._ranks[link] = [fields["rank"] for fields in message["statuses"]]
                    for fields in message["statuses"]:
                        self.statuses[fields["rank"]] = status = Status(**fields)
                        if status.torch:
                            self._torch_judge.ledger.note(status.rank, status.torch)
                elif message["kind"] == "stacks":
                    self._stacks |= {int(rank): stack for rank, stack in message["stacks"].items()}
                    self.run_logs = self.run_logs or message["logs"]
                    self._asked.discard(link)
                elif self._hear:
                    self._hear(link, message)

    def verdict(self) -> Verdict | None:
        if lost := self._lost_host():
            return lost
        verdict = self._torch_judge(self.statuses, self._judge(self.statuses, self.now))
        # The ranks of a host that has gone quiet only seem to stall. Either it answers, or it is the cause.
        overdue = 3 * report_interval(len(self.statuses), self.statuses, self._judge.stall_timeout)
        quiet = any(link.open and self.now - self._heard[link] > overdue for link in self._ranks)
        return (
            None if quiet and verdict and verdict.kind == "stall" and verdict.cause != "exited" else verdict
        )

    def take_notices(self) -> list[str]:
        notices, self._judge.notices = self._judge.notices, []
        return notices

    def tell(self, kind: str, **fields: Any) -> None:
        for link in self.links:
            if link.open:
                link.send(kind, **fields)

    def stacks(self, ranks: Iterable[int], *, wake: bool = False) -> dict[int, str]:
        self._stacks, self._asked = {}, set(self.links)
        self.tell("stacks", ranks=list(ranks), wake=wake)
        deadline = time.monotonic() + 2.0
        while any(link.open for link in self._asked) and time.monotonic() < deadline:
            self.listen(0.05)
        return self._stacks

    def explain(self, verdict: Verdict, logs: str | Path | None) -> dict[str, Any]:
        """The contents of failure.json, with the stacks of the ranks at fault and of some others."""
        ranks = list(dict.fromkeys([*verdict.ranks, *range(len(self.statuses))]))[:_MOST_STACKS]
        stacks = self.stacks(ranks, wake=True)
        raised = {s.rank: s.error for s in self.statuses if s.error and s.error.get("sequence") == -1}
        return failure.describe(verdict, stacks, logs or self.run_logs, raised)

    def _lost_host(self) -> Verdict | None:
        patience = max(self._judge.stall_timeout, _LEAST_HOST_SILENCE)
        for link, ranks in self._ranks.items():
            silent = self.now - self._heard[link] > patience
            if (silent or not link.open) and (lost := [r for r in ranks if not self.statuses[r].gone]):
                how = f"has not answered for {patience:g} s" if link.open else "was lost"
                host = link.name or self.statuses[lost[0]].host or socket.gethostname()
                headline = f"the host {host}, with {name_ranks(lost)}, {how}."
                waiting = next((status.collective for status in self.statuses if status.waiting), None)
                advice = "Check that the host is up, and the network to it."
                return Verdict("stall" if link.open else "killed", "host", lost, headline, waiting, advice)
        return None
