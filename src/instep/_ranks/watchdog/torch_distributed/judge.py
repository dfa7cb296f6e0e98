"""Decide from the ledger whether ranks disagree or wait in vain in torch.distributed. No input or output."""

import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from instep._ranks.watchdog.judge import (
    CAUSE_SECONDS,
    MAJORITY_SECONDS,
    SILENT_SECONDS,
    Judge,
    Verdict,
    exited,
    is_consequence,
    stalled,
)
from instep._ranks.watchdog.named import Wait, deadlocked
from instep._ranks.watchdog.status import Status
from instep._ranks.watchdog.torch_distributed.ledger import Call, Channel, Ledger, Pending
from instep._ranks.watchdog.wording import identify, name_ranks

_SAME_CALLS = (
    "Every rank must call the same collectives in the same order, with the same dtype and size: "
    "look for uneven numbers of batches, or a branch that only some ranks take."
)

_MOST_LINES = 8
_STORE_SECONDS = 120.0  # The store imports torch when the first rank connects, which can be slow.


class TorchJudge:
    """A second opinion, after `judge`, whose clock and notices it shares."""

    def __init__(self, judge: Judge) -> None:
        self.ledger, self._judge, self._age = Ledger(), judge, judge.age
        self._noticed: set[tuple[Channel, int]] = set()

    def __call__(self, ranks: Sequence[Status], first: Verdict | None) -> Verdict | None:
        if not self.ledger.last or any(rank.torch and rank.torch["gave_up"] for rank in ranks):
            return first
        # gloo answers a mismatch with an abort or a RuntimeError. Any other error is the script's own.
        own_error = first and first.error and not first.error["type"].startswith(("RuntimeError", "Dist"))
        if self.ledger.mismatch and not own_error:
            channel, number = self.ledger.mismatch
            heard = len(channel.calls[number]) == len(channel.ranks)
            settled = heard or self._age("torch mismatch", 0, True) > MAJORITY_SECONDS
            return _mismatch(channel, number, len(ranks)) if settled else None
        pending = self.ledger.pending()
        lost_peer = any(map(is_consequence, ranks)) and (
            not first or first.cause == "exited" or (first.error and is_consequence(ranks[first.ranks[0]]))
        )
        aborted = first and first.cause == "signal" and ranks[first.ranks[0]].exit_code == -signal.SIGABRT
        if lost_peer or aborted:
            # Either may follow from a mismatch, whose other side is described only as that rank fails too.
            if self._age("torch failure", 0, True) < MAJORITY_SECONDS and not all(
                rank.gone for rank in ranks
            ):
                return None
            return (None if aborted else self._left_behind(ranks, pending)) or first
        if first:
            name = next((calls[0].call.name for calls in pending.values()), None)
            return replace(first, collective=first.collective or name)
        return self._stall(ranks, pending)

    def _left_behind(self, ranks: Sequence[Status], pending: Mapping[int, list[Pending]]) -> Verdict | None:
        """A rank's collective has raised, as its peer went away or torch's own timeout ran out."""
        for rank in filter(is_consequence, ranks):
            for wait in pending.get(rank.rank, ()):
                # A rank that left abruptly has not counted its last calls, so go by the one that failed.
                number = max(n for n, calls in wait.channel.calls.items() if rank.rank in calls)
                wait = wait._replace(number=number, call=wait.channel.calls[number][rank.rank])
                absent = [ranks[n] for n in wait.absent if not is_consequence(ranks[n])]
                if left := [status for status in absent if status.gone]:
                    return self._exited(left, wait, pending, len(ranks))
                if absent and rank.error and self._age("lost", 0, True) > CAUSE_SECONDS:
                    headline = (
                        f"{identify(absent)} did not reach {_name(wait, len(ranks))}. "
                        f"{_waiting(wait, pending)} Rank {rank.rank} raised {rank.error['type']}: "
                        f"{rank.error['text'].strip()[:200]}"
                    )
                    return stalled(absent, False, headline, wait.call.name, "")
        return None

    def _stall(self, ranks: Sequence[Status], pending: Mapping[int, list[Pending]]) -> Verdict | None:
        timeout, alive = self._judge.stall_timeout, {rank.rank: rank for rank in ranks if not rank.gone}

        def ages(what: str, of: Callable[[Status, Mapping[str, Any]], Any]) -> dict[int, float]:
            return {n: self._age(what, n, of(rank, rank.torch or {})) for n, rank in alive.items()}

        # Every age is taken at every call, as it counts from when its value was first seen.
        quiet = ages("torch calls", lambda _, torch: torch.get("issued"))
        still = ages("torch thread", lambda _, torch: (torch.get("issued"), torch.get("activity")))
        inside = ages("torch inside", lambda _, torch: (torch.get("issued"), torch.get("inside")))
        inside = {n: age for n, age in inside.items() if (alive[n].torch or {}).get("inside")}
        silent = ages("torch beats", lambda _, torch: torch.get("beats"))
        asleep = ages("torch ran", lambda _, torch: torch.get("ran") or object())
        idle = ages(
            "torch work",
            lambda r, torch: (r.entered, r.progress, r.mebibytes, torch.get("activity"), torch.get("helped")),
        )

        def waited(n: int, wait: Pending) -> float:
            """A call may be asynchronous, so only a rank that does nothing else waits. On a GPU it spins."""
            if wait.channel.connects:
                return inside.get(n, 0.0)
            return (still if wait.call.device == "cpu" else quiet)[n]

        waits = {}
        for n in alive.keys() & pending.keys():
            for wait in pending[n]:
                # A rank that joined the group with no recorder, as under `python -I`, only seems absent.
                if not wait.channel.connects and not self.ledger.last.keys() >= set(wait.absent):
                    continue
                left = [ranks[other] for other in wait.absent if other not in alive]
                if left and (inside.get(n, 0) > CAUSE_SECONDS or waited(n, wait) > timeout):
                    return self._exited(left, wait, pending, len(ranks))
                if not left and waited(n, wait) > min(timeout / 2, SILENT_SECONDS):
                    waits[n] = wait
        for n, wait in waits.items():
            if waited(n, wait) <= timeout:
                continue
            missing = [alive[other] for other in wait.absent if other not in waits]
            if culprits := [rank for rank in missing if idle[rank.rank] > timeout]:
                headline = (
                    f"{identify(culprits)} {'has' if len(culprits) == 1 else 'have'} not reached "
                    f"{_name(wait, len(ranks))} after {timeout:g} s. {_waiting(wait, pending)}"
                )
                beating = (culprits[0].torch or {}).get("beats")
                frozen = bool(beating) and silent[culprits[0].rank] > min(SILENT_SECONDS, 0.75 * timeout)
                return stalled(culprits, frozen, headline, wait.call.name, "print a line")
            if missing and waited(n, wait) > timeout + SILENT_SECONDS and wait[:2] not in self._noticed:
                self._noticed.add(wait[:2])
                slow = name_ranks(rank.rank for rank in missing)
                self._judge.notices.append(
                    f'"{wait.call.name}" at {wait.call.place} still waits for {slow}: slow, but progressing.'
                )
        overdue = {n: wait for n, wait in waits.items() if waited(n, wait) > timeout}
        if cycle := deadlocked({n: Wait("", "", 0, False, True, w.absent) for n, w in overdue.items()}):
            return _deadlock({n: overdue[n] for n in cycle}, timeout)
        starting = all(call.name == "init_process_group" for call in self.ledger.last.values())
        timeout += _STORE_SECONDS * starting
        if alive and not waits and all(min(inside.get(n, 0), idle[n]) > timeout for n in alive):
            calls = {n: call for n, call in self.ledger.last.items() if n in alive}
            lines = _sides({n: f'"{call.name}" at {call.place}' for n, call in calls.items()})
            headline = "\n".join([f"all ranks have been inside torch.distributed for {timeout:g} s.", *lines])
            advice = "Check the network between the hosts, and that all ranks make their groups in one order."
            return Verdict(
                "stall", "network", [], headline, next((c.name for c in calls.values()), None), advice
            )
        # Nobody waits for it, but nothing in it can run again. gloo's teardown sometimes ends so.
        limit = timeout + SILENT_SECONDS
        dead = [r for n, r in alive.items() if not r.stopped and min(silent[n], asleep[n], idle[n]) > limit]
        if dead and not waits:
            headline = f"{identify(dead)} has slept for {timeout:g} s, and let none of its threads run."
            return stalled(dead, True, headline, None, "print a line")
        return None

    def _exited(
        self, left: list[Status], wait: Pending, pending: Mapping[int, list[Pending]], size: int
    ) -> Verdict:
        headline = f"{identify(left)} exited before {_name(wait, size)}. {_waiting(wait, pending)}"
        return exited(left, headline, wait.call.name)


