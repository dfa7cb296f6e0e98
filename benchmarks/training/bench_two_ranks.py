"""Training on two ranks beside DistributedDataParallel and Horovod.

Whole `instep train` commands for the LSTM with default settings, on simulated 68-bus scenarios (136 columns,
6,144 windows), at a global batch of 1,024. The rivals run `benchmarks/training/plain_forecaster.py`,
which has the same network, anchor, optimizer and schedule. Every rank has one thread, and rates are from the
median epoch after the first. Horovod 0.28.1 runs over MPI, on the torch that it is built for, 2.1.

instep's jobs take five turns, and the median counts. What the cores allow is twice the rate of the slower of
two unrelated one-rank jobs that run at once: cores share caches and memory, and a step waits for the slower.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import Figure, Unavailable
from benchmarks.training.jobs import Workload, at_least, beside, rate, simulated_grid


def run() -> Iterator[Figure]:
    with TemporaryDirectory() as folder:
        wide = simulated_grid(Path(folder))
        turns = [
            (wide.timed("lstm", 12), wide.timed("lstm", 24, ranks=2), side_by_side(wide)) for _ in range(5)
        ]
        one, two, slower = (sorted(results, key=rate)[2] for results in zip(*turns, strict=True))
        detail = f"{rate(two):,.0f} against {rate(one):,.0f} windows/s"
        yield at_least("2 ranks beside 1", detail, rate(two) / rate(one), 1.8)
        yield Figure("What these cores allow", f"{2 * rate(slower) / rate(one):.2f} times")
        seconds = [rank["seconds"] for rank in two["ranks"]]
        phases = {
            name: sum(own[name] for own in seconds) for name in ("compute", "wait", "communicate", "batch")
        }
        shares = (f"{name} {spent / sum(phases.values()):.1%}" for name, spent in phases.items())
        yield Figure("Where the time of their steps goes", ", ".join(shares))
        for name, strategy in {"DistributedDataParallel": "ddp", "Horovod": "horovod"}.items():
            try:
                yield beside(f"Beside {name}", two, wide.plain("lstm", 4, strategy=strategy), 4)
            except Unavailable as reason:
                yield Figure(f"Beside {name}", f"not run: {reason}")


def side_by_side(workload: Workload) -> dict:
    """The slower of two one-rank jobs that run at once."""
    with ThreadPoolExecutor(2) as pool:
        return min(pool.map(lambda _: workload.timed("lstm", 12), range(2)), key=rate)
