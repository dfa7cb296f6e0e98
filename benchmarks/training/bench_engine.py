"""The fast engine beside plain PyTorch loops.

A step is the batch, the forward and backward passes and a fused Adam update, in fp32, with 60 rows in and 30
out. Both sides draw the same windows, in the default runs, from a table of 179,200 random rows, and use the
same threads. The plain loop copies its windows out and runs `nn.LSTM` or `nn.Conv1d` under autograd. They
take turns, and each keeps its best step. On one thread, times are CPU seconds. Two threads are timed by the
clock, and only on an idle machine. The GEMM rate is the best of torch's, oneDNN's and NumPy's on 1,024 x
1,024 matrices; the engine's rate counts only the operations of its matrix products. `bf16` is timed where the
CPU has instructions for it. Kernel start-up is measured in a new process, after `import torch`.

The ratios depend on the CPU, and were lower on a 2.6 GHz Xeon. No CPU with AMX has been measured.
"""

import os
import subprocess
import sys
import tempfile
from time import perf_counter, process_time

import torch

from benchmarks.harness import Figure, best_seconds
from benchmarks.training.steps import LOOKBACK, Workload, gemm_rate, set_threads
from instep._engines.build import flops_per_window
from instep._models.contract import Windows

# model, columns, batch, threads, the least ratio
CASES = [
    ("lstm", 136, 1024, 1, 6),
    ("lstm", 136, 1024, 2, 6),
    ("lstm", 136, 256, 1, None),
    ("lstm", 136, 64, 1, None),
    ("lstm", 7, 1024, 1, 1.3),
    ("lstm", 7, 64, 1, None),
    ("cnn", 136, 1024, 1, 1.7),
    ("cnn", 136, 1024, 2, 1.7),
    ("cnn", 136, 64, 1, None),
    ("stacked-lstm", 136, 48, 1, 1.4),
]
START_UP = """
import time, torch
start = time.process_time()
from instep._engines.build import build
from instep._models.contract import ModelSpec
build(ModelSpec("lstm", 136, 60, 30))
print(time.process_time() - start)
"""


def run():
    load = os.getloadavg()[0]
    for model, columns, batch_size, threads, least in CASES:
        if threads == 1 or threads <= (os.cpu_count() or 1) - load + 0.5:
            set_threads(threads)
            yield training(Workload(model, columns, batch_size), threads, least)
    set_threads(1)
    yield prediction(Workload("lstm", 136, 1024))
    yield start_up()


def training(workload, threads, least):
    spec, clock = workload.spec, process_time if threads == 1 else perf_counter
    steps = {"fast": workload.engine_step(), "plain": workload.plain_step()}
    if least and threads == 1 and not workload.network(precision="bf16").emulated:
        steps["bf16"] = workload.engine_step(precision="bf16")
    seconds = best_seconds(steps, 4 if spec.name == "stacked-lstm" else 8, clock)
    fast, plain = (workload.batch_size / seconds[name] for name in ("fast", "plain"))
    expanded, gemm = workload.batch_size * workload.network().may_expand, gemm_rate(clock)
    share = fast * flops_per_window(spec, workload.run_length, expanded) / gemm
    in_bf16 = f"; in `bf16`, {seconds['fast'] / seconds['bf16']:.2f} times that" if "bf16" in steps else ""
    return Figure(
        f"`{spec.name}`, {spec.columns} columns, batch {workload.batch_size:,}, "
        f"runs of {workload.run_length}, {threads} thread{'s' * (threads > 1)}",
        f"{fast / plain:.2f} times: {fast:,.0f} windows/s beside {plain:,.0f}; "
        f"{share:.0%} of the GEMM rate of {gemm / 1e9:.0f} GFLOP/s{in_bf16}",
        f"at least {least} times" if least else "",
        fast / plain >= least if least else None,
    )


def prediction(workload):
    windows = Windows(workload.batches[0].inputs.rows, torch.arange(workload.batch_size), LOOKBACK)
    fast, plain = workload.network(), workload.network(engine="reference")
    seconds = best_seconds(
        {"fast": lambda: fast.predict(windows), "plain": lambda: plain.predict(windows)}, 5, process_time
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
