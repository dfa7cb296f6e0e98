"""How good one run's forecasts are: baselines, columns, intervals, learning curves and modes."""

from dataclasses import replace
from functools import partial
from typing import Any

from instep._report.page import Cell, Line, Page
from instep._report.record import RunRecord, dig, figure
from instep._report.sections.breakdown import beside, bias_cell
from instep._report.sections.timing import share_cell
from instep._report.units import count, number
from instep._report.verdict import Trial, against, band_reading, standing_of

MOST_COLUMNS = 2000


def baselines(run: RunRecord) -> dict[str, float]:
    """Each baseline's test MSE."""
    errors = {
        name: run.figure("test", "baselines", name, "mse")
        for name in dig(run.result, "test", "baselines") or ()
    }
    return {name: error for name, error in errors.items() if error is not None}


def add_accuracy(page: Page, trial: Trial) -> None:
    page.heading("Accuracy")
    windows = figure(trial.scores, "windows")
    page.text(
        f"Over {f'all {count(int(windows), trial.unit)}' if windows else f'the {trial.unit}s'}. "
        "MASE divides the mean error by the series' own mean change from one season to the next, "
        "before these rows."
    )
    _add_baselines(page, trial)
    if len(trial.columns) > 1 and not trial.field:
        _add_columns(page, trial)
    _add_coverage(page, trial.scores.get("coverage") or {})


def add_squared_lead_errors(page: Page, run: RunRecord) -> None:
    """For a run that kept no breakdown."""
    lines = [lead_line(run, run.model, "mse", 0), lead_line(run, "persistence", "persistence", None)]
    add_lead_errors(page, [*lines, replace(lead_line(run, "seasonal", "seasonal", 1), style="dashed")])


def add_lead_errors(page: Page, lines: list[Line]) -> None:
    # On an even scale, a model far below its baseline would lie flat on the axis.
    far_apart = spans_decades([Line("last", [], [line.y[-1] for line in lines if line.y])])
    page.lines(
        "Error by lead time", lines, log_y=far_apart, from_zero=True, x_label="rows ahead", y_label="test MSE"
    )


def lead_line(run: RunRecord, name: str, key: str, colour: int | None) -> Line:
    errors = dig(run.result, "test", "by_lead", key) or []
    leads = range(1, len(errors) + 1)
    return (
        Line(name, leads, errors, "dashed", "grey")
        if colour is None
        else Line(name, leads, errors, colour=colour)
    )


def epoch_line(run: RunRecord, name: str, key: str, colour: int) -> Line:
    epochs = [epoch["epoch"] for epoch in run.history]
    return Line(name, epochs, [figure(epoch, key) for epoch in run.history], colour=colour)


def add_learning_curves(page: Page, run: RunRecord) -> None:
    lines = [epoch_line(run, "training", "train_loss", 2), epoch_line(run, "validation", "val_mse", 0)]
    best = run.figure("best_epoch")
    marker = None if best is None else (best, "weights kept")
    page.lines(
        "Loss by epoch", lines, x_label="epoch", y_label="MSE", log_y=spans_decades(lines), marker=marker
    )


def spans_decades(lines: list[Line]) -> bool:
    values = [value for line in lines for value in line.y if value is not None]
    return bool(values) and min(values) > 0 and max(values) > 20 * min(values)


def add_modes(page: Page, run: RunRecord) -> None:
    modes = run.result.get("modes")
    if not modes:
        return
    # Without a time step, the model counts in rows.
    timed = bool(run.figure("data", "step_seconds"))
    hertz, second = ("Hz", "second") if timed else ("cycles a row", "row")
    keys = ("frequency_hz", "damping_ratio", "growth_per_second", "energy")
    table = [[figure(mode, key) for key in keys] for mode in modes]
    page.heading("Modes")
    page.text("The oscillations that the fitted linear system holds. One with negative damping grows.")
    waves = sorted((f, damping, energy) for f, damping, _, energy in table if f and damping is not None)
    with page.side_by_side():
        for title, label, values in (
            ("Damping by frequency", "damping ratio", [wave[1] for wave in waves]),
            ("Energy by frequency", "energy", [wave[2] for wave in waves]),
        ):
            points = [Line(label, [wave[0] for wave in waves], values, "points")]
            logarithmic = spans_decades(points)
            page.lines(
                title, points, x_label=hertz, y_label=label, log_y=logarithmic, from_zero=not logarithmic
            )
    page.table(
        [f"Frequency ({hertz})", f"Period ({second}s)", "Damping ratio", f"Growth a {second}", "Energy"],
        (
            [
                f,
                1 / f if f else None,
                Cell(number(damping), damping, "bad" if (damping or 0) < 0 else ""),
                *rest,
            ]
            for f, damping, *rest in table
        ),
    )


def _add_baselines(page: Page, trial: Trial) -> None:
    error, best = trial.overall("model"), trial.strongest()

    def row(name: str) -> dict[str, object]:
        own, standing = trial.overall(name), None
        if name != "model" and error is not None and own is not None:
            standing = Cell(against(error, own), tone=standing_of(error, own))
        label = trial.model if name == "model" else trial.repeating(name)
        return {
            "Forecaster": label + " (strongest)" * (name == best and len(trial.baselines) > 1),
            "Mean error" if trial.subject else "Mean error, standardised": own,
            "RMSE": trial.of_one(name, "rmse", trial.columns[0]) if len(trial.columns) == 1 else None,
            "MASE": trial.of_one(name, "mase"),
            "MSE, standardised": trial.of_one(name, "mse"),
            "The model is": standing,
        }

    page.records([row(name) for name in ("model", *trial.baselines)])


def _add_coverage(page: Page, coverage: dict[str, Any]) -> None:
    if not coverage:
        return
    page.subheading("Bands")
    rows = []
    for level in sorted(coverage, key=float):
        reading = None
        if (held := figure(coverage, level)) is not None:
            text, tone = band_reading(float(level), held)
            reading = Cell(text, tone=tone)
        rows.append([f"{float(level) * 100:g}%", share_cell(held), reading])
    page.table(["Band", "Values inside", "The band is"], rows)


def _add_columns(page: Page, trial: Trial) -> None:
    page.subheading("By column, in the data's own units")
    names = trial.columns
    if len(names) > MOST_COLUMNS:
        page.text(f"The {MOST_COLUMNS:,} largest of {len(names):,}; result.json has them all.")
        names = sorted(names, key=lambda name: -(trial.of_one("model", "rmse", name) or 0))[:MOST_COLUMNS]

    def row(name: str) -> dict[str, object]:
        best, own = trial.strongest(name), partial(trial.of_one, "model", column=name)
        error, rival = beside(own("mae"), trial.of_one(best, "mae", name) if best else None)
        return {
            "Column": name,
            "Mean error": error,
            "Strongest baseline's": rival,
            "Which repeats the": best and trial.called(best),
            "RMSE": own("rmse"),
            "MASE": own("mase"),
            "Bias": bias_cell(own("bias")),
            "In 90% band": share_cell(own("coverage")),
        }

    page.records([row(name) for name in names])
