"""Turn a verdict and the ranks' stacks into one short message, and failure.json."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from instep._base.files import write_json
from instep._ranks.watchdog.judge import Verdict
from instep._ranks.watchdog.places import frames_in, place_in

FORMAT = 1
FILE = "failure.json"


def describe(
    verdict: Verdict, stacks: Mapping[int, str], logs: str | Path | None, raised: Mapping[int, Any] = {}
) -> dict[str, Any]:
    """`raised` has the errors of ranks that have since left the place of the failure."""
    stacks = {**stacks, **{rank: error["traceback"] for rank, error in raised.items()}}
    places = {rank: place_in(frames_in(stacks.get(rank, ""))) for rank in verdict.ranks[:3]}
    places |= {rank: place_in(raised[rank]["frames"]) for rank in places if rank in raised}
    if verdict.error:
        stacks[verdict.ranks[0]] = verdict.error["traceback"]
        places = {verdict.ranks[0]: place_in(verdict.error["frames"])}
    lines = [verdict.headline]
    if verdict.cause != "input":
        tense = "is" if verdict.kind in ("stall", "mismatch") else "was"
        lines += [f"Rank {rank} {tense} at {place}." for rank, place in places.items() if place]
        lines.append(f"Logs: {logs}. {verdict.advice}".strip() if logs else verdict.advice)
    return {
        "format": FORMAT,
        "kind": verdict.kind,
        "cause": verdict.cause,
        "ranks": verdict.ranks,
        "collective": verdict.collective,
        "message": "\n".join(filter(None, lines)),
        "stacks": {str(rank): stack for rank, stack in sorted(stacks.items()) if stack},
        "logs": str(logs) if logs else None,
    }


def save(failure: Mapping[str, Any], folder: str | Path | None) -> None:
    if folder:
        with suppress(OSError):  # A full disk may be the failure, and the message must still get out.
            write_json(Path(folder) / FILE, {k: v for k, v in failure.items() if k != "shown"})


def set_aside(folder: Path) -> None:
    """Keep an earlier attempt's failure among the logs, where it cannot be taken for this one's."""
    if (folder / FILE).exists():
        (folder / "logs").mkdir(exist_ok=True)
        names = (folder / f"logs/failure-{number}.json" for number in count(1))
        (folder / FILE).replace(next(name for name in names if not name.exists()))
