"""Where the errors lie: by lead, hour and weekday, and the worst days and series."""

from datetime import date
from typing import Any

from instep._report.page import Cell, Line, Page
from instep._report.units import count, is_number, number
from instep._report.verdict import Trial, signed, standing_of

WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def add_breakdown(page: Page, trial: Trial, views: list[dict[str, Any]]) -> None:
    if not views:
        return
    page.heading("Where it misses")
    names = [view["column"] or "All, standardised" for view in views]
    for place in page.choices("Column", names):
        _add_view(page, trial, views[place])


def forecaster_lines(trial: Trial, curves: dict[str, list[float | None]], first: int = 0) -> list[Line]:
    """The model, and its baselines dashed."""
    colours: list[Any] = [0, "grey", 1, 2]
    return [
        Line(trial.called(name), range(first, first + len(y)), y, "dashed" if colour else "solid", colour)
        for (name, y), colour in zip(curves.items(), colours, strict=False)
    ]


def _add_view(page: Page, trial: Trial, view: dict[str, Any]) -> None:
    label = f"mean error of {view['column']}" if view["column"] else "mean error, standardised"
    axes: dict[str, Any] = {"y_label": label, "from_zero": True}
    leads = range(1, len(view["coverage"]) + 1)
    with page.side_by_side():
        page.lines(
            "Error by lead time", forecaster_lines(trial, view["lead"], 1), x_label="rows ahead", **axes
        )
        if any(map(is_number, view["coverage"])):
            held = Line("held", leads, [share and 100 * share for share in view["coverage"]], colour=0)
            stated = Line("stated", leads, [90] * len(leads), "dashed", "grey")
            page.lines("Inside the 90% band, by lead time", [held, stated], x_label="rows ahead", y_label="%")
        if "hour" in view:
            hours = [hour for hour, error in enumerate(view["hour"]["model"]) if is_number(error)]
            lines = forecaster_lines(trial, {name: [y[h] for h in hours] for name, y in view["hour"].items()})
            page.lines("Error by hour of the day", lines, labels=[f"{hour:02}:00" for hour in hours], **axes)
        if "weekday" in view:
            page.lines("Error by weekday", forecaster_lines(trial, view["weekday"]), labels=WEEKDAYS, **axes)
    best = trial.strongest(view["column"]) or "persistence"
    rival = trial.called(best).capitalize()
    with page.side_by_side():
        if days := view.get("days"):
            with page.titled("The worst days"):
                rows = (
                    [_day(own["day"]), *beside(own["model"], own[best]), bias_cell(own["bias"])]
                    for own in days
                )
                page.table(["Day", "Mean error", rival, "Bias"], rows)
        if series := view.get("series"):
            with page.titled("The worst series"):
                rows = ([own["name"], own["mase"], *beside(own["model"], own[best])] for own in series)
                page.table(["Series", "MASE", "Mean error", rival], rows)
                won, scored = view["series_won"][best], count(view["series_scored"], "series")
                page.text(f"The model beats {trial.repeating(best)} in {won:,} of {scored}.")


def beside(error: float | None, rival: float | None) -> list[object]:
    """Two cells. The model's is marked where it loses."""
    loses = error is not None and rival is not None and standing_of(error, rival) == "bad"
    return [Cell(number(error), error, "bad" if loses else ""), rival]


def bias_cell(bias: float | None) -> Cell | None:
    return None if bias is None else Cell(signed(bias), bias)


def _day(text: str) -> Cell:
    day = date.fromisoformat(text)
    return Cell(f"{text} {WEEKDAYS[day.weekday()]}")
