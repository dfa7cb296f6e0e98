"""From an xarray Dataset to rows: its signals, its series, and which of its values are real."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError, listing
from instep._base.host.machine import usable_memory
from instep._base.spelling import setting
from instep._data.arrow_numpy import from_numpy, from_texts
from instep._data.field import Field, Variable
from instep._data.fields.times import ZONE, find_time, read_times
from instep._data.limits import MAX_COLUMNS, check_shape
from instep._data.names import plain, require_names
from instep._data.notes import NOT_ASKED_FOR
from instep._data.options import ReadOptions
from instep._data.parts import DATE, NO_TIME, Part, Rows, Stamps
from instep._data.series.keys import sounds_like_series

_BLOCK_CELLS = 1 << 21
_KEPT_ATTRS = ("units", "long_name", "standard_name", "axis", "positive", "cell_methods", "cf_role")
_FLAG_ATTRS = {"flag_values", "flag_masks", "flag_meanings"}
_ID_ROLES = ("timeseries_id", "trajectory_id")
_PACKING = ("scale_factor", "add_offset")


@dataclass
class _Axes:
    """The dimensions that make rows, with each row's time and series in their shape."""

    dims: list[str]
    stamps: Stamps | None
    series: np.ndarray | None = None


def decoded(data: Any) -> Any:
    """A Dataset with its values unpacked and masked, lazily, and its times left as they are."""
    import xarray

    if isinstance(data, xarray.DataArray):
        data = data.to_dataset(name=data.name or "value")
    data = data.copy()
    for name, variable in list(data.variables.items()):
        if not isinstance(variable.dtype, np.dtype):  # pandas' own types, which xarray cannot decode
            column = pa.array(variable.to_index())
            zone = {ZONE: column.type.tz} if getattr(column.type, "tz", None) else {}
            data[name] = (variable.dims, column.to_numpy(zero_copy_only=False), variable.attrs | zone)
    for variable in data.variables.values():
        # What was never written holds NetCDF's default, which can no longer be told once it is unpacked.
        attrs = variable.attrs
        packed = variable.dtype.kind == "i" and variable.dtype.itemsize > 1 and any(map(attrs.get, _PACKING))
        if packed and attrs.keys().isdisjoint({"_FillValue", "missing_value", "_Unsigned"}):
            attrs["_FillValue"] = variable.dtype.type(np.iinfo(variable.dtype).min + 1)
    return xarray.decode_cf(data, decode_times=False, decode_timedelta=False)


def time_of(data: Any, options: ReadOptions, where: str) -> str:
    return find_time(data, options.time_column, _bounds(data), where)


def field_part(data: Any, where: str, name: str, options: ReadOptions) -> Part:
    """`data` is `decoded`. Its values are loaded a block at a time, as the part's rows are taken."""
    time = time_of(data, options, where)
    signals, ignored = _signals(data, time, list(data[time].dims), options, where)
    # A file for each time, or for each station. Values get the new dimension only as they are loaded.
    for own, variable in list(data.variables.items()):
        if not variable.ndim and (own == time or variable.attrs.get("cf_role") in _ID_ROLES):
            data = data.drop_vars(own).assign_coords({own: (own, variable.values[None], variable.attrs)})
    time_dims = list(data[time].dims)
    series_dim, series_column, owners = _series_of(data, time_dims, options, where)
    dims = time_dims + [series_dim] * (bool(series_dim) and owners is None and series_dim not in time_dims)
    field = _field(data, time, signals, dims, series_dim, series_column)
    width = sum(math.prod(field.shape(signal)) for signal in signals)
    names = field.coordinates[series_column].values if series_column else []
    for twice in [name for name, count in Counter(names).items() if count > 1][:1]:
        raise InputError(
            f"{where} has two series with the {series_column} {twice!r}. "
            f"Name another {setting('series_column')}."
        )
    if width > MAX_COLUMNS:
        raise InputError(
            f"{where} has {width:,} cells in {listing(signals)}, and the limit is {MAX_COLUMNS:,}. Name "
            f"fewer variables with {setting('columns')}, or take a region or a coarser grid with xarray's "
            "sel or coarsen."
        )
    shape = [data.sizes[dim] for dim in dims]
    check_shape(where, math.prod(shape), width)
    in_order = options.time_column == "none" or time not in data.variables
    axes = _Axes(dims, None if in_order else read_times(data[time], f"{where}: {time}"), owners)
    if series_dim and owners is None:
        axes.series = np.arange(data.sizes[series_dim]).reshape([-1 if d == series_dim else 1 for d in dims])
    if axes.stamps and len(time_dims) > 1 and series_dim not in time_dims:
        _check_one_value_a_time(axes.stamps, time, time_dims, where)
    notes: list[str] = []
    return Part(
        where,
        name,
        list(chain(*field.columns.values())),
        _rows(data, field, axes, notes),
        time_column=None if in_order else time,
        series_column=series_column,
        whole=in_order,
        ignored=ignored,
        notes=notes,
        gridded=field,
        most_rows=math.prod(shape),
    )


