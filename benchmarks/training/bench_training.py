"""Training on one rank beside plain PyTorch.

Whole `instep train` commands at batch 1,024 with default settings, beside `plain_forecaster.py`:
the same network, anchor, optimizer and schedule, with its windows copied out before the clock starts. Both
have one thread. Rates are from the median epoch after the first, on simulated 68-bus scenarios (136 columns,
6,144 windows), and on ETTh1 (7 columns). Time to an error is on the real grid scenarios, split 8,1,1, over 20
epochs and with validation included: the error is the worse of the two best validation errors, and the ratio
is the median of three seeds. The share of the GEMM rate counts the operations of the engine's matrix
products, beside NumPy's product of two square matrices.
"""

import statistics
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import Figure, real_data
from benchmarks.training.jobs import Workload, at_least, beside, rate, simulated_grid


def run() -> Iterator[Figure]:
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        narrow = Workload(real_data() / "ett/ETTh1.csv", "8640,2880,2880", scratch)
        wide = simulated_grid(scratch)
        lstm = wide.timed("lstm", 6)
        yield beside("LSTM, 136 columns, beside a plain `nn.LSTM` loop", lstm, wide.plain("lstm", 4), 4.5)
        flops, gemm = rate(lstm) * lstm["speed"]["flops_per_window"], lstm["speed"]["gemm_flops_per_second"]
        yield Figure("Its share of the core's GEMM rate", f"{flops / gemm:.0%} of {gemm / 1e9:.0f} GFLOP/s")
        yield sooner(Workload(real_data() / "grid/scenarios", "8,1,1", scratch))
        yield beside("CNN, beside a plain loop", wide.timed("cnn", 6), wide.plain("cnn", 6), 1.7)
        yield beside("LSTM, 7 columns", narrow.timed("lstm", 4), narrow.plain("lstm", 3), 1.3)


def sooner(workload: Workload) -> Figure:
    ratios = []
    for seed in range(3):
        histories = workload.timed("lstm", 20, seed=seed)["history"], workload.plain("lstm", 20, seed)
        goal = max(min(entry["val_mse"] for entry in history) for history in histories)
        own, rival = (seconds_to(goal, history) for history in histories)
        ratios.append(rival / own)
    detail = "seeds give " + ", ".join(f"{ratio:.1f}" for ratio in ratios)
    return at_least("Sooner to the same validation error", detail, statistics.median(ratios), 3)


def seconds_to(goal: float, history: list[dict]) -> float:
    clock = accumulate(entry["seconds"] for entry in history)
    return next(seconds for seconds, entry in zip(clock, history, strict=True) if entry["val_mse"] <= goal)
