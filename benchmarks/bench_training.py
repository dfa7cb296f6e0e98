"""Training jobs beside plain PyTorch, DistributedDataParallel and Horovod.

Whole `instep train` commands at batch 1,024 with default settings, beside `benchmarks/plain_forecaster.py`: the
same network, anchor, optimizer and schedule, with its windows copied out beforehand. Every rank has one thread.
Rates are from the median epoch after the first, on simulated 68-bus scenarios (136 columns), and on ETTh1 (7
columns). Time to an error is on the real grid scenarios, split 8,1,1, over 40 epochs and with validation
included: the error is the worse of the two best validation errors, and the ratio is the median of three seeds.
Horovod 0.28.1 runs on the torch that it is built for, 2.1.
"""

import statistics
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import Figure, Unavailable, real_data
from benchmarks.jobs import Workload, epoch_seconds
from instep._series import simulate_grid

BATCH = 1024


def run() -> Iterator[Figure]:
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        simulate_grid(scratch / "simulated", 8, rows=1113)  # 1,024 windows in each
        wide = Workload(scratch / "simulated", "6,1,1", scratch)
        narrow = Workload(real_data() / "ett/ETTh1.csv", "8640,2880,2880", scratch)

        one = ours(wide, "lstm")
        yield beside(
            "LSTM, 136 columns, beside a plain `nn.LSTM` loop", one, wide.plain("lstm", 4, BATCH), 4.5
        )
        speed = one["speed"]
        flops, gemm = rate(one) * speed["flops_per_window"], speed["gemm_flops_per_second"]
        yield Figure("Its share of the core's GEMM rate", f"{flops / gemm:.0%} of {gemm / 1e9:.0f} GFLOP/s")
        yield sooner(Workload(real_data() / "grid/scenarios", "8,1,1", scratch))
        yield beside("CNN, beside a plain loop", ours(wide, "cnn"), wide.plain("cnn", 8, BATCH), 1.7)
        yield beside("LSTM, 7 columns", ours(narrow, "lstm"), narrow.plain("lstm", 4, BATCH), 1.3)

        two = ours(wide, "lstm", ranks=2)
        yield at_least("LSTM, 2 ranks beside 1", f"{rate(two):,.0f} windows/s", rate(two) / rate(one), 1.8)
        for name, strategy in {"DistributedDataParallel": "ddp", "Horovod": "horovod"}.items():
            try:
                yield beside(f"2 ranks, beside {name}", two, wide.plain("lstm", 4, BATCH, 0, strategy), 4)
            except Unavailable as reason:
                yield Figure(f"2 ranks, beside {name}", f"not run: {reason}")
        for batch in (BATCH, 256):
            plain, exact = (
                ours(wide, "lstm", ranks=2, batch_size=batch, **on) for on in ({}, {"exact": True})
            )
            cost = rate(plain) / rate(exact) - 1
            yield Figure(
                f"The cost of `--exact`, 2 ranks, batch {batch:,}", f"{cost:.1%}", "under 15%", cost < 0.15
            )


def ours(workload: Workload, model: str, **settings: object) -> dict:
    return workload.ours(**{"model": model, "batch_size": BATCH, "epochs": 8, "threads": 1} | settings)


def rate(result: dict) -> float:
    return result["data"]["windows"]["train"] / epoch_seconds(result["history"])


def beside(what: str, result: dict, rival: list[dict], target: float) -> Figure:
    ratio = epoch_seconds(rival) / epoch_seconds(result["history"])
    return at_least(what, f"{rate(result):,.0f} against {rate(result) / ratio:,.0f} windows/s", ratio, target)


def at_least(what: str, detail: str, ratio: float, target: float) -> Figure:
    return Figure(what, f"**{ratio:.2f}x** ({detail})", f"{target:g}x", ratio >= target)


def sooner(workload: Workload) -> Figure:
    ratios = []
    for seed in range(3):
        histories = (
            ours(workload, "lstm", epochs=40, seed=seed)["history"],
            workload.plain("lstm", 40, BATCH, seed),
        )
        goal = max(min(entry["val_mse"] for entry in history) for history in histories)
        own, rival = (seconds_to(goal, history) for history in histories)
        ratios.append(rival / own)
    detail = "seeds give " + ", ".join(f"{ratio:.1f}" for ratio in ratios)
    return at_least("Sooner to the same validation error", detail, statistics.median(ratios), 3)


def seconds_to(goal: float, history: list[dict]) -> float:
    clock = accumulate(entry["seconds"] for entry in history)
    return next(seconds for seconds, entry in zip(clock, history, strict=True) if entry["val_mse"] <= goal)
