"""Errors after which a job can go on, and what the watchdog is to say if one is not caught."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from instep._base.errors import InputError, RankError
from instep._ranks.watchdog.wording import name_ranks


class RefusedError(InputError, RankError):
    """A wrong call. Horovod's scripts catch some as ValueError, and some as HorovodInternalError."""


class Refusal(NamedTuple):
    """Why no rank runs an operation. Every rank that issued it has the same one."""

    error: RankError
    details: dict[str, Any]


def mismatch(name: str, whats: Mapping[int, str]) -> Refusal:
    sides: dict[str, list[int]] = {}
    for rank, what in whats.items():
        sides.setdefault(what, []).append(rank)
    told = "; ".join(f"{what} on {name_ranks(ranks)}" for what, ranks in list(sides.items())[:4])
    error = RankError(f'The ranks differ in "{name}": {told}. All must give the same kind, dtype and shape.')
    calls = {rank: f"{what}\t{name}" for rank, what in whats.items()}
    return Refusal(error, {"sequence": -1, "calls": calls})


def after_join(name: str, what: str, joined: list[int]) -> Refusal:
    error = RefusedError(
        f'"{name}", {what}, needs every rank, but {name_ranks(joined)} had called join(). '
        "Only allreduce can go on without a rank: move this after join()."
    )
    return Refusal(error, {"type": "InputError"})
