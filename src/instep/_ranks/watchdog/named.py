"""Who waits for whom, in operations that are matched by name and so may be issued in any order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Wait:
    name: str
    what: str
    serial: int
    running: bool
    blocking: bool  # No other thread of that rank can issue anything meanwhile.
    absent: tuple[int, ...]  # The members of its group that it still needs.


def waits_in(reports: Mapping[int, Mapping[str, Any]]) -> dict[int, Wait]:
    """From each rank's report on each of its groups, as `Group.outstanding` describes it.

    A rank that is silent or gone has no entry. One that has done its part of a running operation may move on.
    """

    def is_there(rank: int, group: str, name: str, running: bool) -> bool:
        if running:
            return rank in reports
        report = reports.get(rank, {}).get(group)
        return bool(report and (report["issues_all"] or name in report["issued"]))

    waits, absent = {}, dict[tuple[str, str, bool], tuple[int, ...]]()
    for rank, groups in reports.items():
        for group, report in groups.items():
            if wait := report.get("wait"):
                if (key := (group, wait["name"], wait["running"])) not in absent:
                    absent[key] = tuple(other for other in report["ranks"] if not is_there(other, *key))
                waits[rank] = Wait(**wait, absent=absent[key])
    return waits


def deadlocked(waits: Mapping[int, Wait]) -> dict[int, Wait]:
    """The waits that need a rank whose own wait can never end."""
    stuck = dict(waits)
    while free := [rank for rank, wait in stuck.items() if stuck.keys().isdisjoint(wait.absent)]:
        for rank in free:
            del stuck[rank]
    return stuck
