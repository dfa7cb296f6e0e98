"""Forecasts as a table in the user's own terms, and that table as a file."""

import csv
import gzip
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError
from instep._base.files import replacing
from instep._data.arrow_numpy import from_numpy, from_texts
from instep._data.calendars.calendar import DAY, SECOND, Calendar
from instep._data.calendars.zones import to_utc
from instep._data.dataset import Dataset
from instep._data.names import UNNAMED

_EPOCH_UNITS = {"s": SECOND, "ms": 1000, "us": 1, "ns": 1e-3}


def forecast_table(
    dataset: Dataset, values: np.ndarray, lower: np.ndarray | None = None, upper: np.ndarray | None = None
) -> pa.Table:
    """The rows that follow each series. `values` and the bounds are (series, horizon, columns)."""
    count, horizon, _ = values.shape
    last = dataset.series_bounds()[1:] - 1
    times = dataset.calendar.advance(dataset.times(last)[:, None], np.arange(1, horizon + 1)).ravel()
    table: dict[str, pa.Array] = {}

    def add(name: str, column: pa.Array) -> None:
        while name in table or name in dataset.columns:
            name += "_"
        table[name] = column

    each = from_numpy(np.repeat(np.arange(count), horizon))
    for name, labels in (dataset.series_keys or ({"series": dataset.series} if count > 1 else {})).items():
        numbers = all(isinstance(label, int) and abs(label) < 2**63 for label in labels)
        add(
            name, (from_numpy(np.array(labels)) if numbers else from_texts(list(map(str, labels)))).take(each)
        )
    name = dataset.time_column or ""
    one_name = name and "," not in name and not name.startswith(UNNAMED)
    add(name if one_name else "time", _time_column(dataset.calendar, times))
    for suffix, figures in (("", values), ("_lower", lower), ("_upper", upper)):
        if figures is not None:
            columns = np.asarray(figures, np.float64).reshape(count * horizon, -1).T
            for name, column in zip(dataset.columns, columns, strict=True):
                if suffix:
                    add(name + suffix, from_numpy(column))
                else:
                    table[name] = from_numpy(column)
    return pa.Table.from_arrays(list(table.values()), list(table))


def _time_column(calendar: Calendar, times: np.ndarray) -> pa.Array:
    if calendar.scale is not None:
        whole = calendar.scale == 1 and calendar.step == int(calendar.step)
        return from_numpy(times if whole else times / calendar.scale)
    if calendar.spelling in _EPOCH_UNITS and not calendar.wall:
        unit = _EPOCH_UNITS[calendar.spelling]
        exact = times * 1000 if unit < 1 else times // int(unit)
        return from_numpy(times / unit if unit > 1 and (times % unit).any() else exact)
    if calendar.spelling == "year" and calendar.step % 12 == 0:
        return from_numpy(times.astype("M8[us]").astype("M8[Y]").astype(np.int64) + 1970)
    if calendar.spelling == "date" and not (times % DAY).any():
        return from_numpy((times // DAY).astype(np.int32), pa.date32())
    if calendar.zone and calendar.wall:
        times = to_utc(times, calendar.zone)
    return from_numpy(times, pa.timestamp("us", calendar.zone))


def write_table(table: pa.Table, path: str | Path) -> None:
    """Write Parquet, CSV or TSV, as the name says. The last two may end in .gz."""
    path = Path(path)
    name = path.name.lower()
    if not name.endswith((".parquet", ".pq", ".csv", ".tsv", ".csv.gz", ".tsv.gz")):
        raise InputError(
            f"{path} does not say which format to write. End its name in .csv, .tsv or .parquet."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            if name.endswith((".parquet", ".pq")):
                import pyarrow.parquet as pq

                pq.write_table(table, scratch)
                return
            opener: Any = gzip.open if name.endswith(".gz") else open
            with opener(scratch, "wt", encoding="utf-8", newline="") as file:
                separator = "\t" if name.removesuffix(".gz").endswith(".tsv") else ","
                writer = csv.writer(file, delimiter=separator, lineterminator="\n")
                writer.writerow(map(_as_text, table.column_names))
                for batch in table.to_batches(10_000):
                    writer.writerows(zip(*map(_cells, batch.columns), strict=True))
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}. Choose another.") from error


def _cells(column: pa.Array) -> list[Any]:
    if pa.types.is_timestamp(column.type):
        texts = (moment.isoformat(" ") for moment in column.to_pylist())
        return [text.replace("+00:00", "Z") if column.type.tz == "UTC" else text for text in texts]
    cells = column.to_pylist()
    return list(map(_as_text, cells)) if pa.types.is_string(column.type) else cells


def _as_text(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(r"[+-][\d.]+", text)
    return "'" + text if formula else text
