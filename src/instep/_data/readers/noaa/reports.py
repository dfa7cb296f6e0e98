"""What NOAA's hourly formats share: the four signals, their quality codes, and the part they make."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from instep._data.arrow_numpy import to_numpy
from instep._data.numbers import number_style, without_codes
from instep._data.options import ReadOptions
from instep._data.parts import Part, Rows, Stamps
from instep._data.sources.files import Source

COLUMNS = ["temperature", "dew_point", "pressure", "wind_speed"]
# The Integrated Surface Database's codes for suspect (2, 6) and erroneous (3, 7) values.
REJECTED = "2367"
# What the four signals hold, in tenths, when they are missing.
MISSING_TENTHS = np.array([9999, 9999, 99999, 9999])


@dataclass
class Reports:
    stations: pa.Array
    stamps: Stamps  # in UTC
    values: np.ndarray  # (reports, 4), NaN where missing
    flagged: np.ndarray  # the same shape
    position: Callable[[np.ndarray], np.ndarray]  # of these reports: (latitude, longitude), or NaN


def station_part(source: Source, chunks: Iterator[Reports], options: ReadOptions) -> Part:
    style = number_style(".", options)
    positions: dict[str, tuple[float, float]] = {}

    def rows() -> Iterator[Rows]:
        for reports in chunks:
            values = without_codes(reports.values, style)
            flagged = reports.flagged & ~np.isnan(values)
            stations = reports.stations.dictionary_encode()
            codes = to_numpy(stations.indices, null=0)
            for code, station in enumerate(stations.dictionary.to_pylist()):
                places = reports.position(np.flatnonzero(codes == code)[-50:])
                for north, east in places[(np.abs(places) <= (90, 180)).all(axis=1)][-1:].tolist():
                    positions[station] = (north, east)
            yield Rows(
                np.where(flagged, np.nan, values),
                replace(reports.stamps, zone="UTC", offsets=None, days_only=False),
                {"station": stations},
                Counter(values_flagged=int(flagged.sum())),
            )

    return Part(
        str(source), str(source), COLUMNS, rows(), "time", "station", resample="1h", positions=positions
    )


def from_tenths(tenths: np.ndarray) -> np.ndarray:
    return np.where(np.abs(tenths) == MISSING_TENTHS, np.nan, tenths / 10)
