"""What became of each cell, and the table of them all."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from instep._base.errors import InputError
from instep._base.files import read_json
from instep._base.spreadsheet import write_csv
from instep._report import diagnose
from instep._report.diagnosis import WORDS, joules, phase_means
from instep._report.record import RunRecord, dig, figure, read_run
from instep._report.sections.comparison import largest
from instep._sweep.grid import AXES, Cell
from instep._sweep.plan import SweepPlan
from instep._sweep.projection import is_crowded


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

    @property
    def crowded(self) -> bool:
        """It lacked its cores, so its times say little about its settings."""
        return self.status == "done" and is_crowded(self.run.result)

    @property
    def emulated(self) -> bool:
        return dig(self.run.result, "model", "arithmetic") == "emulated"

    @property
    def caveats(self) -> list[str]:
        """Why its speed does not compare."""
        return ["crowded"] * self.crowded + ["emulated"] * self.emulated

    @property
    def validation_error(self) -> float | None:
        """A blend's own, or else that of the epoch whose weights were kept."""
        if self.status != "done":
            return None
        kept = [epoch for epoch in self.run.history if epoch.get("epoch") == self.run.figure("best_epoch")]
        return figure(self.run.result if "val_mse" in self.run.result or not kept else kept[0], "val_mse")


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


def ranked(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """By validation error, since a choice by test error would spend the test. Those with none come last."""
    return sorted(
        outcomes, key=lambda own: math.inf if own.validation_error is None else own.validation_error
    )


def write_table(outcomes: Sequence[Outcome], path: Path) -> None:
    bases = {name: points[0] for name, points in curves_of(outcomes).items()}
    places = {outcome.cell: place for place, outcome in enumerate(ranked(outcomes), 1)}
    rows = [_row(outcome, bases.get(outcome.cell.curve), places[outcome.cell]) for outcome in outcomes]
    write_csv(path, list(rows[0]), (list(row.values()) for row in rows))


def _row(outcome: Outcome, base: Point | None, place: int) -> dict[str, object]:
    cell, run, rate = outcome.cell, outcome.run, outcome.rate
    speedup = rate / base.rate if rate and base and base.rate else None
    means, diagnosis = phase_means(run.ranks), diagnose(run.result)
    straggler = diagnosis["straggler"]
    own = cell.settings({})
    options = dig(run.result, "config", "model_options") or own.get("model_options")
    return {
        "name": cell.name,
        "status": outcome.status,
        **{axis: getattr(cell, axis) for axis in AXES},
        "batch_size": run.figure("config", "batch_size") or own["batch_size"],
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
        "lookback": dig(run.result, "config", "lookback") or own.get("lookback"),
        "lr": dig(run.result, "config", "lr") or own.get("lr"),
        "model_options": options and json.dumps(options),
        "val_mse": outcome.validation_error,
        "val_place": None if outcome.validation_error is None else place,
        "crowded": outcome.crowded if outcome.status == "done" else None,
        "arithmetic": dig(run.result, "model", "arithmetic"),
    }
