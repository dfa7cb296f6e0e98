"""The networks beside the last release.

Whole `instep.train` calls on simulated 68-bus scenarios (136 columns), with `scaling="standard"`, 60 rows in
and 30 out. Each version has a process of one thread, whose clock is its CPU time. They take turns, and each
keeps its best epoch. The release is commit 32b47ff, taken from this clone's history.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from benchmarks.harness import ROOT, Figure, Unavailable
from instep._data import simulate_grid

RELEASE = "32b47ff"
# model: windows in each scenario, and the batch
CASES = {"lstm": (1024, 1024), "cnn": (1024, 1024), "stgcn": (128, 128)}
WORKER = """
import json, sys, time
time.perf_counter = time.process_time
import instep
for line in sys.stdin:
    result = instep.train(**json.loads(line)).result
    print(result["data"]["windows"]["train"] / min(e["train_seconds"] for e in result["history"]), flush=True)
"""


def run():
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        workers = [stack.enter_context(worker(root / "src")) for root in (ROOT, release(Path(scratch)))]
        for model, (windows, batch) in CASES.items():
            data = Path(scratch, model)
            simulate_grid(data, 4, rows=windows + 89)
            given = {"data": str(data), "model": model, "split": "2,1,1", "scaling": "standard", "threads": 1}
            given |= {"lookback": 60, "horizon": 30, "batch_size": batch, "epochs": 4}
            turns = [[rate(own, given | {"out": mkdtemp(dir=scratch)}) for own in workers] for _ in range(3)]
            now, then = map(max, zip(*turns, strict=True))
            measured = f"{now / then:.2f} times: {now:,.0f} windows/s beside {then:,.0f}"
            yield Figure(f"`{model}`, batch {batch:,}", measured, "0.95 times", now / then >= 0.95)


def release(folder):
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise Unavailable(f"this clone lacks commit {RELEASE}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def worker(source):
    environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", WORKER], env=environment, **pipes)


def rate(process, settings):
    print(json.dumps(settings), file=process.stdin, flush=True)
    return float(process.stdout.readline())
