"""What a user can say about how to read their data. Every field may be left to be found from the data."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

from instep._base.errors import InputError, suggest

if TYPE_CHECKING:
    from instep._data.layout import Layout

CHOICES = {"date_order": ("dmy", "mdy", "ymd"), "decimal": (".", ","), "cache": ("auto", "always", "never")}
DEFAULT_MAX_GAP = 6

_SECONDS = {
    "us": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "t": 60,
    "h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400, "w": 604800, "week": 604800,
}  # fmt: skip
_MONTHS = {"mo": 1, "month": 1, "q": 3, "quarter": 3, "y": 12, "year": 12}


@dataclass(frozen=True)
class ReadOptions:
    """The data flags, by their names. docs/data.md describes each."""

    time_column: str | None = None
    series_column: str | None = None
    columns: tuple[str, ...] | None = None
    graph: str | None = None
    resample: str | None = None
    max_gap: int | None = None
    timezone: str | None = None
    date_order: str | None = None
    decimal: str | None = None
    missing_values: tuple[str, ...] | None = None
    encoding: str | None = None
    sheet: str | None = None
    cache: str | None = None
    inputs: tuple[str, ...] | None = None  # read beside the signals, whatever they hold; they have no flag

    def __post_init__(self) -> None:
        for name in ("columns", "missing_values", "inputs"):
            given = getattr(self, name)
            if given is not None:
                words = given.split(",") if isinstance(given, str) else given
                object.__setattr__(self, name, tuple(str(word).strip() for word in words))
        if self.graph is not None:
            object.__setattr__(self, "graph", os.fspath(self.graph))
        for name, choices in CHOICES.items():
            given = getattr(self, name)
            if given is not None and given not in choices:
                remedy = suggest(str(given), choices)
                raise InputError(f"--{name.replace('_', '-')} cannot be {given!r}. {remedy}")
        if self.columns is not None and not (self.columns and len(set(self.columns)) == len(self.columns)):
            raise InputError(f"--columns is {','.join(self.columns)!r}. Name one or more columns, once each.")
        if self.max_gap is not None and not (isinstance(self.max_gap, int) and self.max_gap >= 0):
            raise InputError(f"--max-gap is {self.max_gap!r}. Give a whole number of rows, 0 or more.")
        if self.resample is not None:
            parse_period(self.resample)

    @property
    def layout(self) -> "Layout | None":
        """How training's rows were read, if these are new rows."""
        return None

    def for_any_columns(self) -> "ReadOptions":
        """For a table that a reader or a graph will give other names to."""
        return replace(self, columns=None, inputs=None)

    def with_means(self, means: Iterable[float]) -> "ModelReadOptions":
        """For a trained model's input. `means` are training's, one for each of `columns`."""
        flags = {flag.name: getattr(self, flag.name) for flag in fields(ReadOptions)}
        return ModelReadOptions(**flags, means=tuple(map(float, means)))


@dataclass(frozen=True)
class ModelReadOptions(ReadOptions):
    """A series that lacks a column gets `means`, so that it does not depend on those read with it."""

    means: tuple[float, ...] = ()
    trained: "Layout | None" = None

    @property
    def layout(self) -> "Layout | None":
        return self.trained


def parse_period(text: str) -> tuple[float, int]:
    """A period such as "15min" or "3mo", as (seconds, 0) or (0, months)."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)?\s*([a-z]+)", str(text).strip().lower())
    if match and str(text).strip()[-2:] != "MS":  # pandas' month start, not milliseconds
        count = float(match[1] or 1)
        for unit in (match[2], match[2].removesuffix("s") if len(match[2]) > 2 else ""):
            if unit in _SECONDS and 1e-6 <= count * _SECONDS[unit] <= 1e10:
                return count * _SECONDS[unit], 0
            if unit in _MONTHS and count.is_integer() and 1 <= count <= 1200:
                return 0, int(count) * _MONTHS[unit]
    raise InputError(f"--resample cannot be {text!r}. Give a period such as 20ms, 30s, 15min, 1h, 1d or 1mo.")
