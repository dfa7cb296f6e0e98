"""Several runs side by side."""

import json
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from instep._report.diagnosis import phase_means, seconds_in
from instep._report.page import Cell, Line, Page, Tone
from instep._report.record import RunRecord, dig, figure
from instep._report.sections.accuracy import add_lead_errors, baselines, epoch_line, lead_line, spans_decades
from instep._report.sections.examples import add_forecasts
from instep._report.sections.outcome import add_diagnosis, add_failure
from instep._report.sections.timing import add_rank_times, bytes_cell, seconds_cell
from instep._report.units import number

# More curves than this cannot be told apart; the tables still hold every run.
MOST_CURVES = 10
MOST_POINTS = 1000
MOST_RANK_ROWS = 2048


def add_comparison(page: Page, runs: Sequence[RunRecord]) -> None:
    _add_summary(page, runs)
    drawn = leading(runs)
    add_forecasts(page, drawn)
    add_curves(page, drawn, len(runs))
    page.heading("Time")
    add_phase_bars(page, runs)
    detailed = sum(len(run.ranks) for run in runs) <= MOST_RANK_ROWS
    for run in (run for run in runs if run.ranks):
        with page.folded(run.name):
            add_diagnosis(page, run)
            if detailed:
                add_rank_times(page, run.ranks)
    if stopped := [run for run in runs if run.status != "done"]:
        page.heading("Failures")
        for run in stopped:
            add_failure(page, run, f"The run {run.name}")
    _add_differences(page, runs)


def leading(runs: Sequence[RunRecord]) -> list[RunRecord]:
    """The runs that get a curve: all of them, or those with the least test error."""
    if len(runs) <= MOST_CURVES:
        return list(runs)
    return sorted(runs, key=lambda run: (run.figure("test", "mse") is None, run.figure("test", "mse")))[
        :MOST_CURVES
    ]


def add_curves(page: Page, runs: Sequence[RunRecord], out_of: int) -> None:
    if not any(run.history or run.result.get("test") for run in runs):
        return
    page.heading("Accuracy")
    if len(runs) < out_of:
        page.text(f"The {len(runs)} runs with the least test error, out of {out_of}.")
    by_epoch = [epoch_line(run, run.name, "val_mse", colour) for colour, run in enumerate(runs)]
    by_time = [
        Line(run.name, list(accumulate(figure(e, "seconds") or 0 for e in run.history)), line.y)
        for run, line in zip(runs, by_epoch, strict=True)
    ]
    logarithmic = spans_decades(by_epoch)
    with page.side_by_side():
        for title, label, lines in (("epoch", "epoch", by_epoch), ("time", "seconds", by_time)):
            page.lines(
                f"Validation error by {title}",
                map(_thinned, lines),
                x_label=label,
                y_label="MSE",
                log_y=logarithmic,
            )
    leads = [lead_line(run, run.name, "mse", colour) for colour, run in enumerate(runs)]
    if (scored := [run for run in runs if baselines(run)]) and _same_test(scored):
        leads.append(lead_line(scored[0], "persistence", "persistence", None))
    add_lead_errors(page, leads)


def add_phase_bars(page: Page, runs: Sequence[RunRecord]) -> None:
    timed = [run for run in runs if run.ranks]
    means = [{"seconds": phase_means(run.ranks)} for run in timed]
    page.stacked_bars(
        "Wall time of each run by phase, averaged over its ranks",
        [run.name for run in timed],
        {
            phase: [seconds_in(mean, phase) for mean in means]
            for phase, any in phase_means(means).items()
            if any
        },
        unit="s",
    )


def setting_text(value: Any) -> str | None:
    if isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
        return ", ".join(map(str, value[:20])) + (f" and {len(value) - 20} more" if len(value) > 20 else "")
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _thinned(line: Line) -> Line:
    stride = -(-len(line.x) // MOST_POINTS) or 1
    return Line(line.name, line.x[::-stride][::-1], line.y[::-stride][::-1], line.style, line.colour)


def _same_test(runs: Sequence[RunRecord]) -> bool:
    """Persistence has no weights, so its error differs only where the test windows do."""
    tests = {(run.figure("test", "windows"), number(baselines(run).get("persistence"), 3)) for run in runs}
    return len(tests) <= 1


def _add_summary(page: Page, runs: Sequence[RunRecord]) -> None:
    errors = {run.name: error for run in runs if (error := run.figure("test", "mse")) is not None}
    rates = {run.name: rate for run in runs if (rate := run.figure("speed", "windows_per_second"))}
    losers = [
        run.name for run in runs if errors.get(run.name, -1) > min(baselines(run).values(), default=1e300)
    ]
    best = min(errors, key=errors.__getitem__, default=None)
    fastest = max(rates, key=rates.__getitem__, default=None)
    notes = [f"{fastest} trains fastest, at {number(rates[fastest], 3)} windows a second."] if fastest else []
    notes += [f"Worse than a baseline that needs no training: {', '.join(losers)}."] if losers else []
    if not _same_test([run for run in runs if run.name in errors]):
        best = None
        page.notice(
            "These runs were tested on different windows, so their errors do not compare.", notes, "warn"
        )
    elif best:
        title = f"{best} has the least test error, an MSE of {number(errors[best])}."
        page.notice(title, notes, "bad" if best in losers else "good")
    page.heading("Runs")
    tones: dict[str | None, Tone] = {best: "good", **dict.fromkeys(losers, "bad")}
    rows = [_summary_row(run, tones.get(run.name, ""), "good" if run.name == fastest else "") for run in runs]
    page.table(list(rows[0]), (list(row.values()) for row in rows))


def _summary_row(run: RunRecord, accuracy: Tone, speed: Tone) -> dict[str, object]:
    error, rate = run.figure("test", "mse"), run.figure("speed", "windows_per_second")
    return {
        "Run": run.name,
        "Test MSE": Cell(number(error), error, accuracy),
        "Windows/s": Cell(number(rate, 3), rate, speed),
        "MAE": run.figure("test", "mae"),
        "Best baseline": min(baselines(run).values(), default=None),
        "Ranks": len(run.ranks) or run.figure("config", "ranks"),
        "Wall": seconds_cell(largest(run, "wall_seconds")),
        "Peak memory": bytes_cell(largest(run, "peak_rss_bytes")),
        "Model": run.model,
        "Status": Cell(run.status, tone="" if run.status == "done" else "bad"),
    }


def largest(run: RunRecord, key: str) -> float | None:
    return max((figure(account, key) or 0 for account in run.ranks), default=None)


def _add_differences(page: Page, runs: Sequence[RunRecord]) -> None:
    configured = [run for run in runs if run.result.get("config")]
    keys = dict.fromkeys(key for run in configured for key in run.result["config"] if key != "out")
    values = {key: [setting_text(dig(run.result, "config", key)) for run in configured] for key in keys}
    if not values:
        return
    differing = [key for key in keys if len(set(values[key])) > 1]
    page.heading("Settings")
    if differing:
        rows = ([run.name, *(values[key][row] for key in differing)] for row, run in enumerate(configured))
        page.table(["Run", *differing], rows)
    with page.folded("Settings that all runs share"):
        page.facts({key: texts[0] for key, texts in values.items() if key not in differing and texts[0]})
