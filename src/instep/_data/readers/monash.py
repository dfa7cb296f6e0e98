"""The Monash archive's .tsf: a line for each series, with its attributes and then its values."""

import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError
from instep._data.arrow_numpy import from_numpy, from_texts
from instep._data.calendars.calendar import DAY, SECOND, Calendar
from instep._data.calendars.spellings import parse_period
from instep._data.options import ReadOptions
from instep._data.parts import Part
from instep._data.readers.memory import arrow_part
from instep._data.sources.files import Source
from instep._data.tables.text import whole_text

KIND = "table"
_PERIODS = {
    "yearly": "1y", "quarterly": "1q", "monthly": "1mo", "weekly": "1w", "daily": "1d", "hourly": "1h",
    "half_hourly": "30min", "minutely": "1min", "seconds": "1s",
}  # fmt: skip
_START = re.compile(rb"(?i)(\xef\xbb\xbf)?(\s*#.*\n)*\s*@(relation|attribute|frequency)\b")


def recognises(source: Source) -> bool:
    return source.suffix == ".tsf" or bool(source.folder is None and _START.match(source.head))


def parts(source: Source, options: ReadOptions) -> Iterator[Part]:
    lines = _lines(source, options)
    attributes, frequency = _header(lines, source)
    facts: dict[str, list[str]] = {name: [] for name in attributes}
    series = []
    for number, line in lines:
        *cells, values = line.split(":")
        try:
            if len(cells) != len(attributes):
                raise ValueError(f"it has {len(cells)} attributes, and the header names {len(attributes)}")
            series.append(np.array(values.replace("?", "nan").split(","), float))
        except ValueError as error:
            raise InputError(f"{source}, line {number}: {str(error)[:200]}. Correct the line.") from error
        for name, cell in zip(attributes, cells, strict=True):
            facts[name].append(cell.strip())
    if not series:
        raise InputError(f"{source} has no series after @data. Check that it was written whole.")

    lengths = np.array(list(map(len, series)))
    owners = np.repeat(np.arange(len(series)), lengths)
    start = next((name for name, kind in attributes.items() if kind == "date"), None)
    key = next((name for name, own in facts.items() if name != start and len(set(own)) == len(own)), None)
    if key is None:
        facts["series"], key = [str(number + 1) for number in range(len(series))], "series"
    columns = {
        name: pa.DictionaryArray.from_arrays(from_numpy(owners.astype(np.int32)), from_texts(own))
        for name, own in facts.items()
        if name == key or name in (options.inputs or ())
    }
    if timed := start and frequency:
        rows = np.arange(len(owners)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        columns["time"] = _times(facts[str(start)], frequency, owners, rows, source)
    columns["value"] = from_numpy(np.concatenate(series))
    del series, owners
    options = replace(options, time_column="time" if timed else "none", series_column=key)
    part = arrow_part(pa.table(columns), str(source), source.stem, options)
    part.series_column = key
    part.ignored |= {name: "facts about a series" for name in facts if name not in columns and name != start}
    yield part


def _lines(source: Source, options: ReadOptions) -> Iterator[tuple[int, str]]:
    """A line may hold millions of values, so the limit on a table's lines does not apply."""
    for number, line in enumerate(whole_text(source, options.encoding).splitlines(), 1):
        if (line := line.strip()) and not line.startswith("#"):
            yield number, line


def _header(lines: Iterator[tuple[int, str]], source: Source) -> tuple[dict[str, str], str]:
    attributes: dict[str, str] = {}
    frequency = ""
    for number, line in lines:
        tag, *words = line.split()
        if tag.lower() == "@data":
            return attributes, frequency
        if not tag.startswith("@") or (tag.lower() == "@attribute" and len(words) != 2):
            raise InputError(
                f"{source}, line {number}: {line[:60]!r} is no line of a .tsf header. Correct it."
            )
        if tag.lower() == "@attribute":
            attributes[words[0]] = words[1].lower()
        elif tag.lower() == "@frequency":
            frequency = "_".join(words).lower()
    raise InputError(f"{source} has no @data line, so it is truncated or is not .tsf. Download it again.")


def _times(
    starts: list[str], frequency: str, owners: np.ndarray, rows: np.ndarray, source: Source
) -> pa.Array:
    try:
        seconds, months = parse_period(_PERIODS.get(frequency, frequency.replace("_", "")))
    except InputError:
        raise InputError(
            f"{source} has the unknown @frequency {frequency!r}. Give one such as 10_minutes."
        ) from None
    try:
        firsts = np.array([datetime.strptime(start, "%Y-%m-%d %H-%M-%S") for start in starts], "M8[us]")
    except ValueError as error:
        raise InputError(f"{source} has a start that is not a time: {error}. Correct it.") from error
    if months:  # the archive names a month by any of its days
        firsts = firsts.astype("M8[M]").astype("M8[us]")
    calendar = (
        Calendar("month", months, scale=None)
        if months
        else Calendar(step=round(seconds * SECOND), scale=None)
    )
    times = calendar.advance(firsts.view(np.int64)[owners], rows)
    if (times % DAY).any():
        return from_numpy(times, pa.timestamp("us"))
    return from_numpy((times // DAY).astype(np.int32), pa.date32())
