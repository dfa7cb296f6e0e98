"""Reading the field's formats.

Times are processor seconds, the best of five, with the libraries loaded and the file in the page cache.
xarray's is `load_dataset`, which keeps float32 as it is; instep's also covers checking the times and values,
and making one float64 matrix. The year is the month of ERA5 twelve times over, in chunks of a day.

For growth, each reader takes a sample and one ten times as long, in a fresh process. Memory is the rise of
the process's peak. The samples have four signals, and the fields 33 x 49 cells.
"""

import json
import logging
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import pandas as pd
import xarray as xr

from benchmarks.harness import Figure, real_data
from instep._data import read

MEASURE = """
import json, re, sys, time
from pathlib import Path
from instep._data import ReadOptions, read

def kib(key):
    return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

def seconds(path):
    start = time.process_time()
    read(path, ReadOptions(cache="never"), log_notes=False)
    return time.process_time() - start

seconds(sys.argv[1])
Path("/proc/self/clear_refs").write_text("5")  # starts the peak again
before = kib("VmRSS")
first = seconds(sys.argv[2])
print(json.dumps([(kib("VmHWM") - before) / 1024, min(first, seconds(sys.argv[2]))]))
"""


def run() -> Iterator[Figure]:
    logging.getLogger("instep").setLevel(logging.ERROR)
    with TemporaryDirectory() as folder:
        yield from beside_xarray(Path(folder))
        for name, (write, suffix, rows) in SAMPLES.items():
            if name != "GRIB" or find_spec("cfgrib"):
                yield growth(name, write, Path(folder) / f"{write.__name__}{suffix}", rows)


def beside_xarray(folder: Path) -> Iterator[Figure]:
    month = real_data() / "field/era5-t2m-uk-2019-03.nc"
    t2m = xr.load_dataset(month).t2m
    packed = {key: t2m.encoding[key] for key in ("dtype", "scale_factor", "add_offset", "_FillValue")}
    compressed = {"zlib": True, "complevel": 1, "chunksizes": (24, 33, 49)}
    year = xr.concat([t2m.drop_encoding()] * 12, "time")
    year["time"] = pd.date_range("2019", periods=len(year), freq="h")
    files = {"A month of ERA5, packed and compressed": month}
    for name, encoding in (
        ("packed and compressed", packed | compressed),
        ("packed", packed),
        ("float32, compressed", {"dtype": "f4"} | compressed),
        ("float32", {"dtype": "f4"}),
    ):
        year.to_netcdf(files.setdefault(f"A year, {name}", folder / f"{name}.nc"), encoding={"t2m": encoding})
    for name, path in files.items():
        best = dict.fromkeys((read, xr.load_dataset), np.inf)
        for load in list(best) * 5:
            start = process_time()
            load(path)
            best[load] = min(best[load], process_time() - start)
        own, rival = best.values()
        measured = f"**{own / rival:.2f} times** xarray's time ({own:.3f} s against {rival:.3f} s)"
        yield Figure(name, measured, "1.5 times", own <= 1.5 * rival)


def growth(name: str, write: Callable[[Path, int], None], path: Path, rows: int) -> Figure:
    tiny, *paths = (path.with_stem(f"{path.stem}{size}") for size in (48, rows, 10 * rows))
    for target, size in zip((tiny, *paths), (48, rows, 10 * rows), strict=True):
        write(target, size)
    (memory, seconds), (more_memory, more_seconds) = (
        json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, tiny, target])) for target in paths
    )
    ratios = more_seconds / seconds, more_memory / memory
    measured = f"time {ratios[0]:.1f} times ({more_seconds:.2f} s), "
    measured += f"memory {ratios[1]:.1f} times ({more_memory:.0f} MiB)"
    return Figure(
        f"{name}, from {rows:,} to {10 * rows:,} rows",
        measured,
        "10 times, within a fifth",
        max(ratios) <= 12,
    )


def signals(rows: int) -> pd.DataFrame:
    values = np.random.default_rng(0).integers(0, 300, (rows, 4))
    return pd.DataFrame(values, pd.date_range("1970", periods=rows, freq="h", name="time"), [*"abcd"])


def field(rows: int) -> xr.DataArray:
    values = np.random.default_rng(0).normal(280, 5, (rows, 33, 49)).astype(np.float32)
    times = pd.date_range("2019", periods=rows, freq="h", unit="ns")
    return xr.DataArray(
        values, {"time": times, "latitude": np.arange(33.0), "longitude": np.arange(49.0)}, name="t"
    )


def netcdf(path: Path, rows: int) -> None:
    field(rows).to_netcdf(path)


def zarr(path: Path, rows: int) -> None:
    field(rows).to_zarr(path, encoding={"t": {"chunks": (24, 33, 49)}}, zarr_format=2)


def grib(path: Path, rows: int) -> None:
    from cfgrib.xarray_to_grib import canonical_dataarray_to_grib

    with path.open("wb") as file:
        canonical_dataarray_to_grib(field(rows), file)


def comtrade_text(path: Path, rows: int) -> None:
    _settings(path, rows, "ASCII")
    np.savetxt(path.with_suffix(".dat"), np.c_[1 : rows + 1, np.zeros(rows), signals(rows)], "%d", ",")


def comtrade_binary(path: Path, rows: int) -> None:
    _settings(path, rows, "BINARY")
    samples = np.zeros(rows, [("number", "<u4"), ("time", "<u4"), ("values", "<i2", 4)])
    samples["number"], samples["values"] = np.arange(rows) + 1, signals(rows)
    samples.tofile(path.with_suffix(".dat"))


def _settings(path: Path, rows: int, kind: str) -> None:
    channels = [f"{number},{name},,,V,1,0,0,0,300,1,1,P" for number, name in enumerate("abcd", 1)]
    times = ["01/01/2020,00:00:00.0"] * 2
    path.write_text(
        "\n".join(["s,d,1999", "4,4A,0D", *channels, "60", "1", f"4800,{rows}", *times, kind, "1"])
    )


def json_rows(path: Path, rows: int) -> None:
    signals(rows).reset_index().to_json(
        path, orient="records", date_format="iso", lines=path.suffix == ".jsonl"
    )


def tsf(path: Path, rows: int) -> None:
    header = ["@attribute series_name string", "@attribute start date", "@frequency hourly", "@data"]
    series = (f"{name}:1970-01-01 00-00-00:{','.join(map(str, own))}" for name, own in signals(rows).items())
    path.write_text("\n".join([*header, *series]))


def isd_lite(path: Path, rows: int) -> None:
    line = "{:%Y %m %d %H}" + "{:6}" * 8 + "\n"
    path.write_text("".join(line.format(*row, 1, 0, 0, 0) for row in signals(rows).itertuples()))


SAMPLES = {
    "NetCDF": (netcdf, ".nc", 744),
    "Zarr": (zarr, ".zarr", 744),
    "GRIB": (grib, ".grib", 120),
    "COMTRADE as text": (comtrade_text, ".cfg", 50_000),
    "COMTRADE in binary": (comtrade_binary, ".cfg", 50_000),
    "JSON": (json_rows, ".json", 50_000),
    "JSON Lines": (json_rows, ".jsonl", 50_000),
    ".tsf": (tsf, ".tsf", 50_000),
    "ISD-Lite": (isd_lite, ".txt", 8760),
}
