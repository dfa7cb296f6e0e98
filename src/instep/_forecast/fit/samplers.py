"""Which windows each step learns from. Either way, it is the same at any rank count."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from instep._base.order import Order, derive_seed
from instep._forecast.fit.wandering import Wandering
from instep._forecast.problem.parts import Part
from instep._models.contract import Batch

DRAWN_STEPS = 50  # in an epoch


@dataclass(frozen=True)
class EachOnce:
    """Every window once an epoch, with all its columns."""

    part: Part
    order: Order
    unsorted: bool = False  # Draws go by a window's place in the batch, which sorting a slice would change.

    def load(self, epoch: int, batch: range, positions: range) -> Batch:
        numbers = self.order.samples(epoch, positions)
        return self.part.at(self.part.origins.rows(numbers)) if self.unsorted else self.part.batch(numbers)


@dataclass(frozen=True)
class Drawn:
    """One column of a window at a time. A long series counts for less than its length, late rows for more."""

    part: Part
    order: Order
    wandering: Wandering | None = None

    @cached_property
    def _series(self) -> tuple[np.ndarray, np.ndarray]:
        origins = self.part.origins
        bounds = origins.bounds[np.flatnonzero(np.diff(origins.series, prepend=-1, append=-1))]
        weights = np.cumsum(np.sqrt(np.diff(bounds)))
        return bounds, weights / weights[-1]

    def load(self, epoch: int, batch: range, positions: range) -> Batch:
        return self.load_together(epoch, [(batch, positions)])[0]

    def load_together(self, epoch: int, slices: Sequence[tuple[range, range]]) -> tuple[Batch, list[int]]:
        """The windows of several batches and positions, end to end, and how many each has on this rank."""
        draws = np.concatenate([self._draws(epoch, *own) for own in slices])
        bounds, weights = self._series
        series = weights.searchsorted(draws[:, 0])
        numbers = bounds[series] + (draws[:, 1] ** 0.5 * (bounds[series + 1] - bounds[series])).astype(
            np.int64
        )
        batch = self.part.batch(numbers, (draws[:, 2] * self.part.columns).astype(np.int64))
        held = self.part.origins.rows(numbers) >= 0
        sizes = [int(own.sum()) for own in np.split(held, np.cumsum([len(own) for _, own in slices])[:-1])]
        return self.wandering(batch, draws[held, 3:]) if self.wandering and held.any() else batch, sizes

    def _draws(self, epoch: int, batch: range, positions: range) -> np.ndarray:
        random = np.random.default_rng(derive_seed(self.order.seed, epoch, batch.start))
        return random.random((len(batch), 5))[positions.start - batch.start : positions.stop - batch.start]
