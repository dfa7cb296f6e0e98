"""The next forecast, and forecast against truth for the test windows that a run kept in forecasts.json."""

import math
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from instep._base.spelling import setting
from instep._report.page import Page
from instep._report.record import RunRecord, dig
from instep._report.units import count, is_number

# At about 9 bytes a value, this keeps a page small enough to mail.
MOST_VALUES = 250_000
_MOST_IN_BRIEF = 4
_EDGES = ("low", "high", "inner_low", "inner_high")

Columns = list[list[float | None]]


def add_next_forecast(page: Page, run: RunRecord) -> None:
    upcoming = dig(run.forecasts, "next")
    if not upcoming:
        return
    page.heading("Next forecast")
    if examples := upcoming["examples"]:
        title = (
            f"{span_of(examples[0])}{', in the first series' * (len({e['times'][-1] for e in examples}) > 1)}"
        )
        windows = [_compact(window_of(example), len(upcoming["columns"])) for example in examples]
        page.forecasts(title, upcoming["columns"], windows, zone=dig(run.forecasts, "zone"), large=True)
    if remarks := [*filter(None, [_shown_of_all(run, upcoming)]), *remarks_on_next(run)]:
        page.text(" ".join(remarks))


def next_in_brief(run: RunRecord) -> list[str]:
    """The first series' next forecast, as a few lines."""
    upcoming = dig(run.forecasts, "next")
    if not upcoming or not upcoming["examples"]:
        return []
    example = upcoming["examples"][0]
    series = f" of {example['series']}" * ((run.figure("data", "series") or 1) > 1)
    zone = f" ({zone})" if (zone := dig(run.forecasts, "zone")) else ""
    lines = [f"The next forecast{series} has {span_of(example)}{zone}."]
    for place, name in enumerate(upcoming["columns"][:_MOST_IN_BRIEF]):
        if values := [value for value in example["forecast"][place] if is_number(value)]:
            decimals = max(_decimals([*example["truth"][place], *values]) - 1, 0)
            figures = values[0], values[-1], min(values), max(values)
            first, last, low, high = (f"{value:,.{decimals}f}" for value in figures)
            lines.append(
                f"  {name}: {first}"
                + f" at first, {last} at last, from {low} to {high}" * (len(values) > 1)
                + _reach(example, place, decimals)
            )
    return lines


def _reach(example: dict[str, Any], place: int, decimals: int) -> str:
    edges = zip(example["low"][place], example["high"][place], strict=True) if "low" in example else ()
    widths = [high - low for low, high in edges if is_number(low) and is_number(high)]
    return f"; its 90% band is {fmean(widths):,.{decimals}f} wide on average" if widths else ""


def remarks_on_next(run: RunRecord) -> list[str]:
    upcoming = dig(run.forecasts, "next") or {"examples": [], "notes": []}
    early = max((example["rows_before_end"] for example in upcoming["examples"]), default=0)
    if not early:
        return list(upcoming["notes"])
    learnt = ", and the model has learnt those" * bool(run.result.get("refitted"))
    return [
        f"The data lacks the known inputs of its future, so this starts from the latest origin that has "
        f"them, {count(early, 'row')} before its end{learnt}. For what comes next, "
        f"predict with {setting('future')}.",
        *upcoming["notes"],
    ]


def span_of(example: dict[str, Any]) -> str:
    """The times that it forecasts, such as "24 rows, from 2024-03-01 00:00 to 2024-03-01 23:00"."""
    ahead = len(example["forecast"][0])
    first, last = (
        re.sub(r"( \d\d:\d\d):00(?:[+-]\d\d:\d\d)?$", r"\1", example["times"][place])
        for place in (-ahead, -1)
    )
    return f"{count(ahead, 'row')}, from {first} to {last}" if ahead > 1 else f"1 row, at {last}"


def add_windows(page: Page, title: str, found: dict[str, Any]) -> None:
    """Forecasts against truth, from a document like forecasts.json."""
    windows = [_compact(window_of(example), len(found["columns"])) for example in found["examples"]]
    page.forecasts(title, found["columns"], windows, zone=found.get("zone"))


