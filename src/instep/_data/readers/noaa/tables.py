"""NOAA's global-hourly CSV files, and their successor GHCNh, which is pipe-separated or Parquet."""

import re
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instep._base.errors import InputError
from instep._data.arrow_numpy import from_numpy, to_numpy
from instep._data.calendars.calendar import from_serial_days
from instep._data.names import plain
from instep._data.numbers import MISSING, Style, evident_mark, parse_numbers, sample_cells
from instep._data.options import ReadOptions
from instep._data.parts import DATE, NO_TIME, Part, Stamps
from instep._data.readers import delimited, parquet
from instep._data.readers.noaa import reports as noaa
from instep._data.sources.files import Source
from instep._data.tables.cells import BadRow, Cells, cells_of
from instep._data.tables.text import wide_encoding
from instep._data.tables.time_columns import TimeColumns

KIND = "noaa"
_PACKED = ("tmp", "dew", "slp", "wnd")
_GHCNH = ("temperature", "dew_point_temperature", "sea_level_pressure", "wind_speed")
_FIELDS = ("year", "month", "day", "hour", "minute")
_NEEDED = {"station", "station_id", "date", "latitude", "longitude", *_FIELDS, *_PACKED, *_GHCNH}
_NEEDED |= {f"{name}_{code}_code" for name in _GHCNH for code in ("quality", "source")}
_GHCNH_MISSING = (999, 999, 9999, 999)  # and beyond: no weather comes near
# GHCNh's own checks are letters, which its first version wrote in both cases.
_FAILED_CHECK = "[a-zDEFHKLNSTVW]"
# It also keeps each source's own codes. C and U are checks too, but in ISD's sources mark a good value.
_FROM_ISD = "31[345]|322|335|34[346]"
_REJECTED_BY_SOURCE = {"22[0-3]|34[78]": "[235CU]", "345": "[13CU]", _FROM_ISD: f"[{noaa.REJECTED}]"}
_REJECTED_BY_OTHERS = f"[{noaa.REJECTED}CU]"


def recognises(source: Source) -> bool:
    if source.head.startswith(parquet.MAGIC):
        return _is_header(parquet.open_file(source).schema_arrow.names)
    head = source.head.decode(wide_encoding(source.head) or "ascii", errors="ignore")
    return any(_is_header(re.findall(r"\w[\w -]*", line)) for line in head.splitlines())


def _is_header(cells: list[str]) -> bool:
    names = set(map(plain, cells))
    if names.isdisjoint({"station", "station_id"}):
        return False
    return {"date", "report_type", "tmp"} <= names or {"temperature", "temperature_quality_code"} <= names


def parts(source: Source, options: ReadOptions) -> Iterator[Part]:
    yield noaa.station_part(source, _reports(source, options), options)


def _reports(source: Source, options: ReadOptions) -> Iterator[noaa.Reports]:
    chunks: Iterator[Cells]
    if source.head.startswith(parquet.MAGIC):
        names = [name for name in parquet.open_file(source).schema_arrow.names if plain(name) in _NEEDED]
        row, chunks = 1, map(cells_of, parquet.batches(source, names))
    else:
        table = delimited.open_table(source, options, only=_NEEDED)
        row = table.first_row
        chunks = chain([table.head], (table.parse(chunk, list(table.head))[0] for chunk in table.rest))
    try:
        for cells in chunks:
            yield _parse({plain(name): column for name, column in cells.items()}, source, options)
            row += len(next(iter(cells.values())))
    except BadRow as bad:
        raise bad.placed(source, row) from None


