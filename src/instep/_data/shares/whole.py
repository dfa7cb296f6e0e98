"""All the series of some data, whether this process holds them or the ranks hold a share each."""

import hashlib
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from instep._base.order.permutation import GOLDEN
from instep._data.dataset import Dataset, make_segments, spans
from instep._data.series.labels import natural_order
from instep._ranks.world import World, init


@dataclass(frozen=True, eq=False)
class Whole:
    """With a `world`, every method is a collective. No answer depends on how the series are shared out."""

    own: Dataset
    world: World | None
    numbers: np.ndarray  # of its series among all, as one process would number them
    series: int

    @classmethod
    def of(cls, own: Dataset) -> "Whole":
        if not own.is_share:
            return cls(own, None, np.arange(len(own.series)), len(own.series))
        world = init()
        names = world.gather_values(own.series, name="series")
        numbers, first = natural_order(list(chain(*names))).argsort(), sum(map(len, names[: world.rank]))
        return cls(own, world, numbers[first : first + len(own.series)], len(numbers))

    def joined(self, array: Any, name: str) -> np.ndarray:
        return self.world.allgather(np.asarray(array), name=name) if self.world else np.asarray(array)

    def gathered(self, value: Any, name: str) -> list[Any]:
        return self.world.gather_values(value, name=name) if self.world else [value]

    def total(self, count: int, name: str) -> int:
        return int(self.joined([count], name).sum())

    def taken(self, numbers: np.ndarray) -> Dataset:
        """These series, in order, on every rank."""
        own, bounds = self.own, self.own.series_bounds()
        chosen = np.flatnonzero(np.isin(self.numbers, numbers))
        rows = spans(bounds[chosen], np.diff(bounds)[chosen])
        held = np.isin(own.segments.series, chosen)
        series, start, stop = (own.segments[name][held] for name in ("series", "start", "stop"))
        series, sizes, times = self.joined(
            np.column_stack([self.numbers[series], stop - start, own.first_times[held]]), "sample's times"
        ).T
        seen = np.ones((len(rows), len(own.columns)), bool) if own.observed is None else own.observed[rows]
        seen = self.joined(seen, "sample's mask")
        labels = [[names[place] for place in chosen] for names in (own.series, *own.series_keys.values())]
        everyone = self.gathered(labels, "sample's names")
        names, *keys = (list(chain(*lists)) for lists in zip(*everyone, strict=True))
        begins, ends = np.diff(series, prepend=-1) != 0, np.cumsum(sizes)
        by_rank = replace(
            own,
            values=self.joined(own.values[rows], "sample"),
            observed=None if seen.all() else seen,
            series=names,
            series_keys=dict(zip(own.series_keys, keys, strict=True)),
            segments=make_segments(np.cumsum(begins) - 1, ends - sizes, ends),
            first_times=times,
            is_share=False,
        )
        return by_rank.take(series[begins].argsort())

    def fingerprint(self) -> str:
        """As `Dataset.fingerprint`, but from a sum, to which each rank adds its own."""
        own = self.own
        marks = _mixed(own.by_series(_marks) + self.numbers.astype(np.uint64))
        total = self.joined(marks.sum(keepdims=True).view(np.int64), "fingerprint").sum()
        graph = b"" if own.adjacency is None else own.adjacency.tobytes()
        return hashlib.sha256(repr((own.columns, self.series, int(total))).encode() + graph).hexdigest()[:32]


def _marks(some: Dataset) -> np.ndarray:
    """One for each series, from its observed values, their places and its gaps."""
    bounds = some.series_bounds()
    rows = np.arange(bounds[-1]) - bounds[:-1].repeat(np.diff(bounds))
    rows[some.segments.start] += 1 << 40
    places = (rows[:, None] * len(some.columns) + np.arange(len(some.columns))).astype(np.uint64)
    bits = some.values.view(np.uint64) * (True if some.observed is None else some.observed)
    return np.add.reduceat(_mixed(_mixed(places) ^ bits).sum(axis=1), bounds[:-1])


def _mixed(numbers: np.ndarray) -> np.ndarray:
    for _ in range(2):
        numbers = (numbers ^ (numbers >> np.uint64(32))) * GOLDEN
    return numbers
