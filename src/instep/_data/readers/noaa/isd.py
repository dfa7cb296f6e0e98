"""NOAA's Integrated Surface Database in its fixed-width form: one report a line."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from instep._base.errors import InputError
from instep._data.arrow_numpy import from_numpy
from instep._data.calendars.calendar import DAY, SECOND, civil_days
from instep._data.limits import MAX_LINE_BYTES
from instep._data.options import ReadOptions
from instep._data.parts import DATE, NO_TIME, Part, Stamps
from instep._data.readers.noaa import reports as noaa
from instep._data.sources.files import Source
from instep._data.tables.text import decoded, utf8_blocks

KIND = "noaa"
_MANDATORY = 105  # characters; what follows them varies
# First and last positions, from 1 as NOAA's document counts them. A quality code follows each signal.
_SIGNALS = ((88, 92), (94, 98), (100, 104), (66, 69))


def recognises(source: Source) -> bool:
    by_content = re.match(rb"(\xef\xbb\xbf)?\s*\d{4}\w{11}\d{12}.[+-]\d{5}[+-]\d{6}", source.head)
    return bool(by_content or re.fullmatch(r"\w{6}-\d{5}-\d{4}", source.plain_path.name))


def parts(source: Source, options: ReadOptions) -> Iterator[Part]:
    yield noaa.station_part(source, _reports(source), options)


def _reports(source: Source) -> Iterator[noaa.Reports]:
    rest, line = b"", 1
    for block in utf8_blocks(source, None):
        if b"\n" not in block and b"\r" in block[:-1]:
            block = block.replace(b"\r", b"\n")
        content, _, rest = (rest + block).rpartition(b"\n")
        if len(rest) > MAX_LINE_BYTES:
            raise InputError(f"{source}, line {line}: it never ends, so this is not an ISD file.")
        if content:
            yield _parse(content + b"\n", source, line)
            line += content.count(b"\n") + 1
    if rest:
        yield _parse(rest + b"\n", source, line)


def _parse(content: bytes, source: Source, first_line: int) -> noaa.Reports:
    if not content.isascii():  # positions count characters, not bytes
        content = decoded(content).encode("ascii", errors="replace")
    data = np.frombuffer(content + bytes(_MANDATORY), np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    starts = np.append(0, ends[:-1] + 1)
    for line in np.flatnonzero(ends - starts < _MANDATORY):
        if text := content[starts[line] : ends[line]].strip(b" \t\r\x1a"):
            raise InputError(
                f"{source}, line {first_line + line}: it has {len(text)} characters, and an ISD report has "
                f"at least {_MANDATORY}. The file is truncated or is not ISD: download it again."
            )
    lines = np.flatnonzero(ends - starts >= _MANDATORY)
    records = sliding_window_view(data, _MANDATORY)[starts[lines]]

    def check(good: np.ndarray, first: int, last: int, what: str) -> None:
        for row in np.flatnonzero(~good)[:1]:
            raise InputError(
                f"{source}, line {first_line + lines[row]}: positions {first} to {last} hold "
                f"{records[row, first - 1 : last].tobytes().decode('latin-1')!r}, which is not {what}. "
                "Correct the line, or download the file again."
            )

    def number(first: int, last: int) -> np.ndarray:
        digits = records[:, first - 1 : last].astype(np.int64) - ord("0")
        negative = records[:, first - 1] == ord("-")
        digits[negative | (records[:, first - 1] == ord("+")), 0] = 0
        check(((digits >= 0) & (digits <= 9)).all(axis=1), first, last, "a number")
        return np.where(negative, -1, 1) * (digits @ 10 ** np.arange(last - first, -1, -1))

    days, hour, minute = (
        civil_days(number(16, 19), number(20, 21), number(22, 23)),
        number(24, 25),
        number(26, 27),
    )
    check(
        (days != NO_TIME) & (hour >= 0) & (hour <= 24) & (minute >= 0) & (minute < 60),
        16,
        27,
        "a date and time",
    )
    check(((records[:, 4:15] >= ord("0")) & (records[:, 4:15] <= ord("z"))).all(axis=1), 5, 15, "a station")
    names = np.ascontiguousarray(np.insert(records[:, 4:15], 6, ord("-"), axis=1))
    offsets = from_numpy(np.arange(len(names) + 1, dtype=np.int32) * 12).buffers()[1]
    places = np.column_stack([number(29, 34), number(35, 41)]) / 1000
    return noaa.Reports(
        pa.Array.from_buffers(pa.string(), len(names), [None, offsets, pa.py_buffer(names)]),
        Stamps({DATE: days * DAY + (hour * 60 + minute) * 60 * SECOND}),
        noaa.from_tenths(np.column_stack([number(*signal) for signal in _SIGNALS])),
        np.isin(records[:, [last for _, last in _SIGNALS]], list(noaa.REJECTED.encode())),
        places.__getitem__,
    )