def window_of(example: dict[str, Any]) -> dict[str, Any]:
    curves = {"values": example["forecast"]} | {edge: example[edge] for edge in _EDGES if edge in example}
    return example | {"forecasts": [({"name": "forecast", "colour": 0}, curves)]}


def _shown_of_all(run: RunRecord, upcoming: dict[str, Any]) -> str:
    sizes = {
        "series": (len(upcoming["examples"]), run.figure("data", "series") or 0),
        "columns": (len(upcoming["columns"]), len(dig(run.result, "data", "columns") or ())),
    }
    parts = [f"{shown:,} of {all:,} {noun}" for noun, (shown, all) in sizes.items() if 0 < shown < all]
    return f"This shows {' and '.join(parts)}; instep predict gives them all." * bool(parts)


def add_forecasts(page: Page, runs: Sequence[RunRecord]) -> None:
    """One chart. Runs that forecast the same window share its picture."""
    kept = [(colour, run, found) for colour, run in enumerate(runs) if (found := run.forecasts)]
    kept = [entry for entry in kept if entry[2].get("examples")]
    if not kept:
        return
    columns = kept[0][2]["columns"]
    windows: list[dict[str, Any]] = []
    for colour, run, found in kept:
        if found["columns"] != columns:
            continue
        for example in found["examples"]:
            shown = {"series": str(example["series"]), "times": example["times"], "truth": example["truth"]}
            window = next((w for w in windows if all(w[key] == shown[key] for key in shown)), None)
            if window is None:
                windows.append(window := shown | {"forecasts": []})
            name = run.name if len(runs) > 1 else "forecast"
            curves = {"values": example["forecast"]}
            if len(runs) == 1 and example.get("half_width"):
                curves |= _interval(example["forecast"], example["half_width"])
            elif len(runs) == 1:
                curves |= {edge: example[edge] for edge in ("low", "high") if edge in example}
            window["forecasts"].append(({"name": name, "colour": colour}, curves))

    cost = max(len(w["times"]) * (1 + sum(len(curves) for _, curves in w["forecasts"])) for w in windows)
    width = max(1, min(len(columns), MOST_VALUES // cost))
    stride = math.ceil(len(windows) / max(1, MOST_VALUES // (cost * width)))
    page.heading("Past forecasts")
    page.forecasts(
        f"Forecast against truth, on {_part(kept[0][1])} rows",
        [str(name) for name in columns[:width]],
        [_compact(window, width) for window in windows[::stride]],
        zone=kept[0][2].get("zone"),
    )
    if width < len(columns):
        page.text(f"The first {width:,} of {len(columns):,} columns are shown.")
    if others := [run.name for _, run, found in kept if found["columns"] != columns]:
        page.text(f"Not shown, because their columns differ: {', '.join(others)}.")


def _interval(forecast: Columns, half_width: Columns) -> dict[str, Columns]:
    pairs = [list(zip(*column, strict=True)) for column in zip(forecast, half_width, strict=True)]
    return {
        edge: [
            [a + sign * b if is_number(a) and is_number(b) else None for a, b in column] for column in pairs
        ]
        for edge, sign in (("low", -1), ("high", 1))
    }


def _part(run: RunRecord) -> str:
    """A run takes its examples from the last part that has windows."""
    if run.figure("data", "windows", "test") != 0:
        return "test"
    return "validation" if run.figure("data", "windows", "val") else "training"


def _compact(window: dict[str, Any], width: int) -> dict[str, Any]:
    decimals = [_decimals(values) for values in window["truth"][:width]]

    def rounded(columns: Columns) -> Columns:
        return [
            [value and round(value, places) for value in values]
            for values, places in zip(columns, decimals, strict=False)
        ]

    return {
        "series": window["series"],
        "times": [str(time) for time in window["times"]],
        "truth": rounded(window["truth"]),
        "forecasts": [
            about | {key: rounded(columns) for key, columns in curves.items()}
            for about, curves in window["forecasts"]
        ],
    }


def _decimals(values: Sequence[float | None]) -> int:
    """Four digits of the window's range, not of its level: 60.0031 Hz must not become 60."""
    known = [value for value in values if value is not None] or [0.0]
    spread = (max(known) - min(known)) or abs(known[0]) * 1e-3 or 1e-3
    return 3 - math.floor(math.log10(spread))
