"""A run's errors and speed, as lines of text."""

from collections.abc import Mapping
from typing import Any

from instep._forecast.serve.run import Run
from instep._runs import names


def print_run(run: Run, *, kept: bool = True) -> None:
    result = run.result
    if "test" in result:
        print_scores(result["test"], result["model"]["name"])
    ranks = len(result["ranks"])
    print(
        f"Trained {result['speed']['windows_per_second']:,.0f} windows/s on {ranks} rank{'s' * (ranks > 1)}."
    )
    for sentence in result["diagnosis"]["sentences"]:
        print(sentence)
    if kept:
        print(f"Report: {run.folder / names.REPORT}")


def print_scores(scores: Mapping[str, Any], model: str) -> None:
    rows = {model: scores, **scores["baselines"]}
    width = max(map(len, rows))
    print(f"{'':{width}}  {'MSE':>10}  {'MAE':>10}   on {scores['windows']:,} windows, standardised columns")
    for name, errors in rows.items():
        print(f"{name:{width}}  {_figure(errors['mse']):>10}  {_figure(errors['mae']):>10}")
    for name, errors in scores["baselines"].items():
        if scores["mse"] is not None and errors["mse"] < scores["mse"]:
            print(f"The model loses to the {name} baseline.{' Try --model auto.' * (model != 'auto')}")
    for level, share in scores["coverage"].items():
        if share is not None:
            print(f"{float(level):.0%} intervals hold {share:.1%} of these values.")
    for runtime, figures in scores.get("runtimes", {}).items():
        print(
            f"{runtime}: MSE {_figure(figures['mse'])}, {figures['latency_ms']:.3g} ms for one window, "
            f"{figures['windows_per_second']:,.0f} windows/s in batches of {figures['batch_size']}"
        )


def _figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.5g}"
