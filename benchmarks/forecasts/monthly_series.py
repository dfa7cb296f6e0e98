"""Simulated monthly series, each with its own size, trend, season, noise and outliers."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

HORIZON = 12
SHORTEST, LONGEST = 36, 108  # months of history
IN_A_FILE = 25_000


def simulate(count: int, first: int = 0) -> tuple[pa.Table, np.ndarray]:
    """The histories of series `first` and on, which all end in one month, and the next `HORIZON` values."""
    random, months = np.random.default_rng(first), LONGEST + HORIZON

    def between(low: float, high: float) -> np.ndarray:
        return np.exp(random.uniform(np.log(low), np.log(high), (count, 1)))

    def shocks() -> np.ndarray:
        return random.standard_normal((count, months))

    slope = random.normal(0.002, 0.004, (count, 1)) + between(1e-5, 1e-3) * shocks().cumsum(1)
    level = (slope + between(0.002, 0.05) * shocks()).cumsum(1)
    shape = sum(
        random.standard_normal((count, 1)) / k * np.cos(np.pi / 6 * k * np.arange(months) + phase)
        for k, phase in enumerate(random.uniform(0, 2 * np.pi, (6, count, 1)), 1)
    )
    season = between(0.02, 0.3) * (random.random((count, 1)) < 0.7) * shape
    noise = between(0.01, 0.15) * random.standard_t(5, (count, months))
    values = between(10, 1e5) * np.exp(level + season + noise)
    begun = np.arange(LONGEST) >= random.integers(0, LONGEST - SHORTEST + 1, (count, 1))
    series, month = begun.nonzero()
    history = {
        "unique_id": pa.array([f"item{number}" for number in range(first, first + count)]).take(series),
        "ds": (np.datetime64("2016-01") + month).astype("M8[D]"),
        "y": values[:, :LONGEST][begun],
    }
    return pa.table(history), values[:, LONGEST:]


def write(folder: Path, count: int) -> np.ndarray:
    """A folder of Parquet. Returns the values that follow."""
    folder.mkdir(parents=True)
    futures = []
    for first in range(0, count, IN_A_FILE):
        history, future = simulate(min(IN_A_FILE, count - first), first)
        pq.write_table(history, folder / f"part-{first // IN_A_FILE}.parquet")
        futures.append(future)
    return np.concatenate(futures)
