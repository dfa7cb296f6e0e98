"""Forecasts as a table in the user's own terms, and that table as a file."""

import csv
import gzip
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instep._base.errors import InputError
from instep._base.extras import require
from instep._base.files import replacing, writing
from instep._base.spreadsheet import FORMULA_START, inert
from instep._data.arrow_numpy import from_numpy, from_texts, to_numpy
from instep._data.calendars.calendar import DAY, SECOND, Calendar
from instep._data.calendars.years import REAL
from instep._data.calendars.zones import to_utc
from instep._data.dataset import Dataset
from instep._data.fields.forecast import as_xarray
from instep._data.names import UNNAMED, taken

_EPOCH_UNITS = {"s": SECOND, "ms": 1000, "us": 1, "ns": 1e-3}


def forecast_table(
    dataset: Dataset, columns: Mapping[str, np.ndarray], last_rows: np.ndarray | None = None
) -> pa.Table:
    """The series and time columns, then `columns`, each of which is (forecasts, horizon). NaN becomes null.

    Forecast i follows the dataset's row `last_rows[i]`, or else the end of series i.
    """
    last_rows = dataset.series_bounds()[1:] - 1 if last_rows is None else last_rows
    horizon = next(iter(columns.values())).shape[1]
    times = dataset.calendar.advance(dataset.times(last_rows)[:, None], np.arange(1, horizon + 1)).ravel()
    table: dict[str, pa.Array] = {}

    def add(name: str, column: pa.Array) -> None:
        while name in table or name in columns:
            name += "_"
        table[name] = column

    each = from_numpy(dataset.series_of(last_rows).repeat(horizon))
    several = {"series": dataset.series} if len(dataset.series) > 1 else {}
    for name, labels in (dataset.series_keys or several).items():
        numbers = set(map(type, labels)) == {int} and np.array(labels).dtype == np.int64
        add(
            name, (from_numpy(np.array(labels)) if numbers else from_texts(list(map(str, labels)))).take(each)
        )
    name = dataset.time_column or ""
    one_name = name and "," not in name and not name.startswith(UNNAMED)
    add(name if one_name else "time", time_column(dataset.calendar, times))
    for name, figures in columns.items():
        table[name] = _with_nulls(np.asarray(figures, np.float64).reshape(len(times)))
    return pa.Table.from_arrays(list(table.values()), list(table))


def _with_nulls(figures: np.ndarray) -> pa.Array:
    present = pa.py_buffer(np.packbits(~np.isnan(figures), bitorder="little"))
    return pa.Array.from_buffers(pa.float64(), len(figures), [present, pa.py_buffer(figures.copy())])


def time_column(calendar: Calendar, times: np.ndarray) -> pa.Array:
    if calendar.scale is not None:
        whole = calendar.scale == 1 and calendar.step == int(calendar.step)
        return from_numpy(times if whole else times / calendar.scale)
    if calendar.years == "noleap":
        times = calendar.civil(times).view(np.int64)
    elif calendar.years != REAL:  # no timestamp holds 30 February
        return from_texts(calendar.labels(times))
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


def write_forecast(table: pa.Table, dataset: Dataset, path: str | Path) -> None:
    """As `write_table` does, or as NetCDF if the name ends in .nc and the dataset is a field."""
    path = Path(path)
    if path.suffix.lower() != ".nc":
        return write_table(table, path)
    forecast = as_xarray(table, dataset)
    require("netCDF4", extra="netcdf", purpose=f"Writing {path}")
    with writing(path), replacing(path) as scratch:
        forecast.to_netcdf(scratch, engine="netcdf4")


def write_table(table: pa.Table, path: str | Path) -> None:
    """Write Parquet, CSV or TSV, as the name says. The last two may end in .gz."""
    path = Path(path)
    name = path.name.lower()
    if not name.endswith((".parquet", ".pq", ".csv", ".tsv", ".csv.gz", ".tsv.gz")):
        raise InputError(
            f"{path} does not say which format to write. End its name in .csv, .tsv or .parquet, "
            "or for a field in .nc."
        )
    with writing(path), replacing(path) as scratch:
        if name.endswith((".parquet", ".pq")):
            import pyarrow.parquet as pq

            pq.write_table(table, scratch)
            return
        opener: Any = gzip.open if name.endswith(".gz") else open
        with opener(scratch, "wt", encoding="utf-8", newline="") as file:
            separator = "\t" if name.removesuffix(".gz").endswith(".tsv") else ","
            writer = csv.writer(file, delimiter=separator, lineterminator="\n")
            writer.writerow(map(inert, table.column_names))
            for batch in table.to_batches(10_000):
                writer.writerows(zip(*map(_cells, batch.columns), strict=True))


def _cells(column: pa.Array) -> list[Any]:
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return column.to_pylist()
    distinct = column.dictionary_encode("encode")  # names and times repeat
    cells = distinct.dictionary.to_pylist()
    if pa.types.is_timestamp(column.type):
        texts = (moment.isoformat(" ") for moment in cells)
        cells = [text.replace("+00:00", "Z") if column.type.tz == "UTC" else text for text in texts]
    elif pa.types.is_string(column.type):
        signed = pc.match_substring_regex(distinct.dictionary, FORMULA_START)
        for place in np.flatnonzero(to_numpy(signed, null=False)).tolist():
            cells[place] = inert(cells[place])
    return taken(cells, to_numpy(distinct.indices).tolist())
