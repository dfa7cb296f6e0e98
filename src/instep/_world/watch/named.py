"""Who waits for whom, in operations that are matched by name and so may be issued in any order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Wait:
    name: str
    what: str
    serial: int
    blocking: bool  # No other thread of that rank can issue anything meanwhile.
    absent: tuple[int, ...]  # The members of its group that have not issued it.


def waits_in(reports: Mapping[int, Mapping[str, Any]]) -> dict[int, Wait]:
    """From each rank's report on each of its groups, as `Group.outstanding` describes it."""

    def has_issued(rank: int, group: str, name: str) -> bool:
        report = reports.get(rank, {}).get(group)
        return bool(report and (report["issues_all"] or name in report["issued"]))

    waits, absent = {}, dict[tuple[str, str], tuple[int, ...]]()
    for rank, groups in reports.items():
        for group, report in groups.items():
            if wait := report.get("wait"):
                if (key := (group, wait["name"])) not in absent:
                    absent[key] = tuple(other for other in report["ranks"] if not has_issued(other, *key))
                waits[rank] = Wait(**wait, absent=absent[key])
    return waits


def deadlocked(waits: Mapping[int, Wait]) -> dict[int, Wait]:
    """The waits that need a rank whose own wait can never end."""
    stuck = dict(waits)
    while free := [rank for rank, wait in stuck.items() if stuck.keys().isdisjoint(wait.absent)]:
        for rank in free:
            del stuck[rank]
    return stuck
