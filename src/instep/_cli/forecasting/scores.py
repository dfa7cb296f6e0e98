"""A run's next forecast, errors and speed, as lines of text. The words are the report's."""

from collections.abc import Mapping, Sequence
from typing import Any

from instep._forecast.run import Run
from instep._report.record import RunRecord
from instep._report.sections.examples import next_in_brief, remarks_on_next
from instep._report.units import count, number, percent
from instep._report.verdict import Trial, Verdict, signed, verdict, verdict_on
from instep._runs import names

_MOST_COLUMNS = 8


def print_run(run: Run, *, kept: bool = True, with_next: bool = True) -> None:
    result, record = run.result, RunRecord.of(run.folder, run.result)
    if with_next:
        for line in [*next_in_brief(record), *remarks_on_next(record)]:
            print(line)
    print_trial(Trial.of(record), verdict_on(record))
    ranks = len(result["ranks"])
    print(f"Trained {result['speed']['windows_per_second']:,.0f} windows/s on {count(ranks, 'rank')}.")
    for sentence in result["diagnosis"]["sentences"]:
        print(sentence)
    if kept:
        print(f"Report: {run.folder / names.REPORT}")


def print_scores(scores: Mapping[str, Any], run: Run) -> None:
    trial = Trial(dict(scores), run.result["model"]["name"], run.result["data"]["step_seconds"], "window")
    print_trial(trial, verdict(trial))
    for runtime, figures in scores.get("runtimes", {}).items():
        print(
            f"{runtime}: MSE {number(figures['mse'], 5)}, {figures['latency_ms']:.3g} ms for one window, "
            f"{figures['windows_per_second']:,.0f} windows/s in batches of {figures['batch_size']}"
        )


def print_trial(trial: Trial, found: Verdict | None) -> None:
    if found:
        advice = ["Try --model auto."] * (found.tone == "bad" and trial.model not in ("auto", "best"))
        print("\n".join([found.title, *found.sentences, *advice]))
    if not trial.scores:
        return
    labels = {"model": trial.model} | {name: _label(trial, name) for name in trial.baselines}
    _print_table(
        ["", "MSE", "MAE", "MASE"],
        [
            [label, *(number(trial.of_one(name, key), 5) for key in ("mse", "mae", "mase"))]
            for name, label in labels.items()
        ],
        f"on {count(trial.scores['windows'], trial.unit)}, standardised columns",
    )
    if len(trial.columns) <= _MOST_COLUMNS:
        rows = [_column_row(trial, column) for column in trial.columns]
        _print_table(
            ["", "MAE", "baseline", "bias"], rows, "in the data's units, beside the strongest baseline"
        )
    for level, share in trial.scores["coverage"].items():
        if share is not None:
            print(f"{float(level):.0%} intervals hold {percent(share)} of these values.")


def _label(trial: Trial, baseline: str) -> str:
    return baseline if baseline == "persistence" else f"seasonal: {trial.called(baseline)}"


def _column_row(trial: Trial, column: str) -> list[str]:
    best, bias = trial.strongest(column), trial.of_one("model", "bias", column)
    errors = [trial.of_one(name, "mae", column) for name in ("model", best or "persistence")]
    return [column, *map(number, errors), number(None) if bias is None else signed(bias)]


def _print_table(header: Sequence[str], rows: Sequence[Sequence[str]], remark: str) -> None:
    width = max(19, *(len(row[0]) for row in rows))
    for row in (header, *rows):
        figures = "".join(f"  {cell:>10}" for cell in row[1:])
        print(f"{row[0]:{width}}{figures}" + f"   {remark}" * (row is header))
