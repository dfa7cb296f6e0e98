"""A new process loads a default run and forecasts one series.

Each process opens the run, reads a CSV file of one series, and gives its forecast with a 90% band: as a frame
in Python, and as a CSV file by the command. Times are CPU seconds on one thread, the best of five, taking
turns. All modules have their bytecode, as they do once installed.
"""

import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import instep
from benchmarks.harness import Figure, best_seconds, real_data

SCRIPT = "import sys, instep; instep.load(sys.argv[1]).predict(sys.argv[2], interval=0.9)"


def run() -> Iterator[Figure]:
    data = real_data() / "forecasting"
    monthly = pd.read_parquet(data / "m3_monthly.parquet", columns=["series", "time", "value"])
    names = monthly["series"].unique()[::14]
    load = pd.read_csv(data / "vic_electricity.csv.gz", usecols=["Time", "Demand"])[-6000:]
    for what, learnt, recent, horizon in (
        (
            "A monthly series of M3",
            *(monthly[monthly["series"].isin(own)] for own in (names, names[-1:])),
            18,
        ),
        ("6,000 half hours of Victoria's load", load, load, 48),
    ):
        with TemporaryDirectory() as folder:
            trained = instep.train(learnt, horizon=horizon, out=Path(folder, "run"), threads=1)
            recent.to_csv(Path(folder, "recent.csv"), index=False)
            yield from compare(what, trained.folder, Path(folder, "recent.csv"), Path(folder))


def compare(what: str, trained: Path, recent: Path, scratch: Path) -> Iterator[Figure]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    environment.setdefault("PYTHONPYCACHEPREFIX", str(scratch / "bytecode"))

    def python(*words: object) -> None:
        subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True, env=environment)

    flags = ("--interval", 0.9, "--out", scratch / "forecast.csv")
    contenders = {
        "pandas": partial(python, "-c", "import pandas"),
        "in Python": partial(python, "-c", SCRIPT, trained, recent),
        "by `instep predict`": partial(python, "-m", "instep", "predict", trained, recent, *flags),
    }
    seconds = best_seconds(contenders, 5, clock=children_seconds)
    pandas = seconds.pop("pandas")
    for way, own in seconds.items():
        measured = f"**{own / pandas:.2f}x** importing pandas ({own:.2f} s against {pandas:.2f} s)"
        yield Figure(f"{what}, {way}", measured, "under 1.5x", own < 1.5 * pandas)


def children_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime
