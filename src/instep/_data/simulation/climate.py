"""Hourly weather at scattered stations, written as ProxyTSPRD's month folders.

Each signal is a climate, a daily cycle and weather. The weather is a sum of waves that drift east while their
amplitudes wander, so a station's western neighbours say something about its future.
"""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._data.arrow_numpy import from_numpy
from instep._data.limits import MAX_NODES
from instep._data.readers.climate import FILES, POSITIONS
from instep._data.simulation.output import check_range, new_folder

_WAVES = 24
_MEMORY_HOURS = 72
_DRIFT = 0.4  # degrees of longitude an hour


def simulate_climate(
    out: str | Path, months: int = 12, *, stations: int = 163, start: str = "2020-01", seed: int = 0
) -> None:
    """Write out/YYYYMM/wona_temp.csv and wona_pressure.csv, and the stations' positions."""
    check_range("months", months, 1, 12_000)
    check_range("stations", stations, 1, MAX_NODES)
    check_range("seed", seed, 0, 2**63 - 1)
    if not re.fullmatch(r"[1-8][0-9]{3}-(0[1-9]|1[0-2])", start):
        raise InputError(f"{setting('start')} cannot be {start!r}. Give a month such as 2020-01.")
    rng = np.random.default_rng(seed)
    north, east = rng.uniform(30, 49, stations), rng.uniform(-124, -70, stations)
    names = [f"synthetic{number + 1}" for number in range(stations)]
    eastward, northward = rng.normal(0, 0.12, (2, _WAVES))  # radians a degree
    pattern = np.exp(1j * (np.outer(eastward, east) + np.outer(northward, north))) / np.sqrt(_WAVES)
    keep = np.exp(-1 / _MEMORY_HOURS - 1j * eastward * _DRIFT)
    amplitudes = _noise(rng, (2, _WAVES))

    readme = (
        f"Synthetic data, not measurements: {stations} stations, from instep simulate climate, seed {seed}."
    )
    with new_folder(out, months * 744 * (stations + 3) * 14, readme) as folder:
        rows = [f"{name},{y:.3f},{x:.3f}\n" for name, y, x in zip(names, north, east, strict=True)]
        (folder / POSITIONS).write_text("station,latitude,longitude\n" + "".join(rows), encoding="utf-8")
        for month in np.datetime64(start) + np.arange(months).astype("m8[M]"):
            hours = np.arange(month, month + np.timedelta64(1, "M"), dtype="M8[h]")
            waves = _noise(rng, (len(hours), 2, _WAVES)) * np.sqrt(1 - np.abs(keep) ** 2)
            for hour in range(len(hours)):
                waves[hour] = amplitudes = keep * amplitudes + waves[hour]
            systems, air = (waves @ pattern).transpose(1, 0, 2)
            days = hours.astype(np.int64)[:, None] / 24
            season, sun = 2 * np.pi * (days - 200) / 365.2425, 2 * np.pi * (days + east / 360 - 15 / 24)
            climate = 12 - 0.8 * (north - 40) + (11 + 0.3 * (north - 40)) * np.cos(season)
            # Warm air leads a low by a quarter of a wave. The air's pressure has a tide twice a day.
            signals = {
                "temperature": climate + 4.5 * np.cos(sun) - 3 * systems.imag + 2.5 * air.real,
                "pressure": 1015 + 7 * systems.real - 0.7 * np.cos(2 * sun),
            }
            (month_folder := folder / str(month).replace("-", "")).mkdir()
            for name, values in signals.items():
                _write(month_folder / FILES[name], hours, names, values + rng.normal(0, 0.2, values.shape))


def _noise(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


def _write(path: Path, hours: np.ndarray, names: list[str], values: np.ndarray) -> None:
    times = from_numpy(hours.astype("M8[s]").astype(np.int64), pa.timestamp("s"))
    table = pa.Table.from_arrays([times, *map(from_numpy, values.round(1).T)], ["", *names])
    with path.open("wb") as file:
        file.write(",".join(table.column_names).encode() + b"\n")
        arrow_csv.write_csv(table, file, arrow_csv.WriteOptions(include_header=False))
