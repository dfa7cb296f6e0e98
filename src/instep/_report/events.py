"""The page of `instep detect`: the scores with the events marked, and the strongest events close up."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from instep._report.page import Line, Page
from instep._report.units import count

_MOST_LISTED = 1000


def write_events_report(
    source: str,
    events: Sequence[Mapping[str, Any]],
    labels: Sequence[str],
    scores: Sequence[float],
    marks: Sequence[int],
    limit: float,
    out: Path,
) -> None:
    """`marks` are the places among `scores` at which the events begin."""
    page = Page("Events", f"{source} \N{MIDDLE DOT} {count(len(events), 'event')}")
    page.heading("Scores")
    lines = [
        Line("score", range(len(scores)), scores, colour=0),
        Line("threshold", [0, len(scores) - 1], [limit, limit], "dashed", "grey"),
        Line("event", marks, [scores[mark] for mark in marks], "points", 1),
    ]
    title = "The largest error of each row's forecast"
    page.lines(title, lines, y_label="standard deviations", log_y=True, labels=labels)
    if events:
        page.table(
            ["Series", "Start", "End", "Score", "Moved first"],
            (
                [own["series"], *own["times"], own["score"], ", ".join(own["columns"])]
                for own in events[:_MOST_LISTED]
            ),
        )
        page.heading("The strongest")
    with page.side_by_side():
        for event in (event for event in events if "trace" in event):
            trace = event["trace"]
            curves = zip(event["columns"], trace["values"], strict=False)
            page.lines(
                f"{event['series']}, at {event['times'][0]}",
                [Line(name, range(len(values)), values) for name, values in curves],
                y_label="change",
                marker=(trace["start"], "event"),
                labels=trace["times"],
            )
    page.write(out)
