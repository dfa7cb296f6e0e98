"""Where a run's time went and what to try next, in words."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from instep._base.spelling import setting
from instep._report.record import dig, figure
from instep._report.units import count, duration, percent, prefixed

Account = Mapping[str, Any]

# Time in these is spent on other ranks, so it shows that a rank is late but never makes one late.
SHARED = ("wait", "communicate")
# A straggler's excess in a phase must pass all three: seconds, share of the run, share of the usual time.
LEAST_SECONDS, LEAST_OF_RUN, LEAST_OF_PHASE = 0.25, 0.1, 0.25
LEAST_WITHOUT_CORE = 0.15  # of the run

WORDS = {
    "startup": "start-up",
    "read": "reading",
    "batch": "cutting batches",
    "compute": "compute",
    "communicate": "communication",
    "wait": "waiting for other ranks",
    "evaluate": "evaluation",
    "checkpoint": "checkpoints",
    "other": "time outside any phase",
}
ALONE = {"communicate": "Send fewer messages: with one rank, a collective only copies its data."}
STRAGGLER_REMEDIES = {
    "startup": "Check what rank {rank} imports and loads before it joins, and from which file system.",
    "read": "Check the storage that rank {rank} reads from, and what else uses it.",
    "checkpoint": "Write checkpoints less often, or to faster storage.",
}
SLOW_RANK = (
    "Check {host} for other processes on rank {rank}'s cores, throttling, or a larger share of the work."
)


@dataclass(frozen=True)
class Straggler:
    account: Account
    phase: str
    usual: float
    held_up: float


def diagnose(result: Mapping[str, Any]) -> dict[str, Any]:
    """The diagnosis of a training run, from its result.json."""
    remedies = _training_remedies() | {"compute": _compute_remedy(result)} if result.get("config") else {}
    return _diagnosis(result.get("ranks") or [], remedies, list(_arithmetic(result)))


def diagnose_ranks(accounts: Sequence[Account], remedies: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The diagnosis of any job, from each rank's `World.account()`. `remedies` gives advice by phase."""
    return _diagnosis(accounts, remedies or {}, [])


def phase_means(accounts: Sequence[Account]) -> dict[str, float]:
    """Seconds in each phase, averaged over the ranks: instep's phases in order, then the user's."""
    present = dict.fromkeys(phase for account in accounts for phase in account.get("seconds") or {})
    phases = [phase for phase in WORDS if phase in present] + [p for p in present if p not in WORDS]
    return {phase: fmean(seconds_in(account, phase) for account in accounts) for phase in phases}


def seconds_in(account: Account, *phases: str) -> float:
    return sum(figure(account, "seconds", phase) or 0.0 for phase in phases)


def seconds_crowded_out(accounts: Sequence[Account]) -> float:
    """How long a rank was ready to run and had no core, or 0 if too briefly to matter."""
    lost = fmean([figure(account, "seconds_without_core") or 0 for account in accounts] or [0])
    return lost if lost >= max(LEAST_SECONDS, LEAST_WITHOUT_CORE * sum(phase_means(accounts).values())) else 0


def joules(accounts: Sequence[Account]) -> float | None:
    """Each rank reports its share of its host's counters."""
    return sum(figure(account, "joules") or 0.0 for account in accounts) or None


def in_words(phase: str) -> str:
    return WORDS.get(phase, f'the phase "{phase}"')


def _diagnosis(accounts: Sequence[Account], remedies: Mapping[str, str], extra: list[str]) -> dict[str, Any]:
    accounts = [account for account in accounts if account and account.get("seconds")]
    means = phase_means(accounts)
    if not sum(means.values()):
        return {"bottleneck": None, "straggler": None, "sentences": extra}
    straggler = _find_straggler(accounts, means)
    # The job ends when its slowest rank does, so that rank's time is the one to shorten.
    times = phase_means([straggler.account]) if straggler else means
    # A phase that took next to nothing is not worth a word of advice.
    notable = [phase for phase in times if times[phase] >= 0.05 * max(times.values())]
    ranked = sorted(notable, key=times.__getitem__, reverse=True)
    whose = f"rank {straggler.account['rank']}'s" if straggler else "the"
    sentences = [_bottleneck(times, ranked, whose)]
    if straggler:
        sentences.append(_lateness(straggler, len(accounts)))
    elif len(accounts) > 1:
        waiting = percent(means.get("wait", 0.0) / sum(means.values()))
        sentences.append(f"No one rank holds the others up; waiting is {waiting} of the time.")
    crowding = _crowding(accounts)
    sentences += [*crowding, *extra, *_resources(accounts, means)]
    advice = _advice(ranked, straggler, _remedies() | dict(remedies) | (ALONE if len(accounts) == 1 else {}))
    if crowding and not straggler:
        advice = _crowding_advice(accounts)
    sentences.append(f"To try next: {_lowered(advice)}")
    return {
        "bottleneck": ranked[0],
        "straggler": straggler and {"rank": straggler.account["rank"], "phase": straggler.phase},
        "sentences": sentences,
    }


