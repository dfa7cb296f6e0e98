"""Every workload, framework and precision.

Each cell is one whole `instep.train` on 2 ranks, with 60 rows in and 30 out: two steps, then validation and
test. The grid data is real (136 columns); the climate data is from `instep simulate climate` (40 stations).
The cells take few windows, far apart, so they show that each combination works and say nothing of its speed.

The fp16 rows train `lstm` on the real grid data, split 8,1,1, with default settings. TensorFlow gets 2 epochs
in place of 20, since its float16 is slow on a CPU.
The run keeps its best epoch on one validation scenario, where several epochs nearly tie. Rounding can tip
that choice, and so move the test error either way by more than it moves any one epoch's.
"""

import math
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import scipy.io

import instep
from benchmarks.harness import Figure, real_data
from instep._data import simulate_climate

DATA = ("grid", "climate")
MODELS = ("lstm", "cnn", "cnn2d", "stgcn")
FRAMEWORKS = ("torch", "tensorflow")
PRECISIONS = ("fp64", "fp32", "amp", "bf16", "fp16")


def workloads(grid, scratch, stations=40):
    """The settings of each kind of data, with 6 windows to train on."""
    simulate_climate(scratch / "climate", months=1, stations=stations)
    scenarios = [str(grid / f"scenarios/scenario{number}") for number in (1, 2, 3, 4)]
    return {
        "grid": {"data": scenarios, "graph": grid / "grid_graph.csv", "split": "2,1,1", "window_shift": 100},
        "climate": {"data": scratch / "climate", "split": "480,130,130", "window_shift": 75},
    }


def train_cells(cells, settings, scratch):
    """On each rank: whether each cell finished on 2 ranks, took every step, and has finite losses."""
    finished = []
    for cell in cells:
        data, model, framework, precision = cell
        chosen = {"model": model, "framework": framework, "precision": precision, **settings[data]}
        result = instep.train(epochs=1, batch_size=4, out=scratch / "-".join(cell), **chosen).result
        losses = result["history"][0]["train_loss"], result["history"][0]["val_mse"], result["test"]["mse"]
        finite = all(loss is not None and math.isfinite(loss) for loss in losses)
        learned = result["skipped_steps"] < result["speed"]["steps"]
        finished.append(result["status"] == "done" and len(result["ranks"]) == 2 and finite and learned)
    return finished


def failed_cells(cells, settings, scratch):
    """One launch serves all cells, so torch and TensorFlow are imported once."""
    finished = instep.launch(train_cells, ranks=2, args=(cells, settings, scratch), out=scratch / "launch")[0]
    return [cell for cell, done in zip(cells, finished, strict=True) if not done]


def magnified(scenarios, folder, factor):
    for path in scenarios.glob("*/PMUData.mat"):
        content = scipy.io.loadmat(path, simplify_cells=True)
        for signal in ("f", "Vm"):
            content["PMU"][signal] = content["PMU"][signal] * factor
        (folder / path.parent.name).mkdir(parents=True)
        variables = {name: value for name, value in content.items() if not name.startswith("__")}
        scipy.io.savemat(folder / path.parent.name / path.name, variables)
    return folder


def fp16_figures(scenarios, scratch, framework, epochs):
    def train(data, precision):
        settings = {"framework": framework, "precision": precision, "epochs": epochs, "threads": 1}
        return instep.train(
            data, model="lstm", split="8,1,1", out=scratch / f"{data.name}-{precision}", **settings
        ).result

    large = magnified(scenarios, scratch / "large", 1e6)
    fp32 = train(scenarios, "fp32")["test"]["mse"]
    for name, data in [("the real grid data", scenarios), ("that data times 1e6", large)]:
        result = train(data, "fp16")
        change = result["test"]["mse"] / fp32 - 1
        measured = f"{result['test']['mse']:.4g} beside fp32's {fp32:.4g} ({change:+.1%})"
        measured += f"; {result['skipped_steps']} steps skipped"
        yield Figure(f"fp16 test MSE in {framework}, on {name}", measured, "within 10%", abs(change) <= 0.1)


def run():
    grid = real_data() / "grid"
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        cells = list(product(DATA, MODELS, FRAMEWORKS, PRECISIONS))
        failed = failed_cells(cells, workloads(grid, scratch), scratch)
        what = " x ".join("{" + ", ".join(axis) + "}" for axis in (DATA, MODELS, FRAMEWORKS, PRECISIONS))
        measured = f"{len(cells) - len(failed)} of {len(cells)} finish with a finite loss"
        yield Figure(what, "; not ".join([measured, *map(" ".join, failed)]), "all", not failed)
        for framework, epochs in zip(FRAMEWORKS, (20, 2), strict=True):
            yield from fp16_figures(grid / "scenarios", scratch / framework, framework, epochs)