def with_cells(options: ReadOptions, field: Field, values: np.ndarray, columns: list[str]) -> ReadOptions:
    """The options, with each variable that they name replaced by those of its cells that have values."""
    if options.layout or not (options.columns or options.inputs):
        return options
    filled = np.flatnonzero(~np.isnan(np.fmax.reduce(values)))
    held = [columns[place] for place in filled]
    signals, inputs = (
        own and tuple(field.expand(own, held) or own) for own in (options.columns, options.inputs)
    )
    return replace(options, columns=signals, inputs=inputs)


def _bounds(data: Any) -> set[str]:
    keys = ("bounds", "climatology")
    return {str({**v.encoding, **v.attrs}.get(key)) for v in data.variables.values() for key in keys}


def _series_of(
    data: Any, time_dims: list[str], options: ReadOptions, where: str
) -> tuple[Any, str | None, np.ndarray | None]:
    """The dimension of the stations, what names them, and for a ragged array each observation's station."""
    ids = {
        variable.dims[0]: str(name)
        for name, variable in data.variables.items()
        if variable.ndim == 1 and variable.attrs.get("cf_role") in _ID_ROLES
    }
    for variable in data.variables.values():
        if (dim := variable.attrs.get("instance_dimension")) in data.dims:
            owners = np.nan_to_num(variable.values, nan=-1).astype(np.int64)
        elif variable.attrs.get("sample_dimension") in time_dims and variable.ndim == 1:
            dim, owners = variable.dims[0], np.repeat(np.arange(variable.size), variable.values.astype(int))
        else:
            continue
        if (
            owners.shape != tuple(data.sizes[d] for d in time_dims)
            or owners.max(initial=0) >= data.sizes[dim]
        ):
            raise InputError(f"{where} is a ragged array whose index does not fit its rows. Write it again.")
        return dim, ids.get(dim, dim), owners
    if options.series_column == "none":
        return None, None, None
    if options.series_column:
        lines = [str(name) for name in {**data.sizes, **data.variables} if data[name].ndim == 1]
        named = require_names([options.series_column], lines, "to name the series", where)[0]
        if list(data[named].dims) == time_dims:
            raise InputError(
                f"{where}: {named} runs along the time. Give {setting('series_column')} another dimension."
            )
        return data[named].dims[0], named, None
    is_stations = "timeseries" in str(data.attrs.get("featureType")).lower()
    for dim in data.dims:
        placed = sum(
            plain(str(name))[:3] in ("lat", "lon") and v.dims == (dim,) for name, v in data.variables.items()
        )
        by_name = sounds_like_series(str(dim).removesuffix("s")) and plain(str(dim)) != "node"
        if [dim] != time_dims and (dim in ids or by_name or (is_stations and placed == 2)):
            return dim, ids.get(dim, dim), None
    return None, None, None


