"""Read series from files or memory."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from instep._errors import InputError
from instep._series.calendars import Calendar
from instep._series.dataset import Dataset, make_segments
from instep._series.names import natural_key
from instep._series.options import ReadOptions


def read(source: Any, options: ReadOptions | None = None) -> Dataset:
    """Regular tables, arrays and grid scenarios."""
    options = options or ReadOptions()
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    if isinstance(source, str | Path):
        path = Path(source)
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        if path.is_dir():
            return _grid(path)
        from pyarrow import csv, parquet

        readers = {".npy": np.load, ".parquet": parquet.read_table}
        source = readers.get(path.suffix, csv.read_csv)(path)
    if isinstance(source, np.ndarray):
        values = source.reshape(len(source), -1).astype(np.float64)
        return _dataset([values], [str(n) for n in range(values.shape[1])], ["0"], [0], Calendar())
    table = pa.table(source)
    time = next((f.name for f in table.schema if pa.types.is_timestamp(f.type)), None)
    key = options.series_column or next((f.name for f in table.schema if "string" in str(f.type)), None)
    numeric = [f.name for f in table.schema if pa.types.is_floating(f.type) or pa.types.is_integer(f.type)]
    columns = list(options.columns or numeric)
    values = np.stack([table[name].to_numpy().astype(np.float64) for name in columns], axis=1)
    keys = table[key].to_numpy() if key else np.zeros(len(values), int)
    times = table[time].to_numpy().astype("M8[us]").astype(np.int64) if time else np.arange(len(values))
    names = sorted(set(keys), key=natural_key)
    calendar = Calendar(step=int(np.median(np.diff(times))), scale=None if time else 1)
    parts, firsts = [values[keys == name] for name in names], [times[keys == name][0] for name in names]
    labels = [str(name) for name in names]
    return _dataset(parts, columns, labels, firsts, calendar, time_column=time, series_column=key)


def _grid(folder: Path) -> Dataset:
    from scipy.io import loadmat

    files = sorted(folder.rglob("PMUData.mat"), key=natural_key)
    structs = [loadmat(file, variable_names=["PMU"])["PMU"][0, 0] for file in files]
    parts = [np.hstack([struct["f"], struct["Vm"]]) for struct in structs]
    columns = [f"{name}_{bus + 1}" for name in ("f", "Vm") for bus in range(parts[0].shape[1] // 2)]
    calendar = Calendar(step=20_000, scale=1e6, seconds=1)
    names = [file.parent.name for file in files]
    return _dataset(parts, columns, names, [20_000] * len(parts), calendar, kind="grid", features=2)


def _dataset(
    parts: list, columns: list, names: list, firsts: list, calendar: Calendar, **rest: Any
) -> Dataset:
    values = np.ascontiguousarray(np.concatenate(parts))
    observed = np.isfinite(values)
    latest = np.maximum.accumulate(observed * np.arange(len(values))[:, None])
    values = np.nan_to_num(np.take_along_axis(values, latest, axis=0))
    bounds = np.cumsum([0, *map(len, parts)])
    segments = make_segments(range(len(parts)), bounds[:-1], bounds[1:])
    mask = None if observed.all() else observed
    return Dataset(values, mask, columns, names, segments, np.array(firsts), calendar, **rest)
