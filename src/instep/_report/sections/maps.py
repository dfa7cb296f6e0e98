"""A gridded field as maps: one forecast beside the truth, and the test's errors beside the baselines'."""

from collections.abc import Callable
from typing import Any

from instep._report.page import Map, Page
from instep._report.sections.breakdown import bias_cell
from instep._report.verdict import Trial

Grid = list[list[float | None]]


def add_maps(page: Page, trial: Trial, fields: list[dict[str, Any]]) -> None:
    if not fields:
        return
    page.heading("Maps")
    for place in page.choices("Variable", [field["variable"] for field in fields]):
        _add_field(page, trial, fields[place])


def _add_field(page: Page, trial: Trial, field: dict[str, Any]) -> None:
    forecasters, columns, states = ["model", *trial.baselines], trial.columns, field["states"]
    name = field["variable"] + f" in {field['units']}" * bool(field["units"])
    where = {"latitudes": field["latitudes"], "longitudes": field["longitudes"]}
    if field["layers"] > 1:
        page.text(f"This is the first of the variable's {field['layers']:,} layers.")
    title = f"{name} at {field['time']}, the last lead of one test window"
    page.maps(title, [Map("forecast", states["forecast"]), Map("truth", states["truth"])], **where)
    keys = {own: str(int(trial.of_one(own, "period") or 1)) for own in trial.baselines}
    misses = [
        Map(trial.called(own), _less(states[key], states["truth"]))
        for own, key in ({"model": "forecast"} | keys).items()
        if key in states
    ]
    page.maps("Each forecast less that truth", misses, centred=True, **where)

    def errors(own: str) -> Grid:
        return _each(field["places"], lambda place: trial.of_one(own, "rmse", columns[place]))

    maps = [Map(trial.called(own), errors(own)) for own in forecasters]
    page.maps("RMSE over all test windows and leads", maps, **where)
    page.subheading(f"Errors of {name}, with each cell weighted by the cosine of its latitude")
    page.table(
        ["Forecaster", "RMSE", "MAE", "Bias"],
        (
            [
                trial.model if own == "model" else trial.repeating(own),
                *(trial.over_area(field, own, key) for key in ("rmse", "mae")),
                bias_cell(trial.over_area(field, own, "bias")),
            ]
            for own in forecasters
        ),
    )


def _each(places: list[list[int]], value: Callable[[int], float | None]) -> Grid:
    return [[value(place) if place >= 0 else None for place in row] for row in places]


def _less(forecast: Grid, truth: Grid) -> Grid:
    return [
        [None if a is None or b is None else a - b for a, b in zip(*rows, strict=True)]
        for rows in zip(forecast, truth, strict=True)
    ]
