"""Data that is already in memory: pandas, Polars, Arrow, xarray, NumPy, and what offers itself as such."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError
from instep._data.fields.conventions import decoded, field_part
from instep._data.names import UNNAMED
from instep._data.options import ReadOptions
from instep._data.parts import Part
from instep._data.readers.arrays import array_parts
from instep._data.tables.cells import Cells, Chunk, Ragged, cells_of, check_distinct
from instep._data.tables.conversion import table_part
from instep._data.tables.roles import Roles

NAME = "The data"
_BATCH_CELLS = 1 << 19


def parts(data: Any, options: ReadOptions) -> Iterator[Part]:
    """A list of tables or arrays is several series."""
    if (
        isinstance(data, list | tuple)
        and (hasattr(data[0], "shape") or hasattr(data[0], "data_vars"))
        and (len(data) == 1 or getattr(data[0], "shape", None) != ())
    ):
        for number, item in enumerate(data):
            where = f"Item {number} of the data" if len(data) > 1 else NAME
            for part in _parts(item, where, str(number), options):
                yield replace(part, whole=True, most_rows=0)
    else:
        yield from _parts(data, NAME, "0", options)


def _parts(data: Any, where: str, name: str, options: ReadOptions) -> Iterator[Part]:
    pandas, polars, xarray = map(sys.modules.get, ("pandas", "polars", "xarray"))
    if xarray and isinstance(data, xarray.Dataset | xarray.DataArray):
        yield field_part(decoded(data), where, name, options)
        return
    try:
        if pandas and isinstance(data, pandas.DataFrame | pandas.Series):
            data = from_pandas(pandas.DataFrame(data), pandas)
        elif polars and isinstance(data, polars.DataFrame | polars.LazyFrame | polars.Series):
            data = (data.to_frame() if isinstance(data, polars.Series) else data.lazy().collect()).to_arrow()
        elif (
            isinstance(data, Mapping)
            or hasattr(data, "__arrow_c_stream__")
            or isinstance(data, pa.RecordBatch)
        ):
            data = data if isinstance(data, pa.Table) else pa.table(data)
        elif isinstance(data, list | tuple) or hasattr(data, "__array__"):
            data = np.asanyarray(data)
        else:
            raise TypeError(f"it is a {type(data).__name__}")
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise InputError(
            f"{where} cannot be read: {error}. "
            "Give paths, or pandas, Polars, Arrow, Spark, Dask, xarray or NumPy data."
        ) from error
    if isinstance(data, np.ndarray):
        yield from array_parts(data, where, name, options)
        return
    yield arrow_part(data, where, name, options)


def arrow_part(data: pa.Table, where: str, name: str, options: ReadOptions) -> Part:
    check_distinct(data.column_names, where)

    def cells(table: pa.Table) -> tuple[Cells, Ragged]:
        return cells_of(table), {}

    def chunks(roles: Roles) -> Iterator[Chunk]:
        needed = data.select(roles.needed)
        size = max(1024, _BATCH_CELLS // needed.num_columns)
        return (partial(cells, needed.slice(start, size)) for start in range(0, len(data), size))

    return table_part(cells_of(data.slice(0, 4096)), chunks, where, name, options)


def from_pandas(frame: Any, pandas: Any) -> pa.Table:
    columns = []
    for level, name in enumerate(frame.index.names):
        index = frame.index.get_level_values(level)
        mere_positions = name is None and pandas.api.types.is_integer_dtype(index.dtype)
        if not mere_positions and name not in list(frame.columns):
            floats = name is None and pandas.api.types.is_float_dtype(index.dtype) and "time" not in frame
            columns.append(("time" if floats else name or f"{UNNAMED}{level}", index.to_series()))
    arrays, names = [], []
    for name, column in [*columns, *frame.items()]:
        if isinstance(column.dtype, pandas.PeriodDtype):
            column = column.dt.to_timestamp()
        try:
            arrays.append(pa.array(column, from_pandas=True))
        except (pa.ArrowException, TypeError, ValueError):  # numbers among text, or times in several zones
            arrays.append(pa.array(["" if cell is None else str(cell) for cell in column]))
        names.append("_".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name).strip())
    return pa.Table.from_arrays(arrays, names)
