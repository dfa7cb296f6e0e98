"""STGCN on 68 buses.

The loss and gradient of one batch on one thread, in fp32, with 60 rows in and 30 out. The plain version is
the reference engine: `Conv2d`, `LayerNorm` and autograd on copied-out windows. It takes the batch 16 windows
at a time, which keeps its activations in the cache. The real data has so few windows that a batch's runs
overlap, which helps the fast engine. The rows marked "far apart" repeat that data 200 times, so that they do
not.
"""

from functools import partial

import torch

from benchmarks.harness import Figure, best_seconds, real_data
from instep._base.order import Order
from instep._engines.build import build
from instep._forecast.config.settings import Settings
from instep._forecast.problem.preparation import prepare
from instep._models.catalog import auto_run_length
from instep._models.contract import Batch, ModelSpec, Windows

PLAIN_WINDOWS = 16
COPIES = 200


def run():
    torch.set_num_threads(1)
    grid = real_data() / "grid"
    given = {"model": "stgcn", "split": "8,1,1", "graph": grid / "grid_graph.csv"}
    prepared = prepare(grid / "scenarios", Settings.from_mapping(given), ranks=1)
    settings, dataset, train = prepared.settings, prepared.dataset, prepared.origins("train")
    table = torch.tensor(prepared.problem.scaling.apply(dataset.values), dtype=torch.float32)
    rows = table.repeat(COPIES, 1)
    spec = ModelSpec("stgcn", len(dataset.columns), 60, 30, adjacency=dataset.adjacency)
    fast, plain = build(spec), build(spec, engine="reference")

    def first_starts(size, run_length, copies=1):
        samples = Order(len(train) * copies, size, run_length=run_length).samples(0, range(size))
        starts = train.rows(samples % len(train)) - 60 + samples // len(train) * len(table)
        return torch.from_numpy(starts).sort().values

    def gradient(model, starts):
        model.backward(Batch(Windows(rows, starts, 60), Windows(rows, starts + 60, 30)), 1.0)
        return model.gradient.clone()

    size, run_length, large_run = (
        settings.batch_size,
        settings.run_length,
        auto_run_length("stgcn", 136, 1024),
    )
    default = first_starts(size, run_length)
    cases = {
        f"Default settings: batch {size}, runs of {run_length}": (default, 6),
        f"Batch {size}, runs of 32": (first_starts(size, 32), 15),
        f"Far apart, runs of {large_run}, the default from batch 256": (
            first_starts(256, large_run, COPIES),
            6,
        ),
        "Far apart, runs of 32": (first_starts(256, 32, COPIES), 15),
    }
    contenders = {name: partial(gradient, fast, starts) for name, (starts, _) in cases.items()}
    seconds = best_seconds(contenders | {"plain": partial(gradient, plain, default[:PLAIN_WINDOWS])})
    plain_rate = PLAIN_WINDOWS / seconds["plain"]
    yield Figure("Plain version", f"{plain_rate:.0f} windows/s")
    for name, (starts, target) in cases.items():
        rate = len(starts) / seconds[name]
        ratio = rate / plain_rate
        yield Figure(name, f"{rate:,.0f} windows/s, {ratio:.0f} times", f"{target} times", ratio >= target)
    expected = sum(gradient(plain, some) for some in default.split(PLAIN_WINDOWS))
    error = float((gradient(fast, default) - expected).norm() / expected.norm())
    yield Figure("Relative difference of the gradients", f"{error:.1e}", "under 1e-4", error < 1e-4)
