"""Columns such as `month` or `hour` that only repeat a part of the time."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instep._base.errors import InputError
from instep._data.arrow_numpy import from_numpy, to_numpy
from instep._data.calendars.calendar import HOUR, SECOND
from instep._data.numbers import Style, parse_numbers
from instep._data.options import ReadOptions
from instep._data.parts import NO_TIME, NUMBER, Part
from instep._data.series.timeline import settle_times
from instep._data.tables.time_columns import TimeColumns, field_called

_SAMPLE_ROWS = 1000
# The time is often in UTC and its parts local, or the hour is named by its end.
_SHIFTS = sorted(range(-12 * HOUR, 14 * HOUR + 1, HOUR // 4), key=abs)
_FUNCTIONS = {"week": "iso_week", "doy": "day_of_year", "half": "quarter"}
_CYCLES = {"year": 100, "hour": 24}  # 24 may stand for 2024, and for midnight


def repeated_parts(
    cells: dict[str, pa.Array], kinds: dict[str, str], time: TimeColumns, options: ReadOptions
) -> set[str]:
    """The name alone does not show it: `mm` may be rainfall, and `sec` a duration."""
    fields = {name: word for name in cells if (word := field_called(name)) and name not in time.names}
    if not fields:
        return set()
    size = len(cells[time.names[0]])
    rows = from_numpy(np.arange(0, size, max(1, size // _SAMPLE_ROWS)))
    sample = {name: cells[name].take(rows) for name in (*time.names, *fields)}
    readings = _readings(sample, time, options)
    found = set()
    for name, word in fields.items():
        if kinds[name] == "number":
            numbers = parse_numbers(sample[name], Style())[0]
            if any(_equals_part(numbers, word, times) for times in readings):
                found.add(name)
    return found


def _readings(cells: dict[str, pa.Array], time: TimeColumns, options: ReadOptions) -> list[np.ndarray]:
    """Microseconds from 1970, in each way that the time can be read. A mere counter has none."""
    stamps = time.read(cells, Style(options.decimal), options.date_order)
    if NUMBER not in stamps.readings:
        return list(stamps.readings.values())
    numbers = stamps.readings[NUMBER]
    known = np.flatnonzero(~np.isnan(numbers) & (numbers != NO_TIME))
    times = np.full(len(numbers), NO_TIME)
    if stamps.clock_only:
        times[known] = np.rint(numbers[known] * SECOND)
    elif len(known):
        stamps.take(known)
        with suppress(InputError):  # reading the rows will say what is wrong
            timeline = settle_times([stamps], Part("", "", [], (), time.number), "", options)
            if timeline.calendar.scale is None:
                times[known] = timeline.times
    return [times]


def _equals_part(numbers: np.ndarray, word: str, times: np.ndarray) -> bool:
    known = ~np.isnan(numbers) & (times != NO_TIME)
    if not known.any() or (word == "hour" and numbers[known].max() > 24):
        return False
    cycle = _CYCLES.get(word, 10_000)
    numbers, times = np.floor(numbers[known]) % cycle, times[known]

    def equal(shift: int) -> np.ndarray:
        stamps = from_numpy(times + shift, pa.timestamp("us"))
        part = to_numpy(pc.call_function(_FUNCTIONS.get(word, word), [stamps]))
        return ((part + 1) // 2 if word == "half" else part % cycle) == numbers

    # No zone moves the seconds, and the minutes of an hourly series would fit some zone by chance.
    shifts = [0] if word in ("minute", "second") else _SHIFTS
    return any((equal(shift) | equal(shift + HOUR)).all() for shift in shifts)  # an hour more in summer
