"""What a user can say about how to read their data. Every field may be left to be found from the data."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

from instep._base.errors import InputError, suggest
from instep._base.spelling import setting
from instep._data.calendars.spellings import parse_period
from instep._data.names import plain

if TYPE_CHECKING:  # it loads NumPy, which parsing flags does without
    from instep._data.layout import Layout

CHOICES = {"date_order": ("dmy", "mdy", "ymd"), "decimal": (".", ","), "cache": ("auto", "always", "never")}
DEFAULT_MAX_GAP = 6
_KEPT_FLAGS = ("resample", "max_gap", "timezone", "missing_values", "encoding", "sheet")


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
                raise InputError(f"{setting(name)} cannot be {given!r}. {remedy}")
        if self.columns is not None and not (self.columns and len(set(self.columns)) == len(self.columns)):
            raise InputError(
                f"{setting('columns')} is {','.join(self.columns)!r}. Name one or more columns, once each."
            )
        if self.max_gap is not None and not (isinstance(self.max_gap, int) and self.max_gap >= 0):
            raise InputError(
                f"{setting('max_gap')} is {self.max_gap!r}. Give a whole number of rows, 0 or more."
            )
        if self.resample is not None:
            parse_period(self.resample)

    @property
    def layout(self) -> "Layout | None":
        """How training's rows were read, if these are new rows."""
        return None

    @property
    def asked_for(self) -> set[str]:
        """The plain names of the columns and inputs."""
        return set(map(plain, (*(self.columns or ()), *(self.inputs or ()))))

    def for_any_columns(self) -> "ReadOptions":
        """For a table that a reader or a graph will give other names to."""
        return replace(self, columns=None, inputs=None)

    def with_means(self, means: Iterable[float]) -> "ModelReadOptions":
        """For a trained model's input. `means` are training's, one for each of `columns`."""
        flags = {flag.name: getattr(self, flag.name) for flag in fields(ReadOptions)}
        return ModelReadOptions(**flags, means=tuple(map(float, means)))

    def kept_in(self, layout: "Layout") -> "Layout":
        """`layout` with those of these flags that hold for new rows too."""
        flags = {name: getattr(self, name) for name in _KEPT_FLAGS}
        flags["missing_values"] = self.missing_values and list(self.missing_values)
        return replace(layout, **flags)

    def under(self, layout: "Layout") -> "ModelReadOptions":
        """For new rows. The columns are always the layout's. In all else, these options win."""
        flags = {flag.name: getattr(self, flag.name) for flag in fields(ReadOptions)}
        said_none = [name for name in ("time_column", "series_column") if getattr(layout, name) == "none"]
        flags |= {name: getattr(layout, name) for name in (*_KEPT_FLAGS, *said_none) if flags[name] is None}
        flags |= {"columns": tuple(layout.columns), "inputs": tuple(layout.inputs) or None}
        means = self.means if isinstance(self, ModelReadOptions) else ()
        fillers = means or tuple(layout.fillers.get(name, 0.0) for name in layout.columns)
        return ModelReadOptions(**flags, means=fillers, trained=layout)


@dataclass(frozen=True)
class ModelReadOptions(ReadOptions):
    """A series that lacks a column gets `means`, so that it does not depend on those read with it."""

    means: tuple[float, ...] = ()
    trained: "Layout | None" = None

    @property
    def layout(self) -> "Layout | None":
        return self.trained
