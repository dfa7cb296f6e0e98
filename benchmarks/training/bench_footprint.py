"""Start-up and memory.

Times are the best of five, taking turns, with warm caches. The first step is timed from starting the command
to its first progress line, on the real grid scenarios. The demo runs once, with an empty kernel cache. Memory
is the peak resident size of a one-rank, one-epoch LSTM job on a Parquet file of 136 columns.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from time import perf_counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import instep
from benchmarks.harness import Figure, best_seconds, real_data
from benchmarks.training.jobs import Workload

INSTEP = str(Path(sys.executable).with_name("instep"))
COLUMNS, ROWS = 136, 10_000


def run() -> Iterator[Figure]:
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        best = best_seconds({"help": lambda: call(INSTEP, "--help"), "numpy": lambda: importing("numpy")}, 5)
        yield under("`instep --help`, beside importing NumPy", best["help"], best["numpy"], 3)
        pairs = [(first_step(scratch), importing("torch")) for _ in range(5)]
        yield under(
            "The first step on 2 ranks, beside importing torch", *map(min, zip(*pairs, strict=True)), 1.5
        )
        yield demo(scratch)
        yield memory(scratch)


def call(*command: object, **environment: str) -> float:
    started = perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True, env=os.environ | environment)
    return perf_counter() - started


def importing(module: str) -> float:
    return call(sys.executable, "-c", f"import {module}")


def first_step(scratch: Path) -> float:
    command = [
        INSTEP,
        "train",
        real_data() / "grid/scenarios",
        "--model",
        "lstm",
        "--ranks",
        "2",
        "--epochs",
        "1",
    ]
    started = perf_counter()
    with subprocess.Popen(
        [*command, "--out", mkdtemp(dir=scratch)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        return min(perf_counter() - started for line in job.stderr if line.startswith("epoch 1"))


def under(what: str, own: float, other: float, target: float) -> Figure:
    measured = f"**{own / other:.2f}x** ({own:.2f} s against {other:.2f} s)"
    return Figure(what, measured, f"under {target:g}x", own / other < target)


def demo(scratch: Path) -> Figure:
    seconds = call(INSTEP, "demo", "--out", scratch / "demo", INSTEP_CACHE=str(scratch / "cache"))
    test = instep.load(scratch / "demo").result["test"]
    error, persistence = test["mse"], test["baselines"]["persistence"]["mse"]
    measured = f"**{seconds:.1f} s**; MSE {error:.3f}, persistence {persistence:.3f}"
    return Figure("`instep demo`", measured, "under 60 s, and better", seconds < 60 and error < persistence)


def memory(scratch: Path) -> Figure:
    peaks = []
    for rows in (ROWS, 10 * ROWS):
        walks = np.random.default_rng(0).normal(size=(COLUMNS, rows)).cumsum(axis=1)
        path = scratch / f"walks-{rows}.parquet"
        pq.write_table(pa.table({f"sensor_{number}": walk for number, walk in enumerate(walks)}), path)
        result = Workload(path, "0.7,0.1,0.2", scratch).ours(epochs=1)
        peaks.append(result["ranks"][0]["peak_rss_bytes"])
    growth = (peaks[1] - peaks[0]) / (9 * ROWS * COLUMNS * 8)
    measured = (
        f"**{growth:.2f}x** the added float64 bytes ({peaks[0] / 1e6:.0f} MB to {peaks[1] / 1e6:.0f} MB)"
    )
    return Figure("Memory at ten times the rows", measured, "at most 4x", growth <= 4)
