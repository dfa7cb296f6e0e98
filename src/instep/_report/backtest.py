"""The report of a backtest."""

from collections.abc import Mapping
from typing import Any

from instep._report.page import Page
from instep._report.sections.accuracy import add_accuracy
from instep._report.sections.breakdown import add_breakdown, beside, bias_cell, forecaster_lines
from instep._report.sections.comparison import setting_text
from instep._report.sections.examples import add_windows
from instep._report.sections.timing import share_cell
from instep._report.units import count
from instep._report.verdict import Trial, tiles, verdict


def trial_of(record: Mapping[str, Any], scores: dict[str, Any] | None = None) -> Trial:
    """From backtest.json: all of it, or with `scores`, one origin."""
    return Trial(scores or record["scores"], record["config"]["model"], record["step_seconds"], "forecast")


def describe(record: Mapping[str, Any]) -> str:
    how = "trained afresh at each" if record["afresh"] else "trained at the first and updated at the others"
    origins, horizon = count(len(record["origins"]), "origin"), count(record["config"]["horizon"], "row")
    return f"A backtest of {record['config']['model']}: {horizon} from each of {origins}, {how}"


def backtest_page(name: str, record: Mapping[str, Any], shown: dict[str, Any]) -> Page:
    """`shown` has what a run's forecasts.json has."""
    page, trial = Page(name, describe(record)), trial_of(record)
    page.tiles(tiles(trial))
    if found := verdict(trial):
        page.notice(found.title, found.sentences, found.tone)
    page.heading("Forecasts")
    add_windows(page, "Forecast against truth", shown)
    _add_origins(page, trial, record)
    add_accuracy(page, trial)
    add_breakdown(page, trial, shown["breakdown"])
    page.heading("Settings")
    with page.folded("Training at the first origin"):
        page.facts({key: setting_text(v) for key, v in record["config"].items() if v not in (None, [], {})})
    return page


def _add_origins(page: Page, trial: Trial, record: Mapping[str, Any]) -> None:
    origins = [own["origin"] for own in record["origins"]]
    each = [trial_of(record, own["scores"]) for own in record["origins"]]
    label = f"mean error of {trial.subject}" if trial.subject else "mean error, standardised"
    best = trial.strongest() or "persistence"
    page.heading("By origin")
    if len(each) > 1:
        curves = {name: [own.overall(name) for own in each] for name in ("model", *trial.baselines)}
        lines = forecaster_lines(trial, curves)
        page.lines("Error by origin", lines, labels=origins, y_label=label, from_zero=True)
    header = [label[0].upper() + label[1:], trial.called(best).capitalize()]
    page.records(
        [
            {
                "Origin": origin,
                **dict(zip(header, beside(own.overall("model"), own.overall(best)), strict=True)),
                "MASE": own.of_one("model", "mase"),
                "Bias": bias_cell(own.overall("model", "bias")),
                "In 90% band": share_cell(own.scores["coverage"].get("0.9")),
            }
            for origin, own in zip(origins, each, strict=True)
        ]
    )
