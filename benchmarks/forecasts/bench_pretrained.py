"""Chronos-2 beside its own package.

Both forecast the same real series from the same rows, with the same weights, on one thread. The package gets
the better of its default batch size and 64. instep's time is all of `run.predict` on a frame. Times are CPU
seconds, the best of three, taking turns, with the model loaded. The loss is the pinball loss at 0.1, 0.5 and
0.9 on the rows that follow, each series over its mean change.
"""

from collections.abc import Iterator
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

import numpy as np
import pandas as pd
import torch

import instep
from benchmarks.harness import Figure, Unavailable, best_seconds, real_data

LEVELS = [0.1, 0.5, 0.9]
ROWS = 2048


def run() -> Iterator[Figure]:
    if not find_spec("chronos"):
        raise Unavailable("it needs the extra `pretrained`")
    from chronos import BaseChronosPipeline

    torch.set_num_threads(1)
    package, data = BaseChronosPipeline.from_pretrained("amazon/chronos-2"), real_data() / "forecasting"
    for what, file, every, horizon in (
        ("monthly series of M3", "m3_monthly.parquet", 2, 18),
        ("hourly series of M4", "m4_hourly.parquet", 4, 48),
    ):
        rows = pd.read_parquet(data / file, columns=["series", "time", "value"])
        rows = rows[rows["series"].isin(rows["series"].unique()[::every])]
        yield compare(f"{rows['series'].nunique()} {what}", package, rows, horizon, [])
    load = pd.read_csv(data / "vic_electricity.csv.gz", parse_dates=["Time"])
    load = load.rename(columns={"Time": "time", "Demand": "value"})[["time", "value", "Temperature"]]
    pieces = [load[first:][: ROWS + 48].assign(series=str(first)) for first in range(0, 48_000, 8000)]
    what = "6 stretches of Victoria's load, with the temperature known"
    yield compare(what, package, pd.concat(pieces), 48, ["Temperature"])


def compare(what: str, package: Any, rows: pd.DataFrame, horizon: int, known: list[str]) -> Figure:
    rows = rows.sort_values(["series", "time"], ignore_index=True)
    ahead = rows.groupby("series").cumcount(ascending=False) < horizon
    history, future = rows[~ahead], rows[ahead]
    inputs = [
        {
            "target": past["value"].to_numpy(np.float32),
            "past_covariates": {name: past[name].to_numpy(np.float32) for name in known},
            "future_covariates": {name: later[name].to_numpy(np.float32) for name in known},
        }
        for (_, past), (_, later) in zip(history.groupby("series"), future.groupby("series"), strict=True)
    ]
    with TemporaryDirectory() as folder:
        roles = {"target": ["value"], "known": known, "series_column": "series", "time_column": "time"}
        # With no validation part its quantiles are not calibrated, so they can be held to the package's.
        ours = instep.train(
            history, model="chronos-2", horizon=horizon, split=(1, 0, 0), out=folder, threads=1, **roles
        )
        asked = {"future": future.drop(columns="value") if known else None, "quantiles": LEVELS}
        made = {}

        def with_instep() -> None:
            frame = ours.predict(history, keep_readings=True, **asked).sort_values(["series", "time"])
            made["instep"] = frame[[f"value_q{level}" for level in LEVELS]].to_numpy()

        def with_package(**batch: int) -> None:
            quantiles, _ = package.predict_quantiles(inputs, horizon, quantile_levels=LEVELS, **batch)
            made["package"] = np.concatenate([own[0].numpy() for own in quantiles])

        contenders = {"instep": with_instep, "default": with_package}
        if len(inputs) * (1 + len(known)) > 64:
            contenders["64"] = lambda: with_package(batch_size=64)
        seconds = best_seconds(contenders, clock=process_time)
    own, theirs = seconds.pop("instep"), min(seconds.values())
    scale = future["series"].map(history.groupby("series")["value"].agg(lambda v: v.diff().abs().mean()))
    miss = {name: (future[["value"]].to_numpy() - q) / scale.to_numpy()[:, None] for name, q in made.items()}
    loss = {name: np.maximum(m * LEVELS, m * (np.array(LEVELS) - 1)).mean() for name, m in miss.items()}
    cost = loss["instep"] / loss["package"] - 1
    measured = f"**{theirs / own:.2f}x** ({own:.1f} s against {theirs:.1f} s); loss {cost:+.2%}"
    return Figure(what, measured, "2x, at under 0.5% more loss", theirs / own >= 2 and cost < 0.005)
