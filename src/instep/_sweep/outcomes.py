"""What became of each cell, and the table of them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from instep._base.errors import InputError
from instep._base.files import read_json
from instep._report import diagnose
from instep._report.comparison import largest
from instep._report.diagnosis import WORDS, joules, phase_means
from instep._report.record import RunRecord, dig, read_run
from instep._report.spreadsheet import write_csv
from instep._sweep.grid import AXES, Cell
from instep._sweep.plan import SweepPlan


@dataclass(frozen=True)
class Outcome:
    cell: Cell
    status: str  # done, failed, interrupted or pending
    run: RunRecord  # empty, if the cell has written none
    error: str = ""
    bad_input: bool = False

    @property
    def rate(self) -> float | None:
        return self.run.figure("speed", "windows_per_second") if self.status == "done" else None


@dataclass(frozen=True)
class Point:
    """The finished repeats of one cell. `speedup` and `efficiency` are against its curve's fewest ranks."""

    repeats: list[Outcome]
    rate: float
    speedup: float
    efficiency: float

    @property
    def cell(self) -> Cell:
        return self.repeats[0].cell


def outcome_of(plan: SweepPlan, cell: Cell) -> Outcome:
    folder = plan.run_folder(cell)
    try:
        run = read_run(folder)
    except InputError:
        run = RunRecord(folder, cell.name, {"status": "pending"}, None)
    if run.status != "done" and plan.error_file(cell).exists():
        error = read_json(plan.error_file(cell), newest_format=1)
        return Outcome(cell, "failed", run, error["message"], error["bad_input"])
    return Outcome(cell, run.status, run, str(dig(run.failure, "message") or ""))


def curves_of(outcomes: Sequence[Outcome]) -> dict[str, list[Point]]:
    """For each curve, a point at each rank count, at the median rate of its repeats."""
    groups: dict[str, dict[int, list[Outcome]]] = {}
    for outcome in outcomes:
        if outcome.status == "done":
            groups.setdefault(outcome.cell.curve, {}).setdefault(outcome.cell.ranks, []).append(outcome)
    curves = {}
    for name, by_ranks in groups.items():
        rates = {ranks: median(each.rate or 0.0 for each in by_ranks[ranks]) for ranks in sorted(by_ranks)}
        fewest = min(rates)
        speedups = {ranks: rate / rates[fewest] if rates[fewest] else 0.0 for ranks, rate in rates.items()}
        curves[name] = [
            Point(by_ranks[ranks], rate, speedups[ranks], speedups[ranks] * fewest / ranks)
            for ranks, rate in rates.items()
        ]
    return curves


def write_table(outcomes: Sequence[Outcome], path: Path) -> None:
    bases = {name: points[0] for name, points in curves_of(outcomes).items()}
    rows = [_row(outcome, bases.get(outcome.cell.curve)) for outcome in outcomes]
    write_csv(path, list(rows[0]), (list(row.values()) for row in rows))


def _row(outcome: Outcome, base: Point | None) -> dict[str, object]:
    cell, run, rate = outcome.cell, outcome.run, outcome.rate
    speedup = rate / base.rate if rate and base and base.rate else None
    means, diagnosis = phase_means(run.ranks), diagnose(run.result)
    straggler = diagnosis["straggler"]
    return {
        "name": cell.name,
        "status": outcome.status,
        **{axis: getattr(cell, axis) for axis in AXES},
        "batch_size": run.figure("config", "batch_size") or cell.settings({})["batch_size"],
        "threads": largest(run, "threads"),
        "scaling": cell.scaling,
        "repeat": cell.repeat,
        "seed": run.figure("config", "seed"),
        "engine_used": dig(run.result, "model", "engine"),
        "test_mse": run.figure("test", "mse"),
        "test_mae": run.figure("test", "mae"),
        "persistence_mse": run.figure("test", "baselines", "persistence", "mse"),
        "windows_per_second": rate,
        "speedup": speedup,
        "efficiency": speedup * base.cell.ranks / cell.ranks if speedup and base else None,
        "wall_seconds": largest(run, "wall_seconds"),
        **{f"{phase}_seconds": means.get(phase) for phase in WORDS},
        "peak_rss_bytes": largest(run, "peak_rss_bytes"),
        "joules": joules(run.ranks),
        "bottleneck": diagnosis["bottleneck"],
        "straggler_rank": straggler and straggler["rank"],
        "error": " ".join(outcome.error.split())[:500],
    }
