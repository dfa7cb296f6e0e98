"""Which rank this is, and whether all ranks were given the same data."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from instep._base.errors import InputError, listing
from instep._ranks import world as _world

_NAME = "loader files"


@dataclass(frozen=True)
class Group:
    """The processes of this job. `gather` is None where they cannot talk to each other."""

    rank: int
    size: int
    gather: Callable[[Any], list[Any]] | None = None


def find_group() -> Group:
    world = _world.current()
    if world and world.size > 1:
        return Group(world.rank, world.size, lambda value: world.gather_values(value, name=_NAME))
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return Group(dist.get_rank(), dist.get_world_size(), _gather_with_torch)
    placement = _world.placement()
    return Group(placement.rank, placement.size)


def _gather_with_torch(value: Any) -> list[Any]:
    dist = sys.modules["torch.distributed"]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def default_threads() -> int:
    world = _world.current()
    return world.threads if world else _world.thread_budget(_world.placement().local_size)


def check_agreement(reports: list[dict[str, Any]]) -> None:
    """Every rank has the same reports, so all raise the same error and none is left waiting."""
    size = len(reports)
    if len({(report["fingerprint"], report["rows"]) for report in reports}) > 1:
        seen = _by_rank(
            reports,
            lambda report: (
                f"{report['data']} ({report['rows']} rows, fingerprint {report['fingerprint'][:6]})"
            ),
        )
        raise InputError(
            f"The ranks were given different data: {seen}. With global_size={size} the loader divides "
            "the rows among the ranks itself, so the data is being divided twice. Either give every rank "
            "the same full list of files, in the same order, or keep each rank's own files and pass "
            "global_size=1, global_rank=0 (ranks may then take different numbers of steps)."
        )
    for setting in reports[0]["settings"]:
        if any(report["settings"][setting] != reports[0]["settings"][setting] for report in reports):
            seen = _by_rank(reports, lambda report, setting=setting: repr(report["settings"][setting]))  # type: ignore[misc]
            raise InputError(
                f"The ranks' loaders differ in {setting}: {seen}. They would lose and repeat rows. "
                "Give all ranks the same value."
            )
    if len({report["rank"] for report in reports}) < size:
        seen = _by_rank(reports, lambda report: f"global_rank={report['rank']}")
        raise InputError(
            f"Ranks would read the same rows: {seen}. Leave global_rank out, or give each its own."
        )


def _by_rank(reports: list[dict[str, Any]], describe: Callable[[dict[str, Any]], str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, report in enumerate(reports):
        ranks.setdefault(describe(report), []).append(rank)
    groups = [
        f"ranks {listing(these)} have {text}" if len(these) > 1 else f"rank {these[0]} has {text}"
        for text, these in ranks.items()
    ]
    return "; ".join(groups[:4]) + ("; and so on" if len(groups) > 4 else "")
