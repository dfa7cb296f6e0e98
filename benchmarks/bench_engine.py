"""The fast engine beside plain PyTorch loops.

A step is the batch, the forward and backward passes and a fused Adam update, in fp32, with 60 rows in and 30
out. Both sides draw the same windows, in the default runs, from a table of 179,200 random rows, and use the
same threads. The plain loop copies its windows out and runs `nn.LSTM` or `nn.Conv1d` under autograd. They
take turns, and each keeps its best step. The GEMM rate is `torch.mm` on 1,024 x 1,024 matrices, taken in the
same turns; the engine's rate counts only the operations of its matrix products. Kernel start-up is measured
in a new process, after `import torch`.
"""

import os
import subprocess
import sys
import tempfile

import torch

from benchmarks.harness import Figure, best_seconds
from benchmarks.steps import LOOKBACK, Workload
from instep._engines.build import flops_per_window
from instep._models.contract import Windows

# model, columns, batch, threads, the least ratio
CASES = [
    ("lstm", 136, 1024, 1, 4.5),
    ("lstm", 136, 1024, 2, 4.5),
    ("lstm", 136, 256, 1, None),
    ("lstm", 136, 64, 1, None),
    ("lstm", 7, 1024, 1, 1.3),
    ("lstm", 7, 64, 1, None),
    ("cnn", 136, 1024, 1, 1.7),
    ("cnn", 136, 1024, 2, 1.7),
    ("cnn", 136, 64, 1, None),
    ("stacked-lstm", 136, 48, 1, None),
]
START_UP = """
import time, torch
start = time.perf_counter()
from instep._engines.build import build
from instep._models.contract import ModelSpec
build(ModelSpec("lstm", 136, 60, 30))
print(time.perf_counter() - start)
"""


def run():
    for model, columns, batch_size, threads, least in CASES:
        if threads <= (os.cpu_count() or 1):
            torch.set_num_threads(threads)
            yield training(Workload(model, columns, batch_size), threads, least)
    torch.set_num_threads(1)
    yield prediction(Workload("lstm", 136, 1024))
    yield start_up()


def training(workload, threads, least):
    square, out, spec = torch.randn(1024, 1024), torch.empty(1024, 1024), workload.spec
    steps = {"fast": workload.engine_step(), "plain": workload.plain_step()}
    repeats = 3 if spec.name == "stacked-lstm" else 8
    seconds = best_seconds(steps | {"gemm": lambda: torch.mm(square, square, out=out)}, repeats)
    fast, plain = (workload.batch_size / seconds[name] for name in steps)
    gemm_rate = 2 * 1024**3 / seconds["gemm"]
    share = fast * flops_per_window(spec, workload.run_length, workload.batch_size) / gemm_rate
    return Figure(
        f"`{spec.name}`, {spec.columns} columns, batch {workload.batch_size:,}, "
        f"runs of {workload.run_length}, {threads} thread{'s' * (threads > 1)}",
        f"{fast / plain:.2f} times: {fast:,.0f} windows/s beside {plain:,.0f}; "
        f"{share:.0%} of the GEMM rate of {gemm_rate / 1e9:.0f} GFLOP/s",
        f"at least {least} times" if least else "",
        fast / plain >= least if least else None,
    )


def prediction(workload):
    windows = Windows(workload.batches[0].inputs.rows, torch.arange(workload.batch_size), LOOKBACK)
    fast, plain = workload.network(), workload.network(engine="reference")
    seconds = best_seconds(
        {"fast": lambda: fast.predict(windows), "plain": lambda: plain.predict(windows)}, 5
    )
    ours, theirs = (len(windows) / taken for taken in seconds.values())
    return Figure(
        "`lstm` forecasts for consecutive windows, 136 columns, 1 thread, beside the reference engine",
        f"{ours / theirs:.2f} times: {ours:,.0f} windows/s beside {theirs:,.0f}",
    )


def start_up():
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, "-c", START_UP], os.environ | {"INSTEP_CACHE": cache}
        cold, warm = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
    return Figure("Building `lstm`: compiling its kernels; from the cache", f"{cold:.2f} s; {warm:.2f} s")