def _signals(
    data: Any, time: str, time_dims: list[str], options: ReadOptions, where: str
) -> tuple[list[str], dict[str, str]]:
    """The variables to read, and why the others are not."""
    asked = options.asked_for
    heads = {name[:end] for name in asked for end, mark in enumerate(name + "_") if mark == "_"}
    signals, ignored, bounds = [], {}, _bounds(data)
    for name, variable in data.data_vars.items():
        if name == time or name in bounds or not variable.ndim or "instance_dimension" in variable.attrs:
            continue
        if not {*time_dims} <= {*variable.dims}:
            ignored[name] = "does not vary with time"
        elif variable.dtype.kind not in "biuf" or " since " in str(variable.attrs.get("units")):
            ignored[name] = "not numbers"
        elif _FLAG_ATTRS & variable.attrs.keys() and plain(name) not in asked:
            ignored[name] = "quality flags"
        else:
            signals.append(name)
    if not signals:
        others = listing(f"{name} ({reason})" for name, reason in ignored.items())
        raise InputError(f"{where} has no numbers that vary with {time}. It has {others or 'nothing else'}.")
    # Where none is known, all are kept, so that the error for an unknown column can list them.
    if options.columns and (wanted := [name for name in signals if plain(str(name)) in heads]):
        ignored |= {name: NOT_ASKED_FOR for name in signals if name not in wanted}
        signals = wanted
    return signals, ignored


def _field(
    data: Any, time: str, signals: list[str], row_dims: list[str], series_dim: Any, series_column: str | None
) -> Field:
    def described(variable: Any, dims: list[str], values: Any = None) -> Variable:
        return Variable(
            dims, {key: str(variable.attrs[key]) for key in _KEPT_ATTRS if key in variable.attrs}, values
        )

    first = [series_dim] if series_dim else []
    variables = {
        name: described(data[name], first + [dim for dim in data[name].dims if dim not in row_dims])
        for name in signals
    }
    sizes = {dim: data.sizes[dim] for variable in variables.values() for dim in variable.dims}
    coordinates = {}
    for name, variable in data.variables.items():
        of_stations = variable.dims == (series_dim,) and "sample_dimension" not in variable.attrs
        is_coordinate = (name in data.coords or of_stations) and {*variable.dims} <= {*sizes}
        # Such as the start of the forecast that the data came from, which is not true of instep's.
        other_time = not variable.ndim and (
            variable.dtype.kind in "MmO" or "forecast_" in str(variable.attrs)
        )
        if is_coordinate and not other_time:
            coordinates[str(name)] = described(variable, list(variable.dims), _listed(variable.values))
    if series_column and series_column not in coordinates:
        coordinates[series_column] = Variable([series_dim], {}, list(range(sizes[series_dim])))
    return Field(time, sizes, variables, coordinates, series_dim, series_column)


def _listed(values: np.ndarray) -> Any:
    if values.dtype.kind == "S":
        values = np.char.decode(values, errors="replace")
    if values.dtype.kind == "M":
        values = values.astype("M8[s]")
    return (values if values.dtype.kind in "biuf" else np.char.strip(values.astype(str))).tolist()


def _check_one_value_a_time(stamps: Stamps, time: str, dims: list[str], where: str) -> None:
    times = next(iter(stamps.readings.values()))
    times = times[times != NO_TIME]
    if len(np.unique(times)) < len(times):
        raise InputError(
            f"{where} has several values for one {time}, as forecasts from several starts have. Pass "
            f"{setting('series_column', dims[0])} to take each for a series, or select one {dims[-1]} with "
            "xarray."
        )


