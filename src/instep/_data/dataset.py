"""Regular, finite series, end to end in one array."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from instep._base.errors import InputError, listing
from instep._base.files import read_json, replacing, write_json
from instep._base.row_blocks import row_blocks
from instep._data.calendars.calendar import Calendar
from instep._data.field import Field
from instep._data.layout import Layout
from instep._data.names import find_name, taken

FORMAT = 2  # 1 had no layout
_DESCRIPTION_FORMAT = 1
_ARRAYS = ("values", "observed", "segments", "first_times", "adjacency")


def make_segments(series: Any, start: Any, stop: Any) -> np.recarray:
    arrays = [np.asarray(part, np.int64) for part in (series, start, stop)]
    return np.rec.fromarrays(arrays, dtype=[(name, np.int64) for name in ("series", "start", "stop")])


def spans(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of `counts` numbers from each of `firsts`, end to end."""
    return np.arange(counts.sum()) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """What `read` returns. The arrays may be read-only memory maps."""

    values: np.ndarray  # (rows, columns) float64
    observed: np.ndarray | None  # False where a value was filled
    columns: list[str]
    series: list[str]
    segments: np.recarray  # gap-free stretches, in row order: series (its number), start, stop
    first_times: np.ndarray  # of each segment
    calendar: Calendar
    kind: str = "table"
    source: str = "the data"  # for messages
    time_column: str | None = None
    series_column: str | None = None
    series_keys: dict[str, list[Any]] = field(default_factory=dict)  # by column, each series' label
    adjacency: np.ndarray | None = None
    features: int = 1
    ignored: dict[str, str] = field(default_factory=dict)  # what was left out, and why
    repairs: dict[str, int] = field(default_factory=dict)  # what was filled, dropped or merged
    notes: list[str] = field(default_factory=list)  # the same in sentences
    layout: Layout = field(default_factory=Layout)
    empty_tail: int = (
        0  # the steps at the end of every series that had a time and no values, and were left out
    )
    field: Field | None = None  # of gridded and station data: where each column lies
    is_share: bool = False  # the other ranks hold the other series

    def __repr__(self) -> str:
        return f"<Dataset: {len(self.series)} series, {len(self.values)} rows, {len(self.columns)} columns>"

    @property
    def step_seconds(self) -> float | None:
        return self.calendar.step_seconds

    @property
    def season(self) -> int | None:
        return self.calendar.season

    def expand(self, names: Sequence[str]) -> Sequence[str]:
        """In a field, a variable's name stands for its cells."""
        return self.field.expand(names, self.columns) if self.field else names

    @property
    def category_places(self) -> list[int]:
        return [place for place, name in enumerate(self.columns) if name in self.layout.categories]

    def series_bounds(self) -> np.ndarray:
        """Series i has the rows from bounds[i] up to bounds[i + 1]."""
        return self._bounds

    @cached_property
    def _bounds(self) -> np.ndarray:
        bounds = np.append(
            self.segments.start[np.diff(self.segments.series, prepend=-1) > 0], len(self.values)
        )
        bounds.flags.writeable = False
        return bounds

    def by_series(self, measure: Callable[..., np.ndarray], *rows: np.ndarray) -> np.ndarray:
        """`measure(some, *their rows)` gives an entry for each of some series. These are joined for all."""
        return np.concatenate([measure(*block) for block in self.blocks(*rows)])

    def blocks(self, *rows: np.ndarray) -> Iterator[tuple[Any, ...]]:
        """Views of whole series, a few at a time, so that no temporary grows with their number.

        Each of `rows` has row numbers for each series. Those of a view come with it, counted from its start.
        """
        bounds, segments = self.series_bounds(), self.segments
        cuts = bounds.searchsorted([block.start for block in row_blocks(0, *self.values.shape)])
        cuts = np.unique(np.append(cuts, len(self.series)))
        edges = zip(cuts.tolist(), np.searchsorted(segments.series, cuts).tolist(), strict=True)
        for (first, low), (last, high) in pairwise(edges):
            start, stop, own = bounds[first], bounds[last], segments[low:high]
            some = replace(
                self,
                values=self.values[start:stop],
                observed=None if self.observed is None else self.observed[start:stop],
                series=self.series[first:last],
                series_keys={},
                segments=make_segments(own["series"] - first, own["start"] - start, own["stop"] - start),
                first_times=self.first_times[low:high],
            )
            yield some, *(numbers[first:last] - start for numbers in rows)

    def times(self, rows: Any) -> np.ndarray:
        rows = np.asarray(rows, np.int64)
        segment = np.searchsorted(self.segments.start, rows, side="right") - 1
        return self.calendar.advance(self.first_times[segment], rows - self.segments.start[segment])

    def series_of(self, rows: Any) -> Any:
        return np.searchsorted(self.series_bounds(), rows, side="right") - 1

    def time_labels(self, row_numbers: Any) -> list[str]:
        return self.calendar.labels(self.times(row_numbers))

    def describe(self) -> dict[str, Any]:
        """What `instep inspect` prints as JSON. The figures leave out filled values."""
        rows, width = self.values.shape
        total, count = np.zeros(width), np.zeros(width, np.int64)
        low, high = np.full(width, np.inf), np.full(width, -np.inf)
        for block in row_blocks(0, rows, width):
            values = self.values[block]
            seen = np.ones(values.shape, bool) if self.observed is None else self.observed[block]
            total += values.sum(axis=0, where=seen)
            count += seen.sum(axis=0)
            low = np.minimum(low, values.min(axis=0, where=seen, initial=np.inf))
            high = np.maximum(high, values.max(axis=0, where=seen, initial=-np.inf))
        span = np.array([self.first_times.min(), self.times(self.segments.stop - 1).max()])
        start, end = self.calendar.labels(span)
        nodes = 0 if self.adjacency is None else len(self.adjacency)
        edges = 0 if self.adjacency is None else int(np.count_nonzero(np.triu(self.adjacency, 1)))

        def by_column(figures: np.ndarray) -> dict[str, Any]:
            return dict(zip(self.columns, figures.tolist(), strict=True))

        return {
            "format": _DESCRIPTION_FORMAT,
            "kind": self.kind,
            "series": len(self.series),
            "series_names": self.series,
            "segments": len(self.segments),
            "rows": rows,
            "columns": self.columns,
            "time_column": self.time_column,
            "series_column": self.series_column,
            "step": self.calendar.describe(),
            "step_seconds": self.step_seconds,
            "start": start,
            "end": end,
            "missing": int(rows * width - count.sum()),
            "missing_by_column": by_column(rows - count),
            "ignored": self.ignored,
            "repairs": self.repairs,
            "notes": self.notes,
            "graph": {"nodes": nodes, "edges": edges} if nodes else None,
            "mean": by_column(total / np.maximum(count, 1)),
            "min": by_column(low),
            "max": by_column(high),
        }

    def fingerprint(self) -> str:
        """Equal for data that trains alike, whatever file or format it came from."""
        digest = hashlib.sha256(repr((self.columns, self.values.shape)).encode())
        for array in (self.segments, self.adjacency):
            digest.update(b"" if array is None else array.tobytes())
        for block in row_blocks(0, *self.values.shape):
            digest.update(np.ascontiguousarray(self.values[block]).data)
            if self.observed is not None:
                digest.update(np.packbits(self.observed[block]).data)
        return digest.hexdigest()[:32]

    def with_columns(self, names: Sequence[str]) -> "Dataset":
        """These columns, in this order and spelled this way."""
        if list(names) == self.columns:
            return self
        exact = {name: place for place, name in enumerate(self.columns)}
        places = [exact[name] if name in exact else find_name(name, self.columns) for name in names]
        if absent := [name for name, place in zip(names, places, strict=True) if place is None]:
            why = [
                f"{name} (left out: {self.ignored[name]})" if name in self.ignored else name
                for name in absent
            ]
            raise InputError(
                f"{self.source} lacks the column{'s' * (len(absent) > 1)} {listing(why)}. "
                f"It has {listing(self.columns)}. Give data with all of {listing(names)}."
            )
        return replace(self._take_columns(np.array(places)), columns=list(names))

    def reshaped(
        self, *, first_rows: int | None = None, last_rows: int | None = None, repeat_columns: int = 1
    ) -> "Dataset":
        """At most so many of the first or last rows of each series, and each column repeated."""
        dataset, bounds, rows = self, self.series_bounds(), len(self.values)
        if first_rows or last_rows:
            starts = np.maximum(bounds[:-1], bounds[1:] - min(last_rows or rows, rows))
            dataset = self.take(np.arange(len(starts)), starts, bounds[:-1] + min(first_rows or rows, rows))
        if repeat_columns == 1:
            return dataset
        dataset = dataset._take_columns(np.arange(len(self.columns)).repeat(repeat_columns))
        copies = [f"#{copy + 1}" if copy else "" for copy in range(repeat_columns)]
        return replace(dataset, columns=[name + copy for name in self.columns for copy in copies])

    def take(self, chosen: np.ndarray, starts: Any = None, stops: Any = None) -> "Dataset":
        """The series with these numbers, cut at any `starts` and `stops` (by series). It may be a view."""
        low, high = (np.searchsorted(self.segments.series, chosen, side) for side in ("left", "right"))
        numbers, own = np.arange(len(chosen)).repeat(high - low), self.segments[spans(low, high - low)]
        starts = own.start if starts is None else np.maximum(own.start, starts[own.series])
        stops = own.stop if stops is None else np.minimum(own.stop, stops[own.series])
        numbers, starts, stops = (part[starts < stops] for part in (numbers, starts, stops))
        ends = np.cumsum(stops - starts)

        def take(array: np.ndarray) -> np.ndarray:
            if np.array_equal(starts[1:], stops[:-1]):
                return array[starts[0] : stops[-1]]
            return array[spans(starts, stops - starts)]

        return replace(
            self,
            values=take(self.values),
            observed=None if self.observed is None else take(self.observed),
            series=taken(self.series, chosen.tolist()),
            series_keys={name: taken(keys, chosen.tolist()) for name, keys in self.series_keys.items()},
            segments=make_segments(numbers, ends - (stops - starts), ends),
            first_times=self.times(starts),
        )

    def _take_columns(self, places: np.ndarray) -> "Dataset":
        names = [self.columns[place] for place in places]
        features, adjacency = narrowed(self.adjacency, self.features, len(self.columns), places)
        return replace(
            self,
            values=self.values.take(places, axis=1),
            observed=None if self.observed is None else self.observed.take(places, axis=1),
            features=features,
            adjacency=adjacency,
            layout=self.layout.only(dict.fromkeys(names))
            if {*names} <= {*self.layout.columns}
            else self.layout,
        )

    def save(self, folder: str | Path) -> None:
        """Write a folder that `open` maps. An array mapped from its parent folder is linked, not copied."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        held = {item.name: getattr(self, item.name) for item in fields(self)}
        arrays = {name: array for name in _ARRAYS if (array := held.pop(name)) is not None}
        for name, array in arrays.items():
            with replacing(folder / f"{name}.npy", durable=False) as scratch:
                _link_or_write(array, scratch)
        held |= {"format": FORMAT, "calendar": asdict(self.calendar), "arrays": list(arrays)}
        held |= {"layout": self.layout.to_json(), "field": self.field and self.field.to_json()}
        write_json(folder / "dataset.json", held)

    @classmethod
    def open(cls, folder: str | Path) -> "Dataset":
        """Map what `save` wrote. Processes that open one folder share its memory."""
        folder = Path(folder)
        held = read_json(folder / "dataset.json", newest_format=FORMAT)
        del held["format"]
        stored = held.pop("arrays")
        try:
            for name in _ARRAYS:
                mode: Any = "r" if name in ("values", "observed") else None
                # A plain view: indexing the memmap subclass costs microseconds a call.
                held[name] = np.asarray(np.load(folder / f"{name}.npy", mode)) if name in stored else None
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{folder} is damaged: {error}. Delete it and read the data again.") from error
        held |= {"calendar": Calendar(**held["calendar"]), "segments": held["segments"].view(np.recarray)}
        held["field"] = Field.from_json(held["field"]) if held.get("field") else None
        known = {name: held[name] for name in ("columns", "time_column", "series_column", "calendar")}
        held["layout"] = Layout.from_json(held["layout"]) if "layout" in held else Layout(**known)
        return cls(**held)


def _link_or_write(array: np.ndarray, path: Path) -> None:
    mapped = array if isinstance(array, np.memmap) else array.base
    if isinstance(mapped, np.memmap) and mapped.filename and array.flags.c_contiguous:
        with suppress(OSError, ValueError):
            stored = np.load(mapped.filename, "r")
            if (stored.shape, stored.dtype) == (array.shape, array.dtype) and Path(
                mapped.filename
            ).parent.samefile(path.parents[1]):
                os.link(mapped.filename, path)
                return
    np.save(path, array, allow_pickle=False)


def narrowed(
    adjacency: np.ndarray | None, features: int, width: int, places: np.ndarray
) -> tuple[int, np.ndarray | None]:
    """The features and graph of these columns. They have one if they take the same nodes of each feature."""
    feature, node = np.divmod(places, width // features)
    features = len(np.unique(feature))
    if len(places) % features:
        return 1, None
    feature, node = feature.reshape(features, -1), node.reshape(features, -1)
    if (node != node[0]).any() or (feature != feature[:, :1]).any():
        return 1, None
    return features, None if adjacency is None else adjacency[np.ix_(node[0], node[0])]
