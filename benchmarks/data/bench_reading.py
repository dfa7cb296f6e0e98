"""Reading time series.

Both CSV readers use all the cores and read from the page cache; times are the best of three, taking turns.
pyarrow's is `read_csv` with its defaults, which gives columns in pieces. instep's time also covers finding
the layout, checking the times and values, and making one row-major matrix. The file has an ISO 8601 time and
32 random walks with four decimals. The station's year is a real station's reports from 2015, repeated with
new dates, in the fixed-width format.
"""

import gzip
import logging
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from benchmarks.harness import Figure, best_seconds, real_data
from instep._data import ReadOptions, read

COLUMNS, BLOCK_ROWS = 32, 100_000


def run() -> Iterator[Figure]:
    logging.getLogger("instep").setLevel(logging.ERROR)
    with TemporaryDirectory() as folder:
        yield large_csv(Path(folder) / "walks.csv")
        yield from station_year(Path(folder))


def write_walks(path: Path, size: float) -> int:
    walks = (100 + np.random.default_rng(0).normal(size=(COLUMNS, BLOCK_ROWS)).cumsum(axis=1) / 10).round(4)
    signals = {f"sensor_{number}": pa.array(walk).cast(pa.string()) for number, walk in enumerate(walks)}
    rows = 0
    with path.open("wb") as file:
        file.write(",".join(["time", *signals]).encode() + b"\n")
        while file.tell() < size:
            times = np.datetime64("2020-01-01", "s") + np.arange(rows, rows + BLOCK_ROWS)
            plain = arrow_csv.WriteOptions(include_header=False, quoting_style="none")
            arrow_csv.write_csv(pa.table({"time": times, **signals}), file, plain)
            rows += BLOCK_ROWS
    return rows


def large_csv(path: Path) -> Figure:
    rows = write_walks(path, 1e9)

    def own() -> None:
        assert read(path, ReadOptions(cache="never")).values.shape == (rows, COLUMNS)

    best = best_seconds({"instep": own, "pyarrow": lambda: arrow_csv.read_csv(path)})
    ratio = best["instep"] / best["pyarrow"]
    measured = (
        f"**{ratio:.2f} times** pyarrow's time ({best['instep']:.2f} s against {best['pyarrow']:.2f} s)"
    )
    return Figure(f"A CSV file of {path.stat().st_size / 1e9:.2f} GB", measured, "1.5 times", ratio <= 1.5)


def station_year(folder: Path) -> Iterator[Figure]:
    lines = (real_data() / "noaa-isd/726430-14920-2015").read_bytes().splitlines()
    year = []
    for number, day in enumerate(np.arange("2015-01-01", "2016-01-01", dtype="M8[D]")):
        date, real = str(day).replace("-", "").encode(), b"2015010%d" % (number % 4 + 1)
        year += [line[:15] + date + line[23:] + b"\n" for line in lines if line[15:23] == real]
    paths = {"plain": folder / "726430-14920-2015", "gzipped": folder / "726430-14920-2015.gz"}
    paths["plain"].write_bytes(b"".join(year))
    paths["gzipped"].write_bytes(gzip.compress(b"".join(year)))
    assert len(read(paths["gzipped"]).values) == 365 * 24
    for how, seconds in best_seconds(
        {how: lambda path=path: read(path) for how, path in paths.items()}
    ).items():
        what = f"A year of one NOAA station, {len(year):,} reports, {how}"
        yield Figure(what, f"**{seconds:.3f} s**", "under 0.2 s", seconds < 0.2)
