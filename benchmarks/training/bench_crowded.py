"""A default job on crowded cores.

`instep train` on the monthly tourism series, 24 ahead, with default settings and so a thread for each core. A
busy program is a loop in Python that never sleeps. Times are the CPU seconds of the whole command: the best
of two turns, after a run that fills the caches.
"""

import os
import resource
import subprocess
import sys
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from benchmarks.harness import Figure, real_data


def run():
    cpu_seconds(0, "--epochs=1")
    turns = [(cpu_seconds(0), cpu_seconds(2), cpu_seconds(0, "--threads=1")) for _ in range(2)]
    alone, crowded, one_thread = map(min, zip(*turns, strict=True))
    for what, least in (("alone", alone), ("alone on one thread", one_thread)):
        measured = f"{crowded / least:.2f} times ({crowded:.1f} s against {least:.1f} s)"
        yield Figure(
            f"Beside two busy programs, against {what}", measured, "1.5 times", crowded <= 1.5 * least
        )


def cpu_seconds(busy_programs, *flags):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    data = real_data() / "forecasting/tourism_monthly.parquet"
    with TemporaryDirectory() as out, ExitStack() as stack:
        for _ in range(busy_programs):
            stack.callback(
                stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"])).kill
            )
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [sys.executable, "-m", "instep", "train", data, "--horizon=24", "--out", out, *flags]
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
