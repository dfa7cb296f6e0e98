"""Between UTC and a zone's clocks, in microseconds. Older pyarrow knows zones by name, but not as offsets."""

from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instep._data.arrow_numpy import from_numpy, to_numpy
from instep._data.calendars.spellings import zone_named


def to_wall(times: np.ndarray, zone: str) -> np.ndarray:
    if (ahead := _fixed_offset(zone)) is not None:
        return times + ahead
    return to_numpy(pc.local_timestamp(from_numpy(times, pa.timestamp("us", zone))).view(pa.int64()))


def to_utc(wall: np.ndarray, zone: str, ambiguous: str = "earliest") -> np.ndarray:
    """`ambiguous` chooses in the hour that autumn repeats: "earliest" or "latest"."""
    if (ahead := _fixed_offset(zone)) is not None:
        return wall - ahead
    local = from_numpy(wall, pa.timestamp("us"))
    return to_numpy(
        pc.assume_timezone(local, zone, ambiguous=ambiguous, nonexistent="latest").view(pa.int64())
    )


def _fixed_offset(zone: str) -> int | None:
    offset = zone_named(zone).utcoffset(None)
    return None if offset is None else offset // timedelta(microseconds=1)
