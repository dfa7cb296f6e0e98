"""dlio-benchmark in its own environment, on the CPU, with its own workload files."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import psutil

from benchmarks.harness import ROOT, Unavailable, rival_python

FOLDER = ROOT / ".rivals/dlio"


def install() -> None:
    # Its own requirements bring CUDA builds of DALI and torch, which none of these workloads use.
    needed = ["tensorflow-cpu", "mpich", "mpi4py", "hydra-core", "h5py", "pandas", "psutil", "Pillow"]
    rival_python(
        "dlio", ["torch==2.13.0"], [*needed, "pydftracer==1.0.2"], ["--no-deps", "dlio-benchmark==2.0.0"]
    )


def command(workload: str, ranks: int, out: Path, params: list[str]) -> list[str]:
    return [
        *([str(FOLDER / "bin/mpiexec"), "-n", str(ranks)] if ranks > 1 else []),
        *(str(FOLDER / "bin/dlio_benchmark"), f"workload={workload}_h100", f"++hydra.run.dir={out}"),
        *(f"++workload.{param}" for param in [*params, "workflow.checkpoint=False"]),
    ]


def environment(scratch: Path) -> dict[str, str]:
    """Its tfrecord generator calls DALI's indexer, whose index only DALI reads. This one does nothing."""
    indexer = scratch / "bin/tfrecord2idx"
    indexer.parent.mkdir(parents=True, exist_ok=True)
    indexer.write_text("#!/bin/sh\n")
    indexer.chmod(0o755)
    return os.environ | {"PATH": f"{indexer.parent}{os.pathsep}{os.environ['PATH']}"}


def run(workload: str, ranks: int, out: Path, params: list[str]) -> dict:
    words = command(workload, ranks, out, params)
    done = subprocess.run(words, env=environment(out), cwd=out, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"dlio_benchmark failed: {done.stderr[-1500:]}")
    summary = out / "summary.json"
    return json.loads(summary.read_text()) if summary.exists() else {}


def timed_run(workload: str, ranks: int, out: Path, params: list[str]) -> tuple[float, float]:
    """Wall seconds outside the epochs, and CPU seconds inside them, for all its processes."""
    words, began = command(workload, ranks, out, params), perf_counter()
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    marks = []
    with subprocess.Popen(words, env=environment(out), cwd=out, **options) as process:
        for line in process.stdout:
            if ("Starting epoch" in line and not marks) or "Ending epoch" in line:
                marks.append((perf_counter(), _cpu_seconds(process.pid)))
    if process.returncode or len(marks) < 2:
        raise Unavailable(f"dlio_benchmark failed with status {process.returncode}")
    (start, cpu_before), (end, cpu_after) = marks[0], marks[-1]
    return perf_counter() - began - (end - start), cpu_after - cpu_before


def _cpu_seconds(pid: int) -> float:
    total = 0.0
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])  # with the workers that have ended
    return total