def _parse(cells: Cells, source: Source, options: ReadOptions) -> noaa.Reports:
    stations = cells["station" if "station" in cells else "station_id"].cast(pa.string())
    # Blank rows, a spreadsheet's totals, and the header again where files were joined.
    kept = np.flatnonzero(
        ~to_numpy(pc.match_substring_regex(stations, r"(?i)^\s*(station([_ ]id)?|totals?)?\s*$"), null=True)
    )
    if len(kept) < len(stations):
        stations = stations.take(from_numpy(kept))
        cells = {name: column.take(from_numpy(kept)) for name, column in cells.items()}

    def refuse(rows: np.ndarray, name: str, what: str) -> None:
        for row in rows[:1].tolist():
            cell = cells[name][row].as_py()
            raise BadRow(
                int(kept[row]), f"{cell!r} in column {name.upper()} is not {what}. Download the file again."
            )

    if "date" not in cells and not {*_FIELDS} <= {*cells}:
        raise InputError(
            f"{source} has no DATE column, nor Year, Month, Day, Hour and Minute. Download it with them."
        )
    time = (
        TimeColumns(["date"])
        if "date" in cells
        else TimeColumns([*_FIELDS[:3]], units={f: f for f in _FIELDS[3:]})
    )
    stamps = time.read(cells, Style(), options.date_order)
    for times in list(stamps.readings.values())[:1]:
        if "date" in cells and len(times) and (times == NO_TIME).all():
            days = _numbers(cells["date"].cast(pa.string()))[0]
            if ((days > 0) & (days < 80_000)).all():
                stamps = Stamps({DATE: (times := from_serial_days(days))})
        refuse(np.flatnonzero(times == NO_TIME), time.names[0], "part of a time")

    values, flagged = np.full((len(kept), 4), np.nan), np.zeros((len(kept), 4), bool)
    if "tmp" in cells:
        for place, name in enumerate(_PACKED):
            if name in cells:
                # WND is direction, quality, type, speed, quality. The others are value, quality.
                encoded = cells[name].cast(pa.string()).dictionary_encode()
                texts = [*encoded.dictionary.to_pylist(), ""]
                found = [
                    re.fullmatch(r"(?:\d{3},\w,\w,)?([+-]?\d{4,5}),(\w)", text.strip()) for text in texts
                ]
                codes = to_numpy(encoded.indices, null=len(texts) - 1)
                bad = np.array(
                    [not match and bool(text.strip()) for match, text in zip(found, texts, strict=True)]
                )
                refuse(np.flatnonzero(bad[codes]), name, "a value and its quality, such as +0123,1")
                values[:, place] = np.array([float(match[1]) if match else np.nan for match in found])[codes]
                flagged[:, place] = np.array([bool(match and match[2] in noaa.REJECTED) for match in found])[
                    codes
                ]
        values = noaa.from_tenths(values)
        stations = pc.replace_substring_regex(pc.utf8_lpad(stations, 11, "0"), r"^(\w{6})(\d{5})$", r"\1-\2")
    for place, name in enumerate(_GHCNH):
        if name in cells:
            values[:, place], bad = _numbers(cells[name])
            refuse(bad, name, "a number")
            values[np.abs(values[:, place]) >= _GHCNH_MISSING[place], place] = np.nan
            flagged[:, place] = _failed(cells, name, len(kept))

    def position(rows: np.ndarray) -> np.ndarray:
        if not {"latitude", "longitude"} <= {*cells}:
            return np.empty((0, 2))
        columns = (cells[name].take(from_numpy(rows)) for name in ("latitude", "longitude"))
        return np.column_stack([_numbers(column)[0] for column in columns])

    return noaa.Reports(stations, stamps, values, flagged, position)


def _numbers(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """A spreadsheet may have saved the file again, with its own decimal mark."""
    sample = sample_cells(column, MISSING) if pa.types.is_string(column.type) else []
    return parse_numbers(column, Style(evident_mark(sample) or "."))


def _failed(cells: Cells, signal: str, rows: int) -> np.ndarray:
    def matching(kind: str, pattern: str) -> np.ndarray:
        if (column := cells.get(f"{signal}_{kind}_code")) is None:
            return np.zeros(rows, bool)
        return to_numpy(pc.match_substring_regex(column.cast(pa.string()), pattern), null=False)

    rejected = matching("quality", _REJECTED_BY_OTHERS)
    for sources, codes in _REJECTED_BY_SOURCE.items():
        rejected = np.where(matching("source", rf"^\s*({sources})\b"), matching("quality", codes), rejected)
    return (rejected | matching("quality", _FAILED_CHECK)) & ~matching(
        "quality", r"^\s*(?i:null|nan?|none)\s*$"
    )
