"""Forecast against truth, for the test windows that each run kept in forecasts.json."""

import math
from collections.abc import Sequence
from typing import Any

from instep._report.page import Page
from instep._report.record import RunRecord
from instep._report.units import is_number

# At about 9 bytes a value, this keeps a page small enough to mail.
MOST_VALUES = 250_000

Columns = list[list[float | None]]


def add_forecasts(page: Page, runs: Sequence[RunRecord]) -> None:
    """One chart. Runs that forecast the same window share its picture."""
    kept = [(colour, run, found) for colour, run in enumerate(runs) if (found := run.forecasts())]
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
    page.heading("Forecast")
    page.forecasts(
        f"Forecast against truth, on {_part(kept[0][1])} rows",
        [str(name) for name in columns[:width]],
        [_compact(window, width) for window in windows[::stride]],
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
            [round(value, places) if is_number(value) else None for value in values]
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
    known = [value for value in values if is_number(value)] or [0.0]
    spread = (max(known) - min(known)) or abs(known[0]) * 1e-3 or 1e-3
    return 3 - math.floor(math.log10(spread))