def _name(wait: Pending, size: int) -> str:
    channel = wait.channel
    if channel.is_message:
        return f"its end of message {wait.number} from rank {channel.ranks[0]} to rank {channel.ranks[1]}"
    return f'"{wait.call.name}"' + ("" if channel.connects else f" ({_position(channel, wait.number, size)})")


def _position(channel: Channel, number: int, size: int) -> str:
    return f"call {number}" + (f" in the group of {name_ranks(channel.ranks)}" * (len(channel.ranks) < size))


def _waiting(wait: Pending, pending: Mapping[int, list[Pending]]) -> str:
    places = {n: w.call.place for n, waits in pending.items() for w in waits if w.channel is wait.channel}
    places |= {n: call.place for n, call in wait.channel.calls[wait.number].items() if n in places}
    return " ".join(
        f"{name_ranks(ranks).capitalize()} {'is' if len(ranks) == 1 else 'are'} waiting at {place}."
        for place, ranks in _holders(places)[:_MOST_LINES]
    )


def _holders(values: Mapping[int, Any]) -> list[tuple[Any, list[int]]]:
    """Each value with its ranks, the commonest first."""
    holders: dict[Any, list[int]] = {}
    for rank, value in sorted(values.items()):
        holders.setdefault(value, []).append(rank)
    return sorted(holders.items(), key=lambda side: -len(side[1]))


