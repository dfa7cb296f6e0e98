"""A run or a backtest as a few lines of HTML with no script, which is what a notebook shows."""

from collections.abc import Sequence
from html import escape

from instep._report.record import RunRecord
from instep._report.sections.examples import next_in_brief, remarks_on_next
from instep._report.verdict import Trial, Verdict, tiles, verdict_on
from instep._runs import names

_COLOURS = {"good": "#0b9a5c", "warn": "#d98a12", "bad": "#d43c3c"}


def run_card(run: RunRecord) -> str:
    lines = [*next_in_brief(run), *remarks_on_next(run), f"Report: {run.folder / names.REPORT}"]
    return card(f"Run {run.name}: {run.model}, {run.status}", Trial.of(run), verdict_on(run), lines)


def card(title: str, trial: Trial, verdict: Verdict | None, lines: Sequence[str]) -> str:
    """It inherits the notebook's colours, so that it suits a dark theme too."""
    figures = "".join(
        f'<div>{escape(tile.label)}<div style="font-size:1.7em;font-weight:600">{escape(tile.value)}</div>'
        f'<small style="color:{_COLOURS.get(tile.tone, "inherit")}">{escape(tile.note)}</small></div>'
        for tile in tiles(trial)
    )
    judged = " ".join([verdict.title, *verdict.sentences]) if verdict else ""
    edge, rest = _COLOURS.get(verdict.tone if verdict else "", "#2563d9"), "\n".join(lines)
    return (
        # The classes keep MathJax from reading a name with dollar signs as a formula.
        f'<div class="tex2jax_ignore mathjax_ignore" style="border-left:4px solid {edge};padding:2px 14px">'
        f"<b>{escape(title)}</b><p>{escape(judged)}</p>"
        f'<div style="display:flex;flex-wrap:wrap;gap:8px 36px;margin:8px 0">{figures}</div>'
        f'<div style="white-space:pre-wrap;opacity:0.75">{escape(rest)}</div></div>'
    )
