"""The report's sections on scaling: as measured, and as projected."""

from collections.abc import Mapping, Sequence

from instep._base.errors import listing
from instep._report.page import Cell, Line, Page
from instep._report.sections.comparison import MOST_CURVES
from instep._report.sections.timing import bytes_cell, seconds_cell, share_cell
from instep._report.units import count, number
from instep._sweep.outcomes import Point
from instep._sweep.projection import RANK_COUNTS, Costs, Network, Step, fit_costs, measured_step

Curves = Mapping[str, Sequence[Point]]


def add_scaling(page: Page, curves: Curves) -> None:
    drawn = _fastest({name: points for name, points in curves.items() if len(points) > 1})
    if not drawn:
        return
    page.heading("Scaling")
    page.text(
        "Measured. Strong scaling divides one batch among the ranks; weak scaling gives each rank the same "
        "batch. Efficiency is the rate of one rank, against that at the fewest ranks."
    )
    rates, shares = [], []
    for name, curve in drawn.items():
        ranks = [point.cell.ranks for point in curve]
        rates.append(Line(name, ranks, [point.rate for point in curve]))
        shares.append(Line(name, ranks, [100 * point.efficiency for point in curve]))
    with page.side_by_side():
        page.lines("Throughput", rates, x_label="ranks", y_label="windows/s", log_x=True, from_zero=True)
        page.lines("Efficiency", shares, x_label="ranks", y_label="%", log_x=True, from_zero=True)


def add_projection(page: Page, curves: Curves, network: Network) -> None:
    fits = {name: costs for name, points in curves.items() if (costs := costs_of(points, curves))}
    drawn = _fastest({name: curves[name] for name in fits})
    if not drawn:
        return
    steps = {name: projected(points, fits[name], network) for name, points in drawn.items()}
    caveats = [f"It assumes that each rank has a link of {network}, and cores like those measured."]
    caveats += ["It leaves out contention in the network, and waiting that grows with the rank count."]
    if unsure := [name for name in drawn if fits[name].sizes < 2]:
        caveats += [f"A step's fixed cost is unknown for {listing(unsure)}: add a batch size or rank count."]
    if noisy := [name for name in drawn if fits[name].misfit > 0.2 or not fits[name].per_window]:
        caveats += [f"Do not trust it for {listing(noisy)}: the times fit no line. Was the machine busy?"]
    page.heading("Projection")
    page.notice("This is a projection from measured costs, not a measurement.", caveats, "warn")
    lines = []
    for colour, (name, points) in enumerate(drawn.items()):
        ranks, rates = zip(*((step.ranks, step.windows_per_second) for step in steps[name]), strict=True)
        lines.append(Line(f"{name}, projected", ranks, rates, "dashed", colour))
        ranks, rates = zip(*((point.cell.ranks, point.rate) for point in points), strict=True)
        lines.append(Line(f"{name}, measured", ranks, rates, "points", colour))
    page.lines("Projected throughput", lines, x_label="ranks", y_label="windows/s", log_x=True, log_y=True)
    page.table(
        [
            "Run",
            "Fixed cost",
            "Each window",
            "Gradient",
            "Projected peak",
            "Windows/s there",
            "Half efficient to",
        ],
        (_summary(name, fits[name], steps[name]) for name in drawn),
    )
    with page.folded("The projection in figures"):
        page.table(
            ["Run", "Ranks", "Projected windows/s", "Compute", "Reduction", "Efficiency"],
            (
                [
                    name,
                    step.ranks,
                    _rate(step),
                    *map(seconds_cell, (step.compute, step.reduce)),
                    share_cell(share),
                ]
                for name in drawn
                for step, share in zip(steps[name], _efficiencies(steps[name]), strict=True)
            ),
        )


def costs_of(points: Sequence[Point], curves: Curves) -> Costs | None:
    """Fitted to every run, on any curve, in which a window costs what it does at this curve's most ranks."""

    def kind(point: Point) -> tuple[object, ...]:
        cell, run = point.cell, point.repeats[0].run
        return (
            cell.model,
            cell.framework,
            cell.precision,
            cell.engine,
            cell.tuning,
            run.figure("config", "run_length"),
        )

    if not measured_step(points[0].repeats[0].run.result):
        return None
    alike = [point for curve in curves.values() for point in curve if kind(point) == kind(points[-1])]
    return fit_costs([outcome.run.result for point in alike for outcome in point.repeats])


def projected(points: Sequence[Point], costs: Costs, network: Network) -> list[Step]:
    cell, first = points[0].cell, measured_step(points[0].repeats[0].run.result)
    assert first is not None
    if cell.scaling == "weak" and cell.batch_size:
        return [costs.step(ranks, cell.batch_size * ranks, network) for ranks in RANK_COUNTS]
    return [costs.step(ranks, first.windows, network) for ranks in RANK_COUNTS]


def _fastest(curves: Curves) -> Curves:
    kept = sorted(curves, key=lambda name: -max(point.rate for point in curves[name]))[:MOST_CURVES]
    return {name: points for name, points in curves.items() if name in kept}


def _efficiencies(steps: Sequence[Step]) -> list[float]:
    return [step.windows_per_second / step.ranks / steps[0].windows_per_second for step in steps]


def _rate(step: Step) -> Cell:
    return Cell(number(float(f"{step.windows_per_second:.2g}")), step.windows_per_second)


def _summary(name: str, costs: Costs, steps: Sequence[Step]) -> list[object]:
    peak = max(steps, key=lambda step: step.windows_per_second)
    half = max(step.ranks for step, share in zip(steps, _efficiencies(steps), strict=True) if share >= 0.5)
    return [
        name,
        seconds_cell(costs.fixed if costs.sizes > 1 else None),
        seconds_cell(costs.per_window),
        bytes_cell(costs.gradient_bytes),
        Cell(count(peak.ranks, "rank"), peak.ranks),
        _rate(peak),
        Cell(count(half, "rank"), half),
    ]
