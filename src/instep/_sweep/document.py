"""The sweep's one table and one report."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from instep._base.errors import listing
from instep._report.page import Cell, Page, Tile
from instep._report.record import dig
from instep._report.sections import comparison
from instep._report.sections.accuracy import baselines
from instep._report.sections.examples import add_forecasts
from instep._report.sections.outcome import add_diagnosis
from instep._report.sections.timing import bytes_cell, seconds_cell, share_cell
from instep._report.units import count, number
from instep._sweep.outcomes import Outcome, Point, curves_of, outcome_of, write_table
from instep._sweep.plan import SweepPlan
from instep._sweep.scaling import add_projection, add_scaling

CROWDED_TIMES = "Their times do not compare, and nothing is projected from them."
EMULATED_TIMES = (
    "Numbers were rounded to it and multiplied in float32. That shows its accuracy, not its speed."
)


def collect(plan: SweepPlan) -> list[Outcome]:
    """Write sweep.csv and report.html from whatever the cells have left so far."""
    outcomes = [outcome_of(plan, cell) for cell in plan.cells]
    write_table(outcomes, plan.folder / "sweep.csv")
    _page(plan, outcomes).write(plan.folder / "report.html")
    return outcomes


def tally(outcomes: Sequence[Outcome]) -> str:
    return ", ".join(
        f"{many} {status}" for status, many in sorted(Counter(o.status for o in outcomes).items())
    )


def _page(plan: SweepPlan, outcomes: Sequence[Outcome]) -> Page:
    page = Page(
        plan.folder.name,
        f"A sweep of {count(len(outcomes), 'run')} on {listing((Path(path).name for path in plan.data), 3)}",
    )
    curves = curves_of(outcomes)
    points = [point for curve in curves.values() for point in curve]
    page.tiles([Tile("Runs", str(len(outcomes)), tally(outcomes)), *_headlines(points)])
    if failed := [outcome for outcome in outcomes if outcome.status == "failed"]:
        names = listing(outcome.cell.name for outcome in failed)
        page.notice(f"{count(len(failed), 'run')} failed: {names}. The reasons are below.", tone="bad")
    if losers := [_name(point) for point in points if _loses(point)]:
        page.notice(f"Worse than a baseline that needs no training: {listing(losers)}.", tone="bad")
    if crowded := [outcome.cell.name for outcome in outcomes if outcome.crowded]:
        page.notice(
            f"{count(len(crowded), 'run')} lacked cores: {listing(crowded)}.",
            ["There were more threads than cores, or other programs took them.", CROWDED_TIMES],
            "warn",
        )
    if emulated := [outcome.cell.name for outcome in outcomes if outcome.emulated]:
        page.notice(f"The precision was emulated in {listing(emulated)}.", [EMULATED_TIMES], "warn")
    if points:
        _add_results(page, points)
        add_scaling(page, curves)
        add_projection(page, curves, plan.network)
        _add_runs(page, curves)
    if failed:
        page.heading("Failures")
        for outcome in failed:
            page.subheading(outcome.cell.name)
            page.code(outcome.error[:2000])
    page.heading("Settings")
    page.facts({name: comparison.setting_text(value) for name, value in plan.settings.items()})
    return page


def _name(point: Point) -> str:
    return replace(point.cell, repeat=1).name


def _usual(point: Point, *keys: str) -> float | None:
    values = [value for outcome in point.repeats if (value := outcome.run.figure(*keys)) is not None]
    return median(values) if values else None


def _validation_error(point: Point) -> float | None:
    errors = [error for outcome in point.repeats if (error := outcome.validation_error) is not None]
    return median(errors) if errors else None


def _order(point: Point) -> float:
    """To the digits that are shown, so that rounding does not shuffle the rank counts of one curve."""
    error = _validation_error(point)
    return math.inf if error is None else float(f"{error:.4g}")


def _loses(point: Point) -> bool:
    error, rivals = _usual(point, "test", "mse"), baselines(point.repeats[0].run)
    return error is not None and bool(rivals) and error > min(rivals.values())


def _headlines(points: Sequence[Point]) -> list[Tile]:
    tiles = []
    if fastest := max((point for point in points if point.rate), key=lambda point: point.rate, default=None):
        tiles.append(Tile("Most windows a second", number(fastest.rate, 3), _name(fastest)))
    best = min(points, key=_order, default=None)
    if best and (error := _validation_error(best)) is not None:
        tiles.append(Tile("Least validation MSE", number(error), best.cell.curve))
        if (error := _usual(best, "test", "mse")) is not None:
            tiles.append(Tile("Its test MSE", number(error), best.cell.curve))
    if rivals := baselines(points[0].repeats[0].run) if points else {}:
        name = min(rivals, key=rivals.__getitem__)
        tiles.append(Tile("Best baseline's MSE", number(rivals[name]), name))
    return tiles


def _add_results(page: Page, points: Sequence[Point]) -> None:
    repeated = any(len(point.repeats) > 1 for point in points)
    rows = [_result_row(point, repeated) for point in sorted(points, key=_order)]
    page.heading("Results")
    page.text(
        "In order of validation error, so that the test plays no part in a choice."
        + " These are medians over the repeats, and sweep.csv has a row for each run." * repeated
    )
    page.table(list(rows[0]), (list(row.values()) for row in rows))


def _result_row(point: Point, repeated: bool) -> dict[str, object]:
    run, error = point.repeats[0].run, _usual(point, "test", "mse")
    rates = [outcome.rate or 0 for outcome in point.repeats]
    caveats = ", ".join(sorted({word for outcome in point.repeats for word in outcome.caveats}))
    spread = Cell(f"{number(min(rates), 3)} to {number(max(rates), 3)}", max(rates) - min(rates))
    return {
        "Run": point.cell.curve,
        "Ranks": point.cell.ranks,
        "Validation MSE": _validation_error(point),
        "Test MSE": Cell(number(error), error, "bad" if _loses(point) else ""),
        "Windows/s": Cell(number(point.rate or None, 3) + f" ({caveats})" * bool(caveats), point.rate),
        **({"Range": spread} if repeated else {}),
        "Speed-up": Cell(f"{point.speedup:.2f}", point.speedup) if point.rate else None,
        "Efficiency": share_cell(point.efficiency or None),
        "Batch": run.figure("config", "batch_size"),
        "Wall": seconds_cell(median(comparison.largest(o.run, "wall_seconds") or 0 for o in point.repeats)),
        "Peak memory": bytes_cell(comparison.largest(run, "peak_rss_bytes")),
        "Engine": dig(run.result, "model", "engine"),
    }


def _add_runs(page: Page, curves: Mapping[str, Sequence[Point]]) -> None:
    # The rank count does not change what is learnt, so one run speaks for a curve.
    learners = [replace(points[0].repeats[0].run, name=name) for name, points in curves.items()]
    drawn = comparison.leading(learners)
    comparison.add_curves(page, drawn, len(learners))
    add_forecasts(page, drawn)
    runs = [
        replace(point.repeats[0].run, name=_name(point)) for points in curves.values() for point in points
    ]
    page.heading("Time")
    comparison.add_phase_bars(page, runs)
    with page.folded("Each run's diagnosis"):
        for run in runs:
            page.subheading(run.name)
            add_diagnosis(page, run)