def _rows(data: Any, field: Field, axes: _Axes, notes: list[str]) -> Iterator[Rows]:
    shape = [data.sizes[dim] for dim in axes.dims]
    row_cells = math.prod(shape[1:]) * sum(map(len, field.columns.values()))
    if not row_cells:
        return
    # Whole chunks of the file, so that none is decompressed twice, unless memory forbids it.
    chunk = max(
        data[name].encoding.get("preferred_chunks", {}).get(axes.dims[0], 1) for name in field.variables
    )
    size = max(1, _BLOCK_CELLS // row_cells // chunk) * chunk
    size = min(size, max(1, usable_memory() // 64 // row_cells))
    names = _series_names(field)
    invalid: Counter[str] = Counter()
    for start in range(0, shape[0], size):
        block = slice(start, start + size)

        def by_row(array: np.ndarray, block: slice = block) -> np.ndarray:
            array = array.reshape(array.shape + (1,) * (len(shape) - array.ndim))
            return np.broadcast_to(array, shape)[block].ravel()

        sizes = dict(zip(axes.dims, [min(size, shape[0] - start), *shape[1:]], strict=True))
        pieces = [_load(data, name, field, sizes, block, invalid) for name in field.variables]
        values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
        stamps, series = axes.stamps, None if axes.series is None else by_row(axes.series)
        real = np.ones(len(values), bool) if series is None else series >= 0
        if stamps:
            ((kind, times),) = stamps.readings.items()
            times = by_row(times)
            real &= times != NO_TIME if kind == DATE else np.isfinite(times)
            stamps = replace(stamps, readings={kind: times[real]})
        labels = {}
        if series is not None:
            labels[str(field.series_column)] = pa.DictionaryArray.from_arrays(from_numpy(series[real]), names)
        yield Rows(values if real.all() else values[real], stamps, labels)
    notes += [
        f"Took {count:,} values of {name} outside its valid range for missing."
        for name, count in (+invalid).items()
    ]


def _series_names(field: Field) -> pa.Array | None:
    if not field.series_column:
        return None
    names = field.coordinates[field.series_column].values
    return from_texts(names) if isinstance(names[0], str) else from_numpy(np.array(names))


def _load(
    data: Any, name: str, field: Field, sizes: dict[str, int], block: slice, invalid: Counter[str]
) -> np.ndarray:
    """A block of one variable as (rows, cells), in floats and in memory of its own."""
    variable = data.variables[name]
    piece = variable.isel({next(iter(sizes)): block}, missing_dims="ignore").load()
    fresh = piece.data.flags.owndata
    piece = piece.set_dims(sizes | {dim: field.sizes[dim] for dim in field.cell_dims(name)})
    values = piece.values.astype(
        np.result_type(piece.dtype, np.float32), order="C", copy=not fresh or not piece.values.flags.writeable
    )
    values = values.reshape(math.prod(sizes.values()), -1)
    if span := _valid_range(variable):
        outside = (values < span[0]) | (values > span[1])
        values[outside] = np.nan
        invalid[name] += int(np.count_nonzero(outside))
    return values


def _valid_range(variable: Any) -> tuple[float, float] | None:
    attrs, encoding = variable.attrs, variable.encoding
    ends = attrs.get("valid_range", [attrs.get("valid_min"), attrs.get("valid_max")])
    if np.shape(ends) != (2,):
        return None
    scale, offset = float(encoding.get("scale_factor", 1)), float(encoding.get("add_offset", 0))
    packed = any(key in encoding for key in _PACKING)
    span = []
    for end, sign in zip(ends, (-1, 1), strict=True):
        kind = np.asarray(end).dtype.kind
        if kind not in "iuf":
            span.append(sign * np.inf)
        elif packed and kind != "f":  # in the packed values' terms, as the conventions ask
            span.append((float(end) + sign / 2) * scale + offset)
        else:
            span.append(float(end) + sign * (abs(scale) / 2 * packed + 1e-6 * abs(float(end))))
    return (span[0], span[1]) if span[0] < span[1] and np.isfinite(span).any() else None
