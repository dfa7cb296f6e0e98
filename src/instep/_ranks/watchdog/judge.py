"""Decide from the ranks' statuses whether the job has failed, and whose fault it is. No input or output."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from instep._base.spelling import command, setting, uses_flags
from instep._ranks.watchdog.named import deadlocked, waits_in
from instep._ranks.watchdog.status import Status
from instep._ranks.watchdog.wording import identify, name_ranks, signal_name

# How torch tells a rank that some other rank has gone. An OSError is from a connection of the user's own.
_PEER_LOST = re.compile(
    r"^(RuntimeError|Dist\w*Error) .*Connection (reset|closed) by (remote )?peer"
    r"|gloo/transport|remote process exited|DistNetworkError",
    re.DOTALL,
)
CAUSE_SECONDS = 3.0  # How long the cause of a lost connection gets to show itself.
MAJORITY_SECONDS = 1.5  # How long other ranks get to take sides in a mismatch.
SILENT_SECONDS = 3.0
_STALE_SECONDS = 1.5  # A rank posts its named operations with its heartbeat, so a silent one's are old news.


@dataclass(frozen=True)
class Verdict:
    kind: str  # error, killed, stall or mismatch
    cause: str
    ranks: list[int]
    headline: str
    collective: str | None = None
    advice: str = ""
    error: dict[str, Any] | None = field(default=None, repr=False)


class Judge:
    """Call it as statuses arrive. `now` is any clock that stands still while the whole job is suspended."""

    def __init__(self, stall_timeout: float) -> None:
        self.stall_timeout = stall_timeout
        self._seen: dict[tuple[str, int], tuple[Any, float]] = {}
        self._now, self._noticed, self._noticed_quiet = 0.0, 0, False
        self.notices: list[str] = []  # Of waits that are long, but no failure.

    def __call__(self, ranks: Sequence[Status], now: float) -> Verdict | None:
        self._now = now
        self.stall_timeout = max(rank.stall_timeout for rank in ranks) or self.stall_timeout
        if calls := _disagreement(ranks):
            # Whatever else has gone wrong, such as an abort in gloo, follows from this.
            heard = len(calls) == len(ranks) and not _still_unwinding(ranks)
            settled = heard or self.age("mismatch", 0, True) > MAJORITY_SECONDS
            return _mismatch(calls, ranks) if settled else None
        failure = self._first_failure(ranks) or _early_exit(ranks) or self._lost_peer(ranks)
        return failure or self._stall(ranks) or self._stall_by_name(ranks)

    def age(self, what: str, rank: int, value: Any) -> float:
        """For how long this value has not changed."""
        seen = self._seen.get((what, rank))
        if seen is None or seen[0] != value:
            seen = self._seen[what, rank] = (value, self._now)
        return self._now - seen[1]

    def _first_failure(self, ranks: Sequence[Status]) -> Verdict | None:
        failed = [rank for rank in ranks if _has_failed(rank) and not is_consequence(rank)]
        if not failed:
            return None
        first = min(failed, key=lambda rank: rank.error["time"] if rank.error else rank.ended or 0.0)
        waiting = next((rank.collective for rank in ranks if rank.waiting), None)
        return raised(first, waiting) if first.error else _died(first, waiting, alone=len(ranks) == 1)

    def _lost_peer(self, ranks: Sequence[Status]) -> Verdict | None:
        lost = [rank for rank in ranks if is_consequence(rank)]
        if not lost:
            return None
        first = min(lost, key=lambda rank: rank.error["time"] if rank.error else 0.0)
        if left := [rank for rank in ranks if rank.gone and not is_consequence(rank)]:
            if all(rank.ended for rank in left) or self.age("lost", 0, True) > CAUSE_SECONDS:
                where = f'"{first.collective}"' if first.collective else "a collective"
                headline = f"{identify(left)} exited while rank {first.rank} waits in {where}."
                if not first.collective and first.error:  # That is an inference, so give its evidence.
                    headline += f" It raised {first.error['type']}: {first.error['text'].strip()[:200]}"
                return exited(left, headline, first.collective or None)
        elif self.age("lost", 0, True) > CAUSE_SECONDS:
            return raised(first, first.collective or None)
        return None

    def _stall(self, ranks: Sequence[Status]) -> Verdict | None:
        timeout, alive = self.stall_timeout, [rank for rank in ranks if not rank.gone]
        moved = {r.rank: self.age("moved", r.rank, (r.entered, r.left)) for r in alive}
        idle = {r.rank: self.age("work", r.rank, (r.entered, r.left, r.progress, r.mebibytes)) for r in alive}
        silent = {r.rank: self.age("beat", r.rank, r.heartbeat) * r.joined for r in alive}
        paused = {r.rank: self.age("stop", r.rank, (r.stopped, r.heartbeat)) * r.stopped for r in alive}
        waiting = [rank for rank in alive if rank.waiting and moved[rank.rank] > timeout]
        front = max(waiting, key=lambda rank: rank.entered, default=None)
        step = f", step {front.step}," if front and front.step is not None else ""

        def frozen(rank: Status) -> bool:
            return rank.stopped or silent[rank.rank] > min(SILENT_SECONDS, 0.75 * timeout)

        if front and (missing := [r for r in alive if r.entered < front.entered and not r.waiting]):
            if culprits := [rank for rank in missing if idle[rank.rank] > timeout]:
                others = [rank.rank for rank in alive if rank.waiting]
                headline = (
                    f"{identify(culprits)} {'has' if len(culprits) == 1 else 'have'} not reached "
                    f'"{front.collective}"{step} after {timeout:g} s. '
                    f"{name_ranks(others).capitalize()} {'is' if len(others) == 1 else 'are'} waiting."
                )
                return stalled(culprits, frozen(culprits[0]), headline, front.collective)
            if self._noticed < front.entered and moved[front.rank] > timeout + SILENT_SECONDS:
                self._noticed, slow = front.entered, name_ranks(rank.rank for rank in missing)
                self.notices.append(
                    f'"{front.collective}"{step} still waits for {slow}: slow, but progressing.'
                )
        elif front:
            # Everyone has arrived. Connecting holds the GIL, so silence in "init" proves nothing.
            stuck = [r for r in alive if r.stopped] or [
                r for r in alive if frozen(r) and r.collective != "init"
            ]
            if stuck:
                headline = f'{identify(stuck)} has held up "{front.collective}"{step} for {timeout:g} s.'
                return stalled(stuck, True, headline, front.collective)
            if all(idle[rank.rank] > timeout for rank in alive):
                headline = f'all ranks have been inside "{front.collective}"{step} for {timeout:g} s.'
                advice = "Check the network between the hosts; GLOO_SOCKET_IFNAME chooses the interface."
                return Verdict("stall", "network", [], headline, front.collective, advice)
        elif (
            alive
            and not self._noticed_quiet
            and min(idle[r.rank] * (r.joined and not r.named) for r in alive) > timeout + SILENT_SECONDS
        ):
            self._noticed_quiet = True
            self.notices.append(
                f"no progress on {name_ranks(idle)} for {timeout:g} s. "
                "No rank waits in a collective, so the job goes on."
            )
        # With no collective of ours to go by, only a stopped process is surely not working.
        stopped = [rank for rank in alive if paused[rank.rank] > timeout + 1]
        if stopped and (len(stopped) < len(ranks) or len(ranks) == 1):
            name = next((rank.collective for rank in alive if rank.waiting), None)
            where = f', so "{name}" cannot end' if name else ""
            return stalled(stopped, True, f"{identify(stopped)} has not run for {timeout:g} s{where}.", name)
        return None

    def _stall_by_name(self, ranks: Sequence[Status]) -> Verdict | None:
        """The ages of work and heartbeats are those that `_stall` has just noted."""
        timeout, alive = self.stall_timeout, {rank.rank: rank for rank in ranks if not rank.gone}
        silent = {n: self.age("beat", n, r.heartbeat) > _STALE_SECONDS for n, r in alive.items()}
        waits = waits_in({n: r.named or {} for n, r in alive.items() if not silent[n]})
        ages = {n: self.age("wait", n, n in waits and (waits[n].name, waits[n].serial)) for n in alive}
        stuck = deadlocked(waits)
        patience = 2 * _STALE_SECONDS if all(wait.blocking for wait in stuck.values()) else timeout
        if self.age("cycle", 0, stuck) > patience and stuck:
            calls = {n: f"{wait.what}\t{wait.name}" for n, wait in stuck.items()}
            advice = "Each waits for an operation that another has not issued. Compare their names and order."
            return replace(_mismatch(calls, ranks), advice=advice)

        def idle(r: Status) -> bool:
            return self.age("work", r.rank, (r.entered, r.left, r.progress, r.mebibytes)) > timeout

        for wait in {wait.absent: wait for n, wait in waits.items() if ages[n] > timeout}.values():
            others = [n for n, theirs in waits.items() if theirs.name == wait.name]
            waiting = f"{name_ranks(others).capitalize()} {'is' if len(others) == 1 else 'are'} waiting."
            if left := [ranks[n] for n in wait.absent if n not in alive]:
                return exited(left, f'{identify(left)} exited before "{wait.name}". {waiting}', wait.name)
            if culprits := [alive[n] for n in wait.absent if n not in waits and idle(alive[n])]:
                headline = (
                    f"{identify(culprits)} {'has' if len(culprits) == 1 else 'have'} not reached "
                    f'"{wait.name}" after {timeout:g} s. {waiting}'
                )
                return stalled(culprits, silent[culprits[0].rank], headline, wait.name)
            if not wait.absent and all(idle(alive[n]) for n in others):
                headline = f'all its ranks have been inside "{wait.name}" for {timeout:g} s.'
                advice = "Check the network between the hosts; GLOO_SOCKET_IFNAME chooses the interface."
                return Verdict("stall", "network", [], headline, wait.name, advice)
        return None


def raised(rank: Status, collective: str | None = None) -> Verdict:
    assert rank.error
    if rank.error["type"] == "InputError":
        return Verdict("error", "input", [rank.rank], rank.error["text"], error=rank.error)
    text = rank.error["text"].strip()
    text = f": {text[:1000]}{'...' * (len(text) > 1000)}" if text else "."
    headline = f"{identify([rank])}{_at_step(rank)} raised {rank.error['type']}{text}"
    advice = ""
    if rank.error["text"] == "No module named 'horovod'":
        other_way = f", or start it with `{command('run', horovod=True)}`" * uses_flags()
        advice = f"Import instep.compat.horovod in its place{other_way}."
    return Verdict("error", "raised", [rank.rank], headline, collective, advice, rank.error)


def _has_failed(rank: Status) -> bool:
    if rank.error:
        return not rank.interrupted
    return (
        rank.ended is not None and rank.exit_code != 0 and (rank.exit_code is not None or not rank.finished)
    )


def is_consequence(rank: Status) -> bool:
    error = rank.error or {}
    return bool(error.get("consequence") or _PEER_LOST.search(f"{error.get('type')} {error.get('text')}"))


def _at_step(rank: Status) -> str:
    return "" if rank.step is None else f", at step {rank.step},"


def _died(rank: Status, collective: str | None, *, alone: bool) -> Verdict:
    who, code = identify([rank]) + _at_step(rank), rank.exit_code
    if code is not None and code > 0:
        return Verdict("error", "status", [rank.rank], f"{who} exited with status {code}.", collective)
    if rank.out_of_memory:
        headline = f"{who} was killed by SIGKILL from the out-of-memory killer."
        advice = f"Ask for more memory, or use {'fewer ranks on each host or ' * (not alone)}a smaller batch."
        return Verdict("killed", "out-of-memory", [rank.rank], headline, collective, advice)
    how = f"by {signal_name(-code)}" if code else "by a signal that only its launcher can name"
    return Verdict("killed", "signal", [rank.rank], f"{who} was killed {how}.", collective)


def _early_exit(ranks: Sequence[Status]) -> Verdict | None:
    front = max((rank for rank in ranks if rank.waiting), key=lambda rank: rank.entered, default=None)
    left = [r for r in ranks if front and r.gone and r.left < front.entered and not is_consequence(r)]
    if not front or not left:
        return None
    waiting = [rank.rank for rank in ranks if rank.waiting]
    verb = "was interrupted" if left[0].interrupted else "exited"
    headline = (
        f"{name_ranks(rank.rank for rank in left)} {verb} while {name_ranks(waiting)} "
        f'{"waits" if len(waiting) == 1 else "wait"} in "{front.collective}"{_at_step(front).rstrip(",")}.'
    )
    return exited(left, headline, front.collective)


def exited(left: Sequence[Status], headline: str, collective: str | None) -> Verdict:
    advice = "Every rank must make the same calls: look for uneven numbers of batches, or an early return."
    return Verdict("stall", "exited", [rank.rank for rank in left], headline, collective, advice)


def stalled(
    culprits: Sequence[Status],
    frozen: bool,
    headline: str,
    collective: str | None,
    sign_of_life: str = "call world.beat()",
) -> Verdict:
    remedy = f"raise {setting('stall_timeout')}, or {sign_of_life} as it goes"
    advice = f"If this step is meant to be slow, {remedy}." if sign_of_life else ""
    first, numbers = culprits[0], [rank.rank for rank in culprits]
    if first.stopped:
        state = f" Rank {first.rank} is frozen: it was stopped by SIGSTOP or a debugger."
        return Verdict("stall", "stopped", numbers, headline + state, collective)
    if frozen:
        state = f" Rank {first.rank} is frozen: it is in compiled code that holds the GIL."
        return Verdict("stall", "frozen", numbers, headline + state, collective, advice)
    return Verdict("stall", "busy", numbers, headline, collective, advice)


def _disagreement(ranks: Sequence[Status]) -> dict[int, str]:
    """Each rank's call, at the first sequence number where they are known to differ."""
    calls: dict[int, dict[int, str]] = {}
    for rank in ranks:
        if rank.call:
            calls.setdefault(rank.entered, {})[rank.rank] = rank.call
        if rank.error and "calls" in rank.error:
            calls.setdefault(rank.error["sequence"], {}).update(
                {int(r): c for r, c in rank.error["calls"].items()}
            )
    filed = {rank.error["sequence"] for rank in ranks if rank.error and "calls" in rank.error}
    return next((calls[n] for n in sorted(calls) if n in filed or len(set(calls[n].values())) > 1), {})


def _still_unwinding(ranks: Sequence[Status]) -> bool:
    """A mismatch of named operations is raised on every rank, and their errors say where they were."""
    filed = [rank.error for rank in ranks if rank.error]
    return len(filed) < len(ranks) and any(error.get("sequence") == -1 for error in filed)


def _mismatch(calls: dict[int, str], ranks: Sequence[Status]) -> Verdict:
    holders: dict[str, list[int]] = {}
    for rank, call in sorted(calls.items()):
        holders.setdefault(call, []).append(rank)
    sides = sorted(holders.items(), key=lambda side: -len(side[1]))
    outvoted = len(sides) > 1 and len(sides[0][1]) > len(sides[1][1])
    at_fault = sorted(rank for _, members in sides[outvoted:] for rank in members)
    lines = [f"ranks entered different collectives{_at_step(ranks[at_fault[0]]).rstrip(',')}."]
    for call, members in sides[:4]:
        what, _, name = call.partition("\t")
        lines.append(f'  {name_ranks(members)}: "{name}", {what}')
    advice = "Every rank must call the same collectives in the same order, with the same dtype and shape."
    return Verdict("mismatch", "mismatch", at_fault, "\n".join(lines), sides[0][0].partition("\t")[2], advice)
