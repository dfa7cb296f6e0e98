"""The HTML reports."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from instep._report.page import Line, Page, Tile
from instep._report.sections.timing import add_rank_times
from instep._storage.results.metrics import MB
from instep._storage.results.summary import NOTICE, Summary, headline_figures
from instep._storage.stores.latency import PERCENTILES

_MOST_RANK_LINES = 16


def write_run_page(summary: Summary, path: Path) -> None:
    title = f"{summary['model']} on {summary['num_accelerators']} x {summary['accelerator_type'] or 'rank'}"
    page = Page(title, f"{summary['category'].capitalize()} category. {NOTICE}")
    verdict = summary["metric"].get("train_au_meet_expectation")
    if verdict:
        passed = verdict == "success"
        sentences = summary["diagnosis"]["sentences"]
        page.notice("Passed" if passed else "Did not pass", sentences, "good" if passed else "bad")
    else:
        page.notice("Where the time went", summary["diagnosis"]["sentences"])
    if summary["warnings"]:
        page.notice("Read with care", summary["warnings"], "warn")
    page.tiles(Tile(*figure) for figure in headline_figures(summary))
    if "search" in summary:
        _add_search(page, summary)
    if verdict:
        _add_epochs(page, summary)
    else:
        _add_checkpoints(page, summary["metric"])
    page.heading("Latency")
    kinds = {"One transfer": "read_latency_ms", "Opening a file": "open_latency_ms"}
    measured = {label: summary["io"][key] for label, key in kinds.items() if summary["io"].get(key)}
    page.table(["Milliseconds", *PERCENTILES], ([label, *row.values()] for label, row in measured.items()))
    page.heading("Ranks")
    add_rank_times(page, summary["ranks"])
    page.heading("Parameters")
    page.facts({key: str(value) for key, value in summary["parameters"].items()})
    page.write(path)


def _add_epochs(page: Page, summary: Summary) -> None:
    metric, io = summary["metric"], summary["io"]
    epochs = list(range(1, summary["epochs"] + 1))
    needed = 100 * summary["parameters"]["metric.au"]
    page.heading("By epoch")
    with page.side_by_side():
        curves = [
            Line("mean of ranks", epochs, metric["train_au_percentage"]),
            Line("needed", epochs, [needed] * len(epochs), "dashed", "grey"),
        ]
        page.lines("Accelerator utilisation", curves, x_label="epoch", y_label="%", from_zero=True)
        curves = [
            Line(
                name,
                epochs,
                [_rate(count, seconds) for count, seconds in zip(io[key], io["seconds"], strict=True)],
                style="dashed" if key == "device_bytes" else "solid",
            )
            for name, key in (("read", "bytes_read"), ("from the device", "device_bytes"))
        ]
        page.lines("Throughput", curves, x_label="epoch", y_label="MB/s", from_zero=True)
    page.heading("By rank")
    starved_first = sorted(summary["ranks"], key=lambda rank: -sum(rank["starved_seconds"]))
    shown = sorted(starved_first[:_MOST_RANK_LINES], key=lambda rank: rank["rank"])
    if len(shown) < len(starved_first):
        page.text(f"The charts show the {len(shown)} ranks that waited longest for data.")
    charts = [
        ("Accelerator utilisation", "au_percentage", "%"),
        ("Throughput", "samples_per_second", "samples/s"),
    ]
    with page.side_by_side():
        for title, key, unit in charts:
            curves = [Line(f"rank {rank['rank']}", epochs, rank[key]) for rank in shown]
            page.lines(f"{title} of each rank", curves, x_label="epoch", y_label=unit, from_zero=True)
    with page.folded("Each rank's reads"):
        page.table(
            ["Rank", "Host", "Samples", "Waited for data (s)", "Read p50 (ms)", "Read p99 (ms)"],
            (
                [
                    *(rank["rank"], rank["host"], sum(rank["samples_read"]), sum(rank["starved_seconds"])),
                    *map(rank["read_latency_ms"].get, ("p50", "p99")),
                ]
                for rank in summary["ranks"]
            ),
        )


def _rate(count: int | None, seconds: float) -> float | None:
    return None if count is None else count / seconds / MB


def _add_checkpoints(page: Page, metric: Mapping[str, Any]) -> None:
    page.heading("By checkpoint")
    curves = []
    for action in ("save", "load"):
        rates = [
            metric["checkpoint_size_GB"] / s for s in metric.get(f"{action}_checkpoint_duration_seconds", ())
        ]
        curves.append(Line(action, range(1, len(rates) + 1), rates))
    page.lines("Throughput", curves, x_label="checkpoint", y_label="GB/s", from_zero=True)


def _add_search(page: Page, summary: Summary) -> None:
    trials = sorted(summary["search"]["trials"], key=lambda trial: trial["num_accelerators"])
    counts = [trial["num_accelerators"] for trial in trials]
    page.heading("Search")
    page.text(summary["search"]["conclusion"])
    curves = [
        Line("AU", counts, [trial["au_percentage"] for trial in trials]),
        Line("needed", counts, [100 * summary["parameters"]["metric.au"]] * len(counts), "dashed", "grey"),
    ]
    page.lines("Accelerator utilisation", curves, x_label="accelerators", y_label="%", from_zero=True)


def write_runs_page(report: Mapping[str, Any], columns: Sequence[tuple[str, str]], path: Path) -> None:
    page = Page(f"{report['overall']['model'] or 'Storage'}: {len(report['runs'])} runs", NOTICE)
    spread = f"They lie within {report['overall']['spread_percentage']:.1f}%."
    if report["problems"]:
        page.notice("These runs do not make a result", report["problems"], "bad")
    elif report["comparable"] is False:
        page.notice("The runs agree, but are not comparable with others", [spread], "warn")
    else:
        page.notice("The runs agree", [spread], "good")
    if report["warnings"]:
        page.notice("Read with care", report["warnings"], "warn")
    rows = ([name, *(run[key] for _, key in columns)] for name, run in report["runs"].items())
    page.table(["Run", *(label for label, _ in columns)], rows)
    page.write(path)