def _find_straggler(accounts: Sequence[Account], means: Mapping[str, float]) -> Straggler | None:
    """The rank and phase furthest above the other ranks' median, if the others did wait for it."""
    if len(accounts) < 2:
        return None
    wall = sum(means.values())
    found: list[tuple[float, Straggler]] = []
    for phase in (phase for phase in means if phase not in SHARED):
        *others, slowest = sorted(accounts, key=lambda account: seconds_in(account, phase))
        usual = median(seconds_in(account, phase) for account in others)
        excess = seconds_in(slowest, phase) - usual
        held_up = _held_up(slowest, others, phase)
        # A long start-up must not hide a rank that is slow in every step after it.
        span = wall if phase == "startup" else wall - means.get("startup", 0.0)
        # Under some launchers a rank's wait for the others to start cannot be told from its own start.
        confirmed = held_up >= excess / 3 or phase == "startup"
        if confirmed and excess >= max(LEAST_SECONDS, LEAST_OF_RUN * span, LEAST_OF_PHASE * usual):
            found.append((excess, Straggler(slowest, phase, usual, held_up)))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _held_up(slowest: Account, others: Sequence[Account], phase: str) -> float:
    """How much longer the others spent in collectives."""
    if phase == "startup":
        return median(seconds_in(account, *SHARED) for account in others) - seconds_in(slowest, *SHARED)

    # Some of their waiting may have been for a late start. Their own work after it has none of that.
    def work(account: Account) -> float:
        return seconds_in(account, *account["seconds"].keys() - {"startup", *SHARED})

    return work(slowest) - median(map(work, others))


def _bottleneck(times: Mapping[str, float], ranked: Sequence[str], whose: str) -> str:
    wall = sum(times.values())
    first, *rest = ranked
    then = [f"{in_words(p)} ({percent(times[p] / wall)})" for p in rest[:2] if times[p] >= 0.05 * wall]
    return (
        f"The bottleneck is {in_words(first)}: {percent(times[first] / wall)} of {whose} {duration(wall)}"
        f"{', ahead of ' + ' and '.join(then) if then else ''}."
    )


def _lateness(straggler: Straggler, ranks: int) -> str:
    account = straggler.account
    host = f" ({account['host']})" if account.get("host") else ""
    others = "the other rank" if ranks == 2 else "the others"
    cost = f", and kept {others} waiting for {duration(straggler.held_up)}" if straggler.held_up > 0 else ""
    return (
        f"Rank {account['rank']}{host} is a straggler in {in_words(straggler.phase)}: it took "
        f"{duration(seconds_in(account, straggler.phase))} "
        f"where {others} took {duration(straggler.usual)}{cost}."
    )


def _crowding(accounts: Sequence[Account]) -> list[str]:
    """On a busy machine every phase looks slow, and advice about the job itself would mislead."""
    if not (lost := seconds_crowded_out(accounts)):
        return []
    return [f"The cores were crowded: a rank spent {duration(lost)} ready to run, with no core free."]


def _crowding_advice(accounts: Sequence[Account]) -> str:
    hosts = {account.get("host") for account in accounts}
    spare = ["ranks"] * (len(accounts) > len(hosts))
    spare += [setting("threads")] * any((figure(account, "threads") or 1) > 1 for account in accounts)
    fewer = f", or use fewer {' or '.join(spare)}" if spare else ""
    return f"Stop other programs{fewer}, so that each thread has a core."


