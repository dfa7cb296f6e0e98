"""Find the time among a dataset's variables, and read it in any of the CF calendars."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from instep._base.errors import InputError, listing
from instep._base.extras import require
from instep._base.spelling import setting
from instep._data.calendars.calendar import DAY, HOUR, SECOND
from instep._data.calendars.spellings import parse_period
from instep._data.calendars.years import REAL, first_day, month_length, year_length
from instep._data.names import require_names
from instep._data.parts import DATE, NO_TIME, NUMBER, Stamps

ZONE = "time_zone"  # an attribute, for times that are held in UTC
_YEARS = {"gregorian": REAL, "proleptic_gregorian": REAL, "365_day": "noleap", "366_day": "all_leap"}
_NAME = re.compile(r"(?i)t|.*times?|time_.*|dates?|days?|months?|years?|steps?|dim_0")
_EPOCH = "microseconds since 1970-01-01"


def find_time(data: Any, named: str | None, bounds: set[str], where: str) -> str:
    """The name of a variable, or of a dimension that has none."""
    if named not in (None, "none"):
        names = [str(name) for name in {**data.sizes, **data.variables}]
        return require_names([str(named)], names, "for the time", where)[0]
    dated = [name for name, variable in data.variables.items() if name not in bounds and _is_dated(variable)]
    # A forecast's values belong to the time for which they are valid, not to that of its start.
    dated.sort(
        key=lambda name: (
            data[name].size == 1,
            data[name].attrs.get("standard_name") != "time" and name != "valid_time",
            name not in data.dims,
            name not in data.coords,
        )
    )
    marked = [dim for dim in data.dims if data[dim].attrs.get("axis") == "T" or _NAME.fullmatch(str(dim))]
    if dated and (data[dated[0]].ndim or not marked):
        return str(dated[0])
    if marked or (named == "none" and data.dims):
        return str([*marked, *data.dims][0])
    has = f"Its dimensions are {listing(data.dims)}. Name one with {setting('time_column')}"
    if not data.dims or all(str(dim).startswith("phony_dim") for dim in data.dims):
        has = (
            "If it has groups, or is HDF5 with no named dimensions, open it in Python and pass what it holds"
        )
    raise InputError(f"{where} has no time axis. {has}.")


def read_times(variable: Any, where: str) -> Stamps:
    """In the variable's shape, with NO_TIME or NaN where it has none."""
    values = np.asarray(variable.values)
    if values.dtype.kind == "M":
        return Stamps({DATE: values.astype("M8[us]").view(np.int64)}, zone=variable.attrs.get(ZONE))
    if values.dtype.kind == "m":
        return Stamps({NUMBER: values / np.timedelta64(1, "s")})
    if values.dtype.kind in "iuf" and not _is_dated(variable):
        # The decimals that were meant: float32's 0.1 is 0.10000000149.
        numbers = values.astype(str).astype(float) if values.dtype == np.float32 else values
        return Stamps(
            {NUMBER: numbers.astype(np.int64) if numbers.dtype.kind != "f" else numbers},
            seconds=_seconds_in(variable),
        )
    cftime = require("cftime", extra="netcdf", purpose=f"Reading the times of {where}")
    try:
        if values.dtype.kind in "iuf":
            calendar = str(variable.attrs.get("calendar") or REAL).lower()
            times = _counted(values, str(variable.attrs["units"]), calendar, cftime)
        elif hasattr(values.flat[0], "calendar"):
            calendar = values.flat[0].calendar
            times = np.asarray(cftime.date2num(values, _EPOCH, calendar), np.int64)
        else:
            calendar, times = (
                REAL,
                np.char.replace(values.astype(str), "_", "T").astype("M8[us]").view(np.int64),
            )
    except (ValueError, TypeError, OverflowError, IndexError) as error:
        raise InputError(
            f"{where} has times that cannot be read ({error}). Correct their units and calendar, or pass "
            f"{setting('time_column', 'none')} to take the rows in their order."
        ) from error
    return Stamps({DATE: times}, years=_YEARS.get(calendar, calendar))


def _seconds_in(variable: Any) -> float | None:
    with suppress(InputError):
        seconds, months = parse_period(str(variable.attrs.get("units")))
        return seconds or months * year_length() / 12 * 86400
    return None


def _is_dated(variable: Any) -> bool:
    if variable.dtype.kind in "OSU" and variable.size:
        first = variable[(0,) * variable.ndim].values.item()
        return hasattr(first, "calendar") or bool(
            variable.ndim and re.match(r"(b')?\d{4}-\d\d-\d\d", str(first))
        )
    return variable.dtype.kind == "M" or " since " in str(variable.attrs.get("units")).lower()


def _counted(numbers: np.ndarray, units: str, calendar: str, cftime: Any) -> np.ndarray:
    """cftime gives the origin and the unit. The rest is arithmetic, which spares an object for each time."""
    unit, _, origin = units.strip().partition(" ")
    absent = ~np.isfinite(numbers) | (numbers == NO_TIME)  # as xarray writes NaT
    numbers = np.where(absent, 0, numbers)
    if months := {"month": 1, "year": 12}.get(unit.lower().removesuffix("s")):
        years = _YEARS.get(calendar, calendar)
        start = cftime.num2date(0, f"days {origin}", calendar)
        whole, part = np.divmod(numbers.astype(float) * months + 1e-4, 1)
        month = whole.astype(np.int64) + (start.year - 1970) * 12 + start.month - 1
        length = month_length(month, years)
        times = (first_day(month, years) + np.minimum(start.day, length) - 1) * DAY
        return np.where(absent, NO_TIME, times + np.rint(part * length * 2).astype(np.int64) * (DAY // 2))
    if unit.lower().startswith("nanosecond"):
        numbers, unit = numbers // 1000, "microseconds"
    zero, one = map(
        int, cftime.date2num(cftime.num2date([0, 1], f"{unit} {origin}", calendar), _EPOCH, calendar)
    )
    if np.abs(numbers.astype(float)).max(initial=0) * (one - zero) > 2**62:
        raise OverflowError(f"{numbers.max()} {units} is too late")
    if numbers.dtype.kind != "f":
        return np.where(absent, NO_TIME, zero + numbers.astype(np.int64) * (one - zero))
    # An hour is no exact fraction of a day: take the roundest times that the floats cannot tell from theirs.
    exact, doubt = numbers.astype(float) * (one - zero), np.spacing(np.abs(numbers)) * float(one - zero) + 1
    for grain in (HOUR, 60 * SECOND, SECOND, 1000, 1):
        rounded = np.rint(exact / grain)
        if (np.abs(rounded * grain - exact) <= doubt).all():
            break
    return np.where(absent, NO_TIME, zero + rounded.astype(np.int64) * grain)
