"""Accuracy on real data.

Test MSE on standardised columns, with default settings unless stated. The grid data, which has no noise, is
split 8,1,1 by scenario, with 60 rows in and 30 out. ETTh1 is split 8640,2880,2880, with 336 rows in, and
every test window is scored. Times are CPU seconds on one thread, without imports: for instep the whole of
`instep.train`, which also reads the file, scores every part and writes the report; for neuralforecast its
`fit` alone.

The rival's training is held to a few core-minutes in all, in steps of 256 windows, with no tuning, so its
errors are those of a short run and not the best that these models can reach. The published figures are from
the [FITS repository](https://github.com/VEWOXIC/FITS), after its authors stopped dropping the last test
batch. They tuned the lookback, so the comparison is not strictly like for like.
"""

import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import pandas as pd

import instep
import instep._forecast.fit.rank  # so that no training's time includes importing torch
from benchmarks.harness import Figure, real_data, rival_python

LOOKBACK = 336
PUBLISHED = {
    96: {"FITS": 0.375, "PatchTST": 0.385, "DLinear": 0.384},
    192: {"FITS": 0.407, "PatchTST": 0.413, "DLinear": 0.443},
    336: {"FITS": 0.430, "PatchTST": 0.440, "DLinear": 0.446},
    720: {"FITS": 0.427, "PatchTST": 0.456, "DLinear": 0.504},
}


def timed_training(data, **settings):
    with TemporaryDirectory() as scratch:
        started = process_time()
        result = instep.train(data, threads=1, out=Path(scratch, "run"), **settings).result
        return result, process_time() - started


def outcome(result, seconds):
    test = result["test"]
    return f"{test['mse']:.4g} in {seconds:.1f} s; 90% intervals hold {test['coverage']['0.9']:.1%}"


def grid_figures(grid):
    def train(model, **settings):
        return timed_training(grid / "scenarios", model=model, split="8,1,1", **settings)

    result, seconds = train("auto")
    mse, persistence = result["test"]["mse"], result["test"]["baselines"]["persistence"]["mse"]
    named = train("linear")[0]["test"]["baselines"]["persistence"]["mse"]
    measured = (
        f"{named:.4g}; on `auto`'s windows, which include those with a short history, {persistence:.4g}"
    )
    yield Figure("Grid, persistence", measured)
    yield Figure("Grid, `auto`", outcome(result, seconds), "a tenth of persistence's", mse < persistence / 10)
    for model in ("linear", "dmd"):
        yield Figure(f"Grid, `{model}`, `noise=0`", outcome(*train(model, model_options={"noise": 0})))
    for model in ("linear", "dmd", "lstm", "cnn", "cnn2d"):
        yield Figure(f"Grid, `{model}`", outcome(*train(model)))
    yield Figure("Grid, `stgcn`, 3 epochs", outcome(*train("stgcn", graph=grid / "grid_graph.csv", epochs=3)))


def ett_figures(path, rival):
    def train(model, horizon, **settings):
        window = {"lookback": LOOKBACK, "horizon": horizon}
        return timed_training(path, model=model, split="8640,2880,2880", **window, **settings)

    result, seconds = train("auto", 96, refit=False, model_options={"calendar": False})
    what, met = "ETTh1, 96 ahead, `auto`, with no calendar", result["test"]["mse"] <= 0.365
    yield Figure(what, outcome(result, seconds), "at most 0.365", met)
    printed, _ = rival.communicate()
    if rival.returncode:
        raise RuntimeError(f"neuralforecast ended with exit code {rival.returncode}")
    rivals = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    for horizon, published in PUBLISHED.items():
        result, seconds = train("linear", horizon)
        test, where = result["test"], f"ETTh1, {horizon} ahead"
        quoted = ", ".join(f"{name} {mse:.3f}" for name, mse in published.items())
        best = test["mse"] < min(published.values())
        measured = f"{outcome(result, seconds)}; published: {quoted}"
        yield Figure(f"{where}, `linear`", measured, "below the published errors", best)
        for other in (line for line in rivals if line["horizon"] == horizon):
            taken = f"{other['seconds']:.1f} s, {other['seconds'] / seconds:.1f} times as long"
            what = f"{where}, neuralforecast {other['model']}, {other['steps']} steps"
            yield Figure(what, f"{other['mse']:.4f} in {taken}")


def update_figure(path, days=60):
    rows, known = pd.read_csv(path), ["holiday", "workingday", "weather", "temp", "hum"]
    problem, cut = {"target": ["users"], "known": known, "horizon": 24, "threads": 1}, len(rows) - 24 * days

    def timed_with_error(make):
        started = process_time()
        run, seconds = make(), process_time() - started
        errors = [
            run.predict(rows[:day], future=ahead[["date_time", *known]])["users"] - ahead["users"].to_numpy()
            for day in range(cut, len(rows), 24)
            for ahead in [rows[day : day + 24]]
        ]
        return seconds, pd.concat(errors).abs().mean()

    with TemporaryDirectory() as scratch:
        before = instep.train(rows[: cut - 24], out=Path(scratch, "before"), **problem)
        updated = timed_with_error(lambda: before.update(rows[:cut], out=Path(scratch, "updated")))
        afresh = timed_with_error(lambda: instep.train(rows[:cut], out=Path(scratch, "afresh"), **problem))
    time, error = (own / other for own, other in zip(updated, afresh, strict=True))
    measured = f"{time:.2f} of the time, and {error:.3f} of the absolute error over the next {days} days"
    what = "Bike rentals, `update` with one more day, beside training afresh"
    return Figure(what, measured, "a fifth, within 3%", time <= 0.2 and error <= 1.03)


def run():
    python = rival_python("neuralforecast", ["torch==2.13.0"], ["neuralforecast==3.3.0"])
    ett, script = real_data() / "ett/ETTh1.csv", Path(__file__).with_name("neuralforecast_rival.py")
    command = [python, script, ett, *map(str, [LOOKBACK, *PUBLISHED])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as rival:  # on the other core
        yield from grid_figures(real_data() / "grid")
        yield from ett_figures(ett, rival)
    for model in ("auto", "linear"):
        result, seconds = timed_training(real_data() / "field/era5-t2m-uk-2019-03.nc", model=model, horizon=6)
        what, met = f"ERA5 temperature, 1,617 cells, 6 hours ahead, `{model}`", result["test"]["mse"] <= 0.21
        yield Figure(what, outcome(result, seconds), "at most 0.21", met)
    yield update_figure(real_data() / "forecasting/bike_sharing_dataset_clean.csv.gz")
