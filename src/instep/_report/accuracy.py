"""How good one run's forecasts are: baselines, lead times, columns, intervals, candidates and modes."""

from dataclasses import replace
from typing import Any

from instep._report.page import Cell, Line, Page, Tone
from instep._report.record import RunRecord, dig, figure
from instep._report.timing import seconds_cell, share_cell
from instep._report.units import count, number, percent

BASELINES = {"persistence": "repeating the last row", "seasonal": "repeating the last season"}
MOST_COLUMNS = 2000


def baselines(run: RunRecord) -> dict[str, float]:
    """Each baseline's test MSE."""
    errors = {name: run.figure("test", "baselines", name, "mse") for name in BASELINES}
    return {name: error for name, error in errors.items() if error is not None}


def best_baseline(run: RunRecord) -> tuple[str, float] | None:
    return min(baselines(run).items(), key=lambda pair: pair[1], default=None)


def against(error: float, baseline: float) -> str:
    """How an error stands to a baseline's, as in "38% below"."""
    if error == baseline:
        return "equal to"
    if not baseline:
        return "above"
    ratio = error / baseline
    if ratio >= 2:
        return f"{number(ratio, 3)} times"
    if 0 < ratio < 0.05:
        return f"{number(1 / ratio, 2)} times below"
    return f"{percent(abs(1 - ratio))} {'below' if ratio < 1 else 'above'}"


def verdict(run: RunRecord) -> tuple[str, Tone] | None:
    """One plain sentence on the model beside the baselines."""
    error, rivals = run.figure("test", "mse"), baselines(run)
    if error is None or not rivals:
        return None
    best = min(rivals, key=rivals.__getitem__)
    figures = f"its test MSE is {number(error)}, against {number(rivals[best])}"
    if error > rivals[best]:
        return f"This model loses to {BASELINES[best]}: {figures}.", "bad"
    if error == rivals[best]:
        return f"This model is no better than {BASELINES[best]}: {figures}.", "warn"
    beaten = f"{BASELINES[best]}{', the stronger baseline' if len(rivals) > 1 else ''}"
    return f"This model beats {beaten}: {figures}.", "good"


def add_accuracy(page: Page, run: RunRecord) -> None:
    test = run.result.get("test")
    if not test:
        return
    page.heading("Accuracy")
    windows = f"all {count(test['windows'], 'test window')}" if test.get("windows") else "the test windows"
    page.text(f"Errors over {windows}, on columns standardised by the training rows. Lower is better.")
    _add_baselines(page, run)
    with page.side_by_side():
        lines = [lead_line(run, run.model, "mse", 0), lead_line(run, "persistence", "persistence", None)]
        add_lead_errors(page, [*lines, replace(lead_line(run, "seasonal", "seasonal", 1), style="dashed")])
        add_learning_curves(page, run)
    _add_coverage(page, test.get("coverage") or {})
    _add_columns(page, test.get("columns") or {})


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
    if len(run.history) < 2 and run.status == "done":
        return
    lines = [epoch_line(run, "training", "train_loss", 2), epoch_line(run, "validation", "val_mse", 0)]
    best = run.figure("best_epoch")
    marker = None if best is None else (best, "weights kept")
    page.lines(
        "Loss by epoch", lines, x_label="epoch", y_label="MSE", log_y=spans_decades(lines), marker=marker
    )


def spans_decades(lines: list[Line]) -> bool:
    values = [value for line in lines for value in line.y if value is not None]
    return bool(values) and min(values) > 0 and max(values) > 20 * min(values)


def add_candidates(page: Page, run: RunRecord) -> None:
    candidates = run.result.get("candidates")
    if not candidates:
        return
    page.heading("Candidates")
    page.text("The model was chosen on validation error alone; the test rows played no part.")
    best = min((error for c in candidates if (error := figure(c, "val_mse")) is not None), default=None)
    rows = []
    for candidate in candidates:
        error = figure(candidate, "val_mse")
        chosen = Cell("chosen", tone="good") if error is not None and error == best else ""
        rows.append([candidate.get("model"), error, seconds_cell(figure(candidate, "seconds")), chosen])
    page.table(["Model", "Validation MSE", "Time", "Outcome"], rows)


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


def _add_baselines(page: Page, run: RunRecord) -> None:
    error = run.figure("test", "mse")
    rows: list[list[object]] = [[run.model, error, run.figure("test", "mae"), ""]]
    for name, baseline in baselines(run).items():
        period = run.figure("test", "baselines", name, "period")
        label = f"{name}: {BASELINES[name]}{f' of {number(period)} rows' if period else ''}"
        standing = error is not None and Cell(
            against(error, baseline), tone="good" if error < baseline else "bad"
        )
        rows.append([label, baseline, run.figure("test", "baselines", name, "mae"), standing or None])
    page.table(["Forecaster", "MSE", "MAE", "Model against it"], rows)


def _add_coverage(page: Page, coverage: dict[str, Any]) -> None:
    if not coverage:
        return
    page.subheading("Prediction intervals")
    rows = []
    for level in sorted(coverage, key=float):
        stated, held = float(level), figure(coverage, level)
        reading: Cell | None = None
        if held is not None:
            wide = "wider than needed" if held > stated + 0.05 else "about right"
            reading = Cell("too narrow", tone="bad") if held < stated - 0.05 else Cell(wide)
        rows.append([f"{stated * 100:g}%", share_cell(held), reading])
    page.table(["Interval, from validation errors", "Test values inside", "The interval is"], rows)


def _add_columns(page: Page, columns: dict[str, Any]) -> None:
    if not columns:
        return
    page.subheading("Errors by column, in the data's own units")
    names = list(columns)
    if len(names) > MOST_COLUMNS:
        page.text(f"The {MOST_COLUMNS:,} largest of {len(names):,}; result.json has them all.")
        names = sorted(names, key=lambda name: -(figure(columns, name, "rmse") or 0))[:MOST_COLUMNS]
    rows = ([name, figure(columns, name, "mae"), figure(columns, name, "rmse")] for name in names)
    page.table(["Column", "MAE", "RMSE"], rows)
