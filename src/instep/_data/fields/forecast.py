"""A forecast of a field, from its table back to an xarray Dataset with the data's coordinates and units."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError
from instep._base.extras import require
from instep._data.calendars.years import REAL
from instep._data.dataset import Dataset
from instep._data.field import Field


def as_xarray(table: pa.Table, dataset: Dataset) -> Any:
    """A variable for each of the field's and each suffix: t2m, t2m_q0.1. Cells with no column are NaN."""
    field = dataset.field
    if field is None:
        raise InputError(
            f"{dataset.source} is a table, and only a forecast of NetCDF, Zarr or GRIB data has the "
            "coordinates that NetCDF needs. End the name in .csv, .tsv or .parquet."
        )
    xarray = require("xarray", extra="netcdf", purpose="A forecast as NetCDF")
    keys = list(dataset.series_keys or ["series"] * (len(dataset.series) > 1))
    time = next(name for name in table.column_names if name not in keys)
    times, rows = np.unique(table[time].to_numpy(), return_inverse=True)
    coordinates = {
        name: (own.dims, np.array(own.values), own.attrs) for name, own in field.coordinates.items()
    }
    coordinates[field.time] = ([field.time], _dated(times, dataset.calendar.years), {"axis": "T"})
    dims, places, sizes = [field.time], [rows], [len(times)]
    for key in keys:
        labels = table[key].to_pylist()
        dim = field.series_dim if key == field.series_column and field.series_dim else key
        known = field.coordinates[key].values if key == field.series_column else []
        place_of = {label: place for place, label in enumerate(dict.fromkeys([*known, *labels]))}
        if len(place_of) != len(known):  # series from several files, of which the field describes the first
            coordinates = {name: own for name, own in coordinates.items() if dim not in own[0]}
            coordinates[key] = ([dim], np.array(list(place_of)), {})
        dims, sizes = [*dims, dim], [*sizes, len(place_of)]
        places.append(np.array([place_of[label] for label in labels]))
    if len(np.unique(np.ravel_multi_index(places, sizes))) < len(table):
        raise InputError("NetCDF holds one value for each time, and these overlap. Write .csv or .parquet.")

    variables = {}
    for (name, suffix), cells in _by_variable(table.column_names, field).items():
        figures = np.column_stack([table[cell + suffix].to_numpy() for cell in cells])
        values = np.full((*sizes, *field.shape(name)), np.nan)
        values[tuple(places)] = field.spread(name, cells, figures)
        variables[name + suffix] = ([*dims, *field.cell_dims(name)], values, field.variables[name].attrs)
    attrs = {"Conventions": "CF-1.8"} | ({"featureType": "timeSeries"} if field.series_dim else {})
    result = xarray.Dataset(variables, coordinates, attrs)
    for name in result.coords:
        result[name].encoding["_FillValue"] = None  # the conventions allow a coordinate no missing values
    return result


def _by_variable(names: list[str], field: Field) -> dict[tuple[str, str], list[str]]:
    """For each variable and suffix, the cells that the table has."""
    owners = {cell: name for name, cells in field.columns.items() for cell in cells}
    found = defaultdict(list)
    for name in names:
        cell = name
        while cell and cell not in owners:
            cell = cell.rpartition("_")[0]
        if cell:
            found[owners[cell], name[len(cell) :]].append(cell)
    return found


def _dated(times: np.ndarray, years: str) -> np.ndarray:
    if years == REAL:
        return times
    cftime = require("cftime", extra="netcdf", purpose="A forecast as NetCDF")
    numbers = (map(int, re.findall(r"\d+", str(time))) for time in times)
    return np.array([cftime.datetime(*parts, calendar=years) for parts in numbers])