def _sides(texts: Mapping[int, str]) -> list[str]:
    return [f"  {name_ranks(ranks)}: {text}" for text, ranks in _holders(texts)[:_MOST_LINES]]


def _outvoted(calls: Mapping[int, Any]) -> list[int]:
    """Those that differ from most ranks. With no majority, all."""
    sides = [ranks for _, ranks in _holders(calls)]
    return sorted(
        rank for ranks in sides[len(sides) > 1 and len(sides[0]) > len(sides[1]) :] for rank in ranks
    )


def _mismatch(channel: Channel, number: int, size: int) -> Verdict:
    calls: dict[int, Call] = channel.calls[number]
    lines = _sides({n: f'"{call.name}"{call.option}{call.data} at {call.place}' for n, call in calls.items()})
    headline = "\n".join(
        [f"ranks entered different collectives, at {_position(channel, number, size)}.", *lines]
    )
    kinds = {n: next(other for other in calls.values() if other.matches(call)) for n, call in calls.items()}
    return Verdict(
        "mismatch", "mismatch", _outvoted(kinds), headline, _holders(kinds)[0][0].name, _SAME_CALLS
    )


def _deadlock(waits: Mapping[int, Pending], timeout: float) -> Verdict:
    texts = {
        n: f'"{wait.call.name}" at {wait.call.place} waits for {name_ranks(wait.absent)}'
        for n, wait in waits.items()
    }
    headline = "\n".join([f"ranks have waited for each other for {timeout:g} s.", *_sides(texts)])
    at_fault = _outvoted({n: wait.channel for n, wait in waits.items()})
    advice = "They are in different groups or messages. Ranks must use those that they share in one order."
    return Verdict("mismatch", "mismatch", at_fault, headline, waits[min(waits)].call.name, advice)
