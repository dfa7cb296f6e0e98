"""Time by rank and phase, as a chart and a table."""

from collections.abc import Sequence
from pathlib import Path

from instep._report.diagnosis import Account, phase_means, seconds_in
from instep._report.page import Cell, Page
from instep._report.record import figure
from instep._report.traces import trace_summary
from instep._report.units import duration, percent, prefixed

MOST_OPERATORS = 15
# Their time is mostly waiting, which the phases show, and it would dwarf the rest.
COLLECTIVES = ("gloo:", "nccl", "c10d::")


def add_rank_times(page: Page, accounts: Sequence[Account]) -> None:
    """Add each rank's `World.account()` to the page."""
    phases = [phase for phase, seconds in phase_means(accounts).items() if seconds]
    if not phases:
        return
    page.stacked_bars(
        "Wall time of each rank, by phase",
        [f"rank {account.get('rank')}" for account in accounts],
        {phase: [seconds_in(account, phase) for account in accounts] for phase in phases},
        unit="s",
    )
    counts = [key for key in ("rank", "host", "threads", "windows") if key in accounts[0]]
    with page.folded("Each rank in figures"):
        page.table(
            [*map(str.capitalize, counts), "Wall", *phases, "Computing", "Peak memory", "Moved"],
            ([*map(account.get, counts), *_figures(account, phases)] for account in accounts),
        )


def add_operators(page: Page, trace: Path) -> None:
    """Add the operators that a merged trace timed, if there is one."""
    timed = trace_summary(trace).get("operators") or []
    if operators := [each for each in timed if not each["name"].startswith(COLLECTIVES)]:
        page.subheading("Time by operator")
        page.text(
            "Over the profiled steps of all ranks, without collectives or the operators that each one calls. "
            f"For the timeline, open {trace.name} in Perfetto."
        )
        total = sum(operator["seconds"] for operator in operators) or 1
        page.table(
            ["Operator", "Time", "Share", "Calls"],
            (
                [
                    each["name"],
                    seconds_cell(each["seconds"]),
                    share_cell(each["seconds"] / total),
                    each["calls"],
                ]
                for each in operators[:MOST_OPERATORS]
            ),
        )


def seconds_cell(seconds: float | None) -> Cell:
    return Cell(duration(seconds), seconds)


def bytes_cell(size: float | None) -> Cell:
    return Cell(prefixed(size, "B"), size)


def share_cell(share: float | None) -> Cell | None:
    return None if share is None else Cell(percent(share), share)


def _figures(account: Account, phases: Sequence[str]) -> list[object]:
    return [
        seconds_cell(figure(account, "wall_seconds")),
        *(seconds_cell(seconds_in(account, phase)) for phase in phases),
        share_cell(figure(account, "utilization")),
        bytes_cell(figure(account, "peak_rss_bytes")),
        bytes_cell(figure(account, "bytes_moved")),
    ]
