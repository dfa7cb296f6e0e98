"""Where the data's rows lie in the table, with absent rows before, between and after them.

So a short series or a gap is a mask in an ordinary window. With no padding, the table's rows are the data's.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from instep._data.calendars.calendar import Calendar
from instep._data.dataset import Dataset


@dataclass(frozen=True, eq=False)
class Padding:
    """Each array has an entry for each of the data's gap-free segments."""

    series: np.ndarray
    starts: np.ndarray  # in the table
    sizes: np.ndarray
    sources: np.ndarray  # each one's first row in the data
    before: np.ndarray  # absent rows that lead up to it; 0 where a window reaches the segment before
    first_times: np.ndarray
    calendar: Calendar
    rows: int

    @classmethod
    def of(cls, dataset: Dataset, before: int = 0, after: int = 0) -> "Padding":
        series, sources, stops = (dataset.segments[name] for name in ("series", "start", "stop"))
        sizes = stops - sources
        gaps = np.full(len(series) - 1, before + after)
        joined = np.zeros(len(gaps), bool)
        if before + after and len(within := np.flatnonzero(series[1:] == series[:-1])):
            steps = dataset.calendar.steps_between(
                dataset.times(stops[within] - 1), dataset.first_times[within + 1]
            )
            joined[within] = steps - 1 < gaps[within]
            gaps[within] = np.clip(steps - 1, 0, gaps[within])
        starts = sources + before + np.append(0, np.cumsum(gaps))
        leading = before * np.append(True, ~joined)
        rows = int(starts[-1] + sizes[-1] + after)
        return cls(series, starts, sizes, sources, leading, dataset.first_times, dataset.calendar, rows)

    def places(self, data_rows: np.ndarray) -> np.ndarray:
        segment = np.searchsorted(self.sources, data_rows, side="right") - 1
        return data_rows - self.sources[segment] + self.starts[segment]

    def segment(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._beginnings, rows, side="right") - 1

    @cached_property
    def _beginnings(self) -> np.ndarray:
        return self.starts - self.before

    def data_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The data's latest row for each of these (or else its first), and whether it is that very row."""
        segment = self.segment(rows)
        within = rows - self.starts[segment]
        nearest = np.clip(within, 0, self.sizes[segment] - 1)
        return self.sources[segment] + nearest, nearest == within

    def times(self, rows: np.ndarray) -> np.ndarray:
        segment = self.segment(rows)
        return self.calendar.advance(self.first_times[segment], rows - self.starts[segment])

    def days(self, rows: np.ndarray) -> np.ndarray:
        """From 1970, on the local clock. Zeros where the rows have no dates."""
        if not self.calendar.has_dates:
            return np.zeros(rows.shape)
        return self.calendar.civil(self.times(rows.ravel())).astype(np.int64).reshape(rows.shape) / 86_400e6
