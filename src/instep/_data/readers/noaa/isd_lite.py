"""ISD-Lite: a line of twelve whole numbers for each hour. Only the file's name gives the station."""

import re
from collections.abc import Iterator

import numpy as np

from instep._base.errors import InputError
from instep._data.arrow_numpy import from_numpy, from_texts
from instep._data.calendars.calendar import DAY, HOUR, civil_days
from instep._data.options import ReadOptions
from instep._data.parts import DATE, NO_TIME, Part, Stamps
from instep._data.readers.noaa import reports as noaa
from instep._data.sources.files import Source
from instep._data.tables.text import row_chunks

KIND = "noaa"
_SIGNALS = [4, 5, 6, 8]  # after year, month, day and hour; the wind's direction lies between
_MISSING = -9999
_LINE = rb"\d{4} \d\d \d\d \d\d(?:(?=[ -][ \d-]{4}\d)(?:.{6})){8}"


def recognises(source: Source) -> bool:
    first = source.head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe\r\n")
    loosely = _station(source) and re.match(rb"\s*\d{4}(\s+-?\d+){11}\s", first)
    return bool(loosely or re.match(_LINE + rb" *[\r\n]", first))


def parts(source: Source, options: ReadOptions) -> Iterator[Part]:
    yield noaa.station_part(source, _reports(source, options), options)


def _reports(source: Source, options: ReadOptions) -> Iterator[noaa.Reports]:
    first = 1
    for chunk in row_chunks(source, options.encoding):
        lines = chunk.rstrip(b"\x1a").splitlines()
        yield _parse(lines, first, source)
        first += len(lines)


def _parse(lines: list[bytes], first: int, source: Source) -> noaa.Reports:
    filled = [number for number, line in enumerate(lines) if line.strip()]
    numbers = np.empty((len(filled), 12), np.int64)

    def refusal(number: int) -> InputError:
        return InputError(
            f"{source}, line {first + number}: {lines[number].decode('latin-1')[:80]!r} is not "
            "ISD-Lite's year, month, day, hour and eight values. Correct it, or download the file again."
        )

    for row, number in enumerate(filled):
        try:
            numbers[row] = np.array(lines[number].split(), np.int64).reshape(12)
        except (ValueError, OverflowError):
            raise refusal(number) from None
    year, month, day, hour = numbers.T[:4]
    days = civil_days(np.clip(year, 0, 9999), np.clip(month, 0, 13), day)
    for row in np.flatnonzero((days == NO_TIME) | (hour < 0) | (hour > 24))[:1]:
        raise refusal(filled[row])
    tenths = numbers[:, _SIGNALS]
    return noaa.Reports(
        from_texts([_station(source) or source.plain_path.stem]).take(
            from_numpy(np.zeros(len(days), np.int8))
        ),
        Stamps({DATE: days * DAY + hour * HOUR}),
        np.where(tenths == _MISSING, np.nan, tenths / 10),
        np.zeros(tenths.shape, bool),
        lambda rows: np.empty((0, 2)),
    )


def _station(source: Source) -> str | None:
    found = re.match(r"(\w{6}-\d{5})-\d{4}", source.path.name)
    return found[1] if found else None
