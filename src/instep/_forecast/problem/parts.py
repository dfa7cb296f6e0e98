"""Batches of windows, as places in the table. Only what a model asks for is copied."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from instep._base.order import share
from instep._forecast.problem.folds import Folds, Origins
from instep._forecast.problem.padding import Padding
from instep._forecast.problem.problem import Member, Problem
from instep._forecast.problem.sample import MOST_SCORED
from instep._models.catalog import entry
from instep._models.contract import Batch, Windows
from instep._ranks.world import World

_CELLS_IN_A_CHUNK = 1 << 21
_MOST_IN_A_CHUNK = 512
_FEWEST_CHUNKS = 4
_CELLS_FOR_A_LARGE_MODEL, _FEWEST_FOR_A_LARGE_MODEL = 60_000, 12


@dataclass(frozen=True)
class Table:
    tensors: Mapping[str, torch.Tensor]
    problem: Problem
    padding: Padding
    folds: Folds
    population: "Table | None" = None  # what to learn from, if this is a sample
    numbers: np.ndarray | None = None  # of its series among all, if it is one rank's share

    def to_learn(self, name: str, lookback: int, masked: bool, world: World) -> "Part":
        """The part of all the series, on whichever ranks they are. A collective."""
        table = self.population or self
        part = table.part(name, lookback, masked)
        return (
            part
            if table.numbers is None
            else replace(part, origins=part.origins.of_all(table.numbers, world))
        )

    def part(self, name: str, lookback: int, masked: bool) -> "Part":
        origins = self.folds.origins(name, self.padding, lookback, self.problem.horizon, masked)
        stops = np.minimum(self.folds.ranges(name)[:, 1], self.folds.ends)
        return Part(
            self, origins, lookback, self.padding.places(np.maximum(stops - 1, 0)) + 1 if masked else None
        )


@dataclass(frozen=True)
class Part:
    """The windows to train on, to validate on or to test."""

    table: Table
    origins: Origins
    lookback: int
    stops: np.ndarray | None  # for masked windows: each series' first row that is not the part's

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def horizon(self) -> int:
        return self.table.problem.horizon

    @property
    def columns(self) -> int:
        return len(self.table.problem.targets)

    def thinned(self, most: int) -> "Part":
        return replace(self, origins=self.origins.thinned(max(1, most)))

    def within_reach_of(self, members: list[Member]) -> "Part":
        """A large pretrained model is scored on some of the windows, as is a sample of the series."""
        if not any(entry(member.name).pretrained for member in members):
            return self.thinned(MOST_SCORED) if self.table.population else self
        problem = self.table.problem
        rows = min(self.lookback, int(np.median(np.diff(self.table.folds.ranges("all"))))) + self.horizon
        variables = self.columns + problem.past.width + problem.known.width
        return self.thinned(
            max(_FEWEST_FOR_A_LARGE_MODEL, _CELLS_FOR_A_LARGE_MODEL // (variables * (rows + 32)))
        )

    def slice_of(self, windows: range, number: int, slices: int) -> range:
        """Those to ask `batch` for. A rank that holds a share asks for all, and gets its own."""
        return share(windows, number, slices) if self.table.numbers is None else windows

    def batch(self, numbers: Any, columns: np.ndarray | None = None) -> Batch:
        """With `columns`, each window is of that one column."""
        numbers = np.asarray(numbers, np.int64)
        origins = self.origins.rows(np.sort(numbers) if columns is None else numbers)
        if self.table.numbers is None:
            return self.at(origins, columns)
        return self.at(origins[origins >= 0], None if columns is None else columns[origins >= 0])

    def at(self, origins: np.ndarray, columns: np.ndarray | None = None) -> Batch:
        rows, scored = self.table.tensors["rows"], self.table.tensors.get("observed")
        beside = _Beside(self, origins, columns)
        starts = torch.from_numpy(origins)
        if self.stops is None:
            return Batch(
                Windows(rows, starts - self.lookback, self.lookback, beside),
                Windows(rows, starts, self.horizon),
                scored,
            )
        inside = torch.from_numpy(np.arange(self.horizon) < (self.stops[beside.series] - origins)[:, None])
        counted = beside.cut("observed", 0, self.horizon) & inside[..., None].to(rows.device)
        counted &= beside["observed"].any(1, keepdim=True)
        inputs = Windows(rows, starts - self.lookback, self.lookback, beside)
        if columns is not None and self.columns > 1:
            inputs = Windows.of(beside.cut("rows", -self.lookback, 0), beside)
        return Batch(inputs, Windows.of(beside.cut("rows", 0, self.horizon)), counted.flatten(0, 1))

    def chunks(self) -> list[range]:
        """The windows' numbers in pieces that fit in cache, the same pieces at any rank count."""
        cells = (self.lookback + self.horizon) * (self.columns + self.table.problem.known.width)
        size = min(_MOST_IN_A_CHUNK, max(1, _CELLS_IN_A_CHUNK // (cells * (1 if self.stops is None else 8))))
        pieces = min(len(self), max(_FEWEST_CHUNKS, -(-len(self) // size)))
        return [share(range(len(self)), piece, pieces) for piece in range(pieces)]


class _Beside(Mapping[str, torch.Tensor]):
    """`Windows.beside`, gathered from the table on first use."""

    def __init__(self, part: Part, origins: np.ndarray, columns: np.ndarray | None) -> None:
        self._part, self._origins, self._columns = part, origins, columns
        self._tensors, self._held = part.table.tensors, dict[str, torch.Tensor]()

    @property
    def series(self) -> np.ndarray:
        padding = self._part.table.padding
        return padding.series[padding.segment(self._origins)]

    def __iter__(self) -> Iterator[str]:
        yield from ("observed", "past", "known", "static", "times", "zero", "quiet")
        yield from ["moments"] * ("moments" in self._tensors)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._held:
            self._held[name] = self._gather(name)
        return self._held[name]

    def cut(self, name: str, start: int, stop: int) -> torch.Tensor:
        """These rows of each window, counted from its origin."""
        windows = self._tensors[name].unfold(0, stop - start, 1)
        starts = torch.from_numpy(self._origins + start)
        if self._columns is not None and name in ("rows", "observed"):
            return windows[starts, torch.from_numpy(self._columns)][..., None]
        return windows.movedim(-1, 1)[starts]

    def _gather(self, name: str) -> torch.Tensor:
        part, count, rows = self._part, len(self._origins), self._tensors["rows"]
        ahead = part.horizon * (name in ("known", "times"))
        if name in ("zero", "quiet"):
            by_column = np.broadcast_to(
                getattr(part.table.problem, name) if name == "zero" else part.table.problem.quiet or 1.0,
                part.columns,
            )
            own = np.tile(by_column, (count, 1)) if self._columns is None else by_column[self._columns, None]
            return rows.new_tensor(own)[:, None]
        if name in self._tensors:
            by_series = name in ("static", "moments")
            return (
                self._tensors[name][torch.from_numpy(self.series)]
                if by_series
                else self.cut(name, -part.lookback, ahead)
            )
        if name == "observed":
            return rows.new_ones(count, part.lookback, part.columns, dtype=torch.bool)
        if name == "times":
            return rows.new_zeros(count, part.lookback + ahead, dtype=torch.float64)
        return rows.new_zeros(
            {
                "static": (count, 0),
                "past": (count, part.lookback, 0),
                "known": (count, part.lookback + ahead, 0),
            }[name]
        )
