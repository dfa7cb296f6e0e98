"""Training on two ranks beside DistributedDataParallel and Horovod.

Whole `instep train` commands for the LSTM with default settings, on simulated 68-bus scenarios (136 columns,
6,144 windows), at a global batch of 1,024 unless stated. The rivals run `benchmarks/plain_forecaster.py`,
which has the same network, anchor, optimizer and schedule. Every rank has one thread, and rates are from the
median epoch after the first. Horovod 0.28.1 runs over MPI, on the torch that it is built for, 2.1.
"""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import Figure, Unavailable
from benchmarks.jobs import at_least, beside, rate, simulated_grid


def run() -> Iterator[Figure]:
    with TemporaryDirectory() as folder:
        wide = simulated_grid(Path(folder))
        one, two = wide.timed("lstm", 8), wide.timed("lstm", 12, ranks=2)
        detail = f"{rate(two):,.0f} against {rate(one):,.0f} windows/s"
        yield at_least("2 ranks beside 1", detail, rate(two) / rate(one), 1.8)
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
        for batch, usual in {1024: two, 256: wide.timed("lstm", 8, ranks=2, batch_size=256)}.items():
            cost = rate(usual) / rate(wide.timed("lstm", 8, ranks=2, batch_size=batch, exact=True)) - 1
            yield Figure(f"The cost of `--exact` at batch {batch:,}", f"{cost:.1%}", "under 15%", cost < 0.15)
