"""What a reader hands over: rows as the file has them, in any order, with NaN for what is missing."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from instep._data.calendars.years import REAL
from instep._data.field import Field
from instep._data.layout import Layout

NO_TIME = np.iinfo(np.int64).min
NUMBER = "number"
DATE = "date"


@dataclass
class Stamps:
    """The times of some rows, in each way that they can be read.

    The key is NUMBER for plain numbers, DATE for microseconds from 1970, or else each date order that fits.
    """

    readings: dict[str, np.ndarray]
    offsets: np.ndarray | None = None  # seconds ahead of UTC; with these or a zone, the readings are UTC
    zone: str | None = None
    days_only: bool = False
    clock_only: bool = False  # the numbers are seconds since midnight
    years: str = REAL  # or a climate model's
    seconds: float | None = None  # in 1 of the plain numbers, where the format says
    short_years: bool = False  # of two digits, taken for 1969 to 2068 until all have been seen
    example: str = ""  # a date whose readings differ
    misfits: dict[str, str] = field(default_factory=dict)  # a date that rules out each other order

    def take(self, rows: np.ndarray) -> None:
        self.readings = {order: times[rows] for order, times in self.readings.items()}
        self.offsets = None if self.offsets is None else self.offsets[rows]


@dataclass
class Rows:
    values: np.ndarray  # (rows, columns)
    stamps: Stamps | None = None
    labels: dict[str, pa.DictionaryArray] = field(default_factory=dict)  # columns that may name series
    repairs: Counter[str] = field(default_factory=Counter)  # counts, by the keys of `notes.REPAIRS`
    texts: dict[str, pa.DictionaryArray] = field(default_factory=dict)  # inputs, which are NaN in `values`


@dataclass
class Part:
    """One file, or one of whatever else makes a series unless a column names the series."""

    where: str  # for messages
    name: str  # as a series; a path, of which as much is kept as tells the parts apart
    columns: list[str]
    rows: Iterable[Rows]
    time_column: str | None = None
    series_column: str | None = None  # where the format fixes it
    whole: bool = True  # False for one of the pieces of a table
    numbered: bool = False  # its name says that it is a piece, as part-0 does
    blank: frozenset[str] = frozenset()  # columns that start with no values, so may not be numbers
    ignored: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    resample: str | None = None
    features: int = 1
    adjacency: np.ndarray | None = None
    nodes: np.ndarray | None = None  # the number that a graph file gives to each node here
    positions: dict[str, tuple[float, float]] = field(default_factory=dict)  # latitude, longitude
    guesses: Layout = field(default_factory=Layout)  # those made so far
    gridded: Field | None = None
    most_rows: int = 0  # of this part and all that follow, where the format says
    unnamed: bool = False  # an array, whose columns are known by their places