def _resources(accounts: Sequence[Account], means: Mapping[str, float]) -> Iterator[str]:
    moved = fmean(figure(account, "bytes_moved") or 0 for account in accounts)
    if moved and len(accounts) > 1:
        busy = means.get("communicate", 0.0)
        rate = f", at {prefixed(moved / busy, 'B/s')} while communicating" if busy else ""
        yield f"Each rank moved {prefixed(moved, 'B')} through collectives{rate}."
    peaks = [figure(account, "peak_rss_bytes") or 0 for account in accounts]
    if max(peaks) and len(accounts) > 1:
        largest = accounts[peaks.index(max(peaks))]["rank"]
        yield (
            f"Memory peaked at {prefixed(max(peaks), 'B')}, on rank {largest}; "
            f"the peaks of {count(len(peaks), 'rank')} add up to {prefixed(sum(peaks), 'B')}."
        )
    elif max(peaks):
        yield f"Memory peaked at {prefixed(max(peaks), 'B')}."
    if on_device := max(figure(account, "peak_device_bytes") or 0 for account in accounts):
        yield f"A rank held at most {prefixed(on_device, 'B')} on its GPU."
    if energy := joules(accounts):
        power = prefixed(energy / sum(means.values()), "W")
        yield f"The energy counters show {prefixed(energy, 'J')}, or {power}, other programs included."


def _advice(ranked: Sequence[str], straggler: Straggler | None, remedies: Mapping[str, str]) -> str:
    if straggler:
        account = straggler.account
        remedy = STRAGGLER_REMEDIES.get(straggler.phase, SLOW_RANK)
        return remedy.format(rank=account["rank"], host=account.get("host") or "its host")
    first, *rest = (remedies.get(p, f"Split {in_words(p)} with inner world.phase() calls.") for p in ranked)
    if ranked[0] == "startup" and rest:
        return f"{first} After it comes {in_words(ranked[1])}: {_lowered(rest[0])}"
    return first


def _lowered(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:]


def _flop_rates(result: Mapping[str, Any]) -> tuple[float | None, float | None]:
    """What one rank did in training, and what it can do in a large matrix product."""
    work, rate = figure(result, "speed", "flops_per_window"), figure(result, "speed", "windows_per_second")
    achieved = work * rate / max(len(result.get("ranks") or []), 1) if work and rate else None
    return achieved, figure(result, "speed", "gemm_flops_per_second")


def _arithmetic(result: Mapping[str, Any]) -> Iterator[str]:
    achieved, peak = _flop_rates(result)
    if achieved:
        limit = (
            peak and f", {percent(achieved / peak)} of the {prefixed(peak, 'FLOP/s')} measured for GEMM here"
        )
        yield f"Training ran at {prefixed(achieved, 'FLOP/s')} a rank{limit or ''}."


def _compute_remedy(result: Mapping[str, Any]) -> str:
    achieved, peak = _flop_rates(result)
    if dig(result, "config", "engine") == "reference":
        return f"Use {setting('engine', 'fast')}, which shares work between neighbouring windows."
    if dig(result, "config", "precision") == "fp64":
        return f"Use {setting('precision', 'fp32')}, which does twice the arithmetic in each instruction."
    if achieved and peak and achieved < 0.3 * peak:
        return (
            f"Raise {setting('batch_size')}, because each rank's matrices are too small to keep its cores "
            "busy."
        )
    return f"Add ranks on more cores. A sweep over {setting('ranks')} shows how far that will scale."


def _remedies() -> dict[str, str]:
    return {
        "startup": "Time a longer run, since start-up is paid once.",
        "read": "Move the data to faster or local storage.",
        "compute": "Put a few steps inside world.profile_operators() to see their time by operator.",
        "communicate": "Send fewer, larger messages, or use a faster network.",
        "wait": f"Give each rank cores of its own and an equal share of the work; {setting('profile', True)} "
        "shows each wait.",
        "other": 'Put that code inside world.phase("name") to see what it is.',
    }


def _training_remedies() -> dict[str, str]:
    return {
        "read": "Convert the data to Parquet, or move it to local storage.",
        "batch": f"Raise {setting('batch_size')} or {setting('run_length')}, to copy fewer rows a window.",
        "communicate": f"Raise {setting('batch_size')} or use fewer ranks: "
        "a step sends the same bytes at any batch size.",
        "evaluate": f"Give validation a smaller share of {setting('split')}.",
        "checkpoint": f"Raise {setting('checkpoint_every')}, or put {setting('out')} on faster storage.",
        "other": f"Run with {setting('profile', True)} to see what happens between the phases.",
    }
