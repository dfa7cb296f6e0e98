"""Forecasts and events on noisy grids.

The real scenarios get white noise of 1% of each column's spread in its scenario, and are split 8,1,1. The
shuffled graph has the same edges between other buses.

For events, a model learns from 6 simulated scenarios of 68 buses with 1% noise, and searches 10 others on the
same network. Each has 30 s and three load steps. An event is found if one is reported within 0.2 s after it,
and any other report is a false alarm. The stated rate is 1 in 10,000 rows.
"""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import instep
from benchmarks.harness import Figure, real_data
from instep._data import read, simulate_grid
from instep._data.simulation.disturbances import Disturbances

RATE = 1e-4


def forecast_figures(scratch, models=("auto", "graph")):
    clean, rng = read(real_data() / "grid/scenarios"), np.random.default_rng(0)
    values = clean.values.reshape(10, 300, -1)
    values = values + 0.01 * values.std(axis=1, keepdims=True) * rng.normal(size=values.shape)
    noisy, order = replace(clean, values=values.reshape(3000, -1)), rng.permutation(68)

    def outcome(data, model, name):
        test = instep.train(data, model=model, split="8,1,1", out=scratch / name).result["test"]
        return test["mse"] / test["baselines"]["persistence"]["mse"], test["coverage"]["0.9"]

    for model in models:
        share, held = outcome(noisy, model, model)
        most = 0.2 if model == "graph" else 0.1
        measured = f"{share:.3f} of persistence's MSE; 90% bands hold {held:.1%}"
        met = share < most and 0.85 <= held <= 0.95
        yield Figure(f"Real scenarios, `{model}`", measured, f"under {most}; 85% to 95%", met)
    shuffled, _ = outcome(replace(noisy, adjacency=noisy.adjacency[order][:, order]), "graph", "shuffled")
    yield Figure(
        "`graph`, on a shuffled graph", f"{shuffled:.3f}", "above the true graph's", shuffled > share
    )


def event_figures(scratch, models=("linear", "graph"), **disturbances):
    simulate_grid(
        folder := scratch / "grid", 16, disturbances=Disturbances(events=3, noise=0.01, **disturbances)
    )
    paths = [str(folder / f"scenario{number}") for number in range(1, 17)]
    true = [e for e in json.loads((folder / "_truth.json").read_text())["events"] if int(e["series"][8:]) > 6]
    near = read(paths[0]).adjacency + np.eye(68) > 0
    for model in models:
        run = instep.train(paths[:6], model=model, split="4,1,1", out=scratch / f"events-{model}")
        reports = run.detect(paths[6:], false_alarms=RATE).to_dict("records")
        found = placed = 0
        for event in true:
            own = [
                r
                for r in reports
                if r["series"] == event["series"] and 0 <= r["start"] - event["time"] <= 0.2
            ]
            if own:
                buses = [int(name.rpartition("_")[2]) - 1 for name in own[0]["columns"].split(", ")[:3]]
                found, placed = found + 1, placed + near[event["bus"] - 1, buses].any()
        false, allowed = len(reports) - found, 2 * RATE * 10 * 1440
        measured = f"{found} of {len(true)} found, {placed} at the bus or a neighbour; {false} false alarms"
        met = found >= 0.95 * len(true) and placed >= 0.8 * len(true) and false <= allowed
        yield Figure(f"Load steps, `{model}`", measured, f"95%, 80%, at most {allowed:.1f}", bool(met))


def run():
    with TemporaryDirectory() as scratch:
        yield from forecast_figures(Path(scratch))
        yield from event_figures(Path(scratch))
