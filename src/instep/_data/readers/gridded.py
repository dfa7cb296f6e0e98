"""NetCDF, Zarr and GRIB, through xarray. The files may divide a field by time, by variable or by both."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from instep._base.errors import InputError
from instep._base.extras import require
from instep._base.spelling import setting
from instep._data.fields.conventions import decoded, field_part, time_of
from instep._data.fields.times import read_times
from instep._data.limits import check_expansion
from instep._data.options import ReadOptions
from instep._data.parts import Part, Rows
from instep._data.sources.files import Source

KIND = "field"
_CLASSIC = (b"CDF\x01", b"CDF\x02")
_NETCDF = (*_CLASSIC, b"CDF\x05", b"\x89HDF\r\n\x1a\n")
_GRIB_SUFFIXES = (".grib", ".grib2", ".grb", ".grb2")
_COMPLAINTS = (ValueError, TypeError, KeyError, IndexError, RuntimeError, AttributeError, OverflowError)


def recognises(source: Source) -> bool:
    by_name = source.is_store or source.suffix in (".nc", ".nc4") or _is_grib(source)
    plain_hdf5 = source.folder and source.suffix in (".h5", ".hdf5")
    return by_name or (source.head.startswith(_NETCDF) and not plain_hdf5)


def parts(source: Source, options: ReadOptions) -> Iterator[Part]:
    return joined_parts([source], options)


def joined_parts(sources: Sequence[Source], options: ReadOptions) -> Iterator[Part]:
    with ExitStack() as stack:
        groups: dict[object, list[list[tuple[Source, Any]]]] = {}
        for source in sources:
            with _reading(source):
                data = decoded(stack.enter_context(_open(source)))
                alike = groups.setdefault(len(sources) > 1 and _times(data, options, source), [])
            # Files with the same times and other variables are one dataset.
            group = next((group for group in alike if all(_completes(data, o) for _, o in group)), [])
            if not group:
                alike.append(group)
            group.append((source, data))
        made = [(group[0][0], _part(group, options)) for alike in groups.values() for group in alike]
        first = made[0][1]
        first.most_rows = sum(part.most_rows for _, part in made)
        for source, part in made:
            _check_alike(first, part)
            yield replace(part, rows=_guarded(source, part))


def _is_grib(source: Source) -> bool:
    return source.suffix in _GRIB_SUFFIXES or (
        source.head[:4] == b"GRIB" and source.head[7:8] in (b"\1", b"\2")
    )


def _open(source: Source) -> Any:
    """Lazily, and with nothing decoded."""
    extra, module = (
        ("zarr", "zarr")
        if source.is_store
        else ("grib", "cfgrib")
        if _is_grib(source)
        else ("netcdf", "netCDF4")
    )
    library = require(module, extra=extra, purpose=f"Reading {source}")
    xarray = require("xarray", extra=extra, purpose=f"Reading {source}")
    raw = {"decode_cf": False, "cache": False, "create_default_indexes": False}
    if source.is_store:
        return xarray.open_dataset(source.path if source.files() else source.url, engine="zarr", **raw)
    content = source.seekable()
    if extra == "grib":
        return _open_grib(source, content, library, raw, xarray)
    # Given the name of a classic file that was cut short, NetCDF's own library reads zeros past its end.
    if source.head.startswith(_CLASSIC):
        return xarray.open_dataset(content, engine="scipy", **raw)
    if isinstance(content, str) and not source.head.startswith(b"CDF"):
        return xarray.open_dataset(content, engine="netcdf4", **raw)
    memory = np.memmap(content, mode="r") if isinstance(content, str) else content.read()
    return xarray.open_dataset(xarray.backends.NetCDF4DataStore(library.Dataset("-", memory=memory)), **raw)


def _open_grib(source: Source, content: Any, cfgrib: Any, raw: dict[str, bool], xarray: Any) -> Any:
    if not isinstance(content, str):
        raise InputError(f"{source} is GRIB, which is read only from a plain file. Decompress or save it.")
    try:
        # By default cfgrib skips what does not fit, and keeps a pickled index beside the file.
        return xarray.open_dataset(content, engine="cfgrib", indexpath="", errors="raise", **raw)
    except cfgrib.DatasetBuildError as error:
        raise InputError(
            f"{source} holds several kinds of level or step, which make no single grid. Open it with "
            "xarray and cfgrib's filter_by_keys, and pass the dataset."
        ) from error
    except cfgrib.messages.eccodes.GribInternalError as error:
        raise ValueError(error) from error


@contextmanager
def _reading(source: Source) -> Iterator[None]:
    what = "Zarr store" if source.is_store else "GRIB file" if _is_grib(source) else "NetCDF file"
    with warnings.catch_warnings(action="ignore"), source.failing_as(what, *_COMPLAINTS):
        yield


def _times(data: Any, options: ReadOptions, source: Source) -> object:
    time = time_of(data, options, str(source))
    if options.time_column == "none" or time not in data.variables:
        return data[time].shape
    return tuple(times.tobytes() for times in read_times(data[time], str(source)).readings.values())


def _completes(data: Any, other: Any) -> bool:
    return bool(set(data.data_vars) - set(other.data_vars)) and bool(
        set(other.data_vars) - set(data.data_vars)
    )


def _part(group: list[tuple[Source, Any]], options: ReadOptions) -> Part:
    (source, data), *others = group
    time = time_of(data, options, str(source))
    for other, more in others:
        for dim in (set(data.dims) & set(more.dims)) - set(data[time].dims):
            if not data[dim].variable.equals(more[dim].variable):
                raise InputError(f"{source} and {other} have different {dim}. Give files of one grid.")
        data = data.assign_coords(
            {name: more.variables[name] for name in more.coords if name not in data.variables}
        )
        data = data.assign(
            {name: more.variables[name] for name in more.data_vars if name not in data.variables}
        )
    with _reading(source):
        part = field_part(data, str(source), source.stem, options)
    if not source.is_store:
        check_expansion(
            source,
            sum(member.stored_bytes() for member, _ in group),
            8 * part.most_rows * len(part.columns),
            times=16,
        )
    return part


def _check_alike(first: Part, part: Part) -> None:
    if part is first or not (first.gridded and part.gridded):
        return
    units = [
        {name: v.attrs.get("units") for name, v in sorted(f.variables.items())}
        for f in (first.gridded, part.gridded)
    ]
    if units[0] != units[1]:
        one, other = (
            ", ".join(f"{name} ({unit})" if unit else name for name, unit in u.items()) for u in units
        )
        raise InputError(
            f"{first.where} has {one}, and {part.where} has {other}. Files that are read together need the "
            "same variables and units at every time: name the files, or the variables with "
            f"{setting('columns')}."
        )
    if first.gridded.columns != part.gridded.columns:
        raise InputError(f"{first.where} and {part.where} have different grids. Give files of one grid.")


def _guarded(source: Source, part: Part) -> Iterator[Rows]:
    rows = iter(part.rows)
    while True:
        with _reading(source):
            block = next(rows, None)
        if block is None:
            return
        yield block
