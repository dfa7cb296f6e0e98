"""Many series.

The series are simulated by `monthly_series.py`: 36 to 108 months each, with sizes from 10 to
100,000, a wandering level and trend, a season in seven of ten, and heavy-tailed noise. They lie in Parquet
files of 25,000 series, and are forecast 12 months ahead with default settings.

Beside AutoETS, times are CPU seconds on one thread, without imports or compiling. instep's is the whole of
`instep.forecast`: reading, training, scoring, the report and the forecast. The rival's is its `forecast` of
the first 300 series, with a season of 12, from a frame in memory. MASE is of the 12 months that neither saw.

On 2 ranks it is the whole of `instep train`, with CPU seconds over all its processes. Memory is the peak
resident size, which counts the mapped table too.
"""

import json
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

import instep
from benchmarks.forecasts import monthly_series
from benchmarks.forecasts.monthly_series import HORIZON
from benchmarks.harness import Figure, rival_python

RIVAL = Path(__file__).with_name("statsforecast_rival.py")
SERIES, SAMPLE, MILLION = 100_000, 300, 1_000_000


def run() -> Iterator[Figure]:
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        futures = monthly_series.write(scratch / "some", SERIES)
        yield from beside_autoets(scratch / "some", futures, scratch)
        monthly_series.write(scratch / "million", MILLION)
        yield from on_two_ranks(scratch / "some", scratch / "million")


def beside_autoets(data: Path, futures: np.ndarray, scratch: Path) -> Iterator[Figure]:
    python = rival_python("statsforecast", ["statsforecast==2.1.1", "pyarrow"])
    first = pd.read_parquet(data / "part-0.parquet")
    sample = first[first["unique_id"].isin(first["unique_id"].unique()[:SAMPLE])]
    sample.to_parquet(scratch / "sample.parquet")
    command = [str(python), str(RIVAL), str(scratch / "sample.parquet"), str(HORIZON)]
    theirs = json.loads(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))

    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    instep.forecast(sample, horizon=HORIZON, epochs=1, threads=1)  # pays for imports and any compiling
    started = process_time()
    forecast = instep.forecast(data, horizon=HORIZON, threads=1)
    seconds = process_time() - started

    rates = len(futures) / seconds, SAMPLE / theirs["seconds"]
    measured = f"**{rates[0] / rates[1]:.0f} times** ({rates[0]:,.0f} against {rates[1]:.1f} series a second)"
    what = f"{len(futures):,} series, trained and forecast, beside statsforecast's AutoETS"
    yield Figure(what, measured, "50 times", rates[0] >= 50 * rates[1])
    by_series = sample.groupby("unique_id", sort=False)["y"]
    scale = by_series.agg(lambda values: values.diff(12).abs().mean())
    ours = forecast.pivot(index="unique_id", columns="ds", values="y").loc[scale.index]
    own, other = (
        np.mean(np.abs(np.asarray(made) - futures[:SAMPLE]).mean(axis=1) / scale.to_numpy())
        for made in (ours, theirs["forecast"])
    )
    yield Figure("MASE on the rival's series", f"**{own:.3f}** against {other:.3f}", "less", own < other)


def on_two_ranks(fewer: Path, million: Path) -> Iterator[Figure]:
    (before, small), (seconds, large) = trained(fewer), trained(million)
    peak = max(rank["peak_rss_bytes"] for rank in large["ranks"])
    measured = f"**{peak / 1e9:.1f} GB** a rank, and {seconds:.0f} s for {large['data']['rows']:,} rows"
    yield Figure(f"{large['data']['series']:,} series on 2 ranks", measured, "under 4 GB", peak < 4e9)
    rows, time = large["data"]["rows"] / small["data"]["rows"], seconds / before
    measured = f"**{time:.1f} times** the time for {rows:.1f} times the rows"
    yield Figure(f"The same, beside {small['data']['series']:,} series", measured, "no more", time <= rows)


def trained(data: Path) -> tuple[float, dict]:
    command = [sys.executable, "-m", "instep", "train", str(data), "--horizon", str(HORIZON), "--json"]
    command += ["--ranks", "2", "--threads", "1", "--out", f"{data}-run"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    result = json.loads(subprocess.check_output(command))
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, result
