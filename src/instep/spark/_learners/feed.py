"""This rank's rows of each global batch, as NumPy arrays."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instep._base.errors import InputError
from instep._base.order import DealtOrder
from instep._ranks.world import World
from instep.spark._columns import Rows, fitted_shape
from instep.spark._learners.subsets import Subset
from instep.spark._settings import Settings

_POSITIONS_AT_ONCE = 1 << 17
Arrays = list[NDArray[Any]]


@dataclass(frozen=True)
class Slice:
    features: Arrays
    labels: Arrays
    weights: NDArray[Any] | None
    batch_rows: int  # on all ranks

    def __len__(self) -> int:
        return len(self.features[0])


class Feed:
    """With `steps`, an epoch is that many batches, and the next goes on from where it stopped."""

    def __init__(
        self,
        columns: Mapping[str, Rows],
        subset: Subset,
        settings: Settings,
        transform: Callable[[dict[str, Any]], Mapping[str, Any]] | None,
        *,
        batch_size: int,
        steps: int | None,
        passes: int = 1,
    ) -> None:
        self._columns, self._subset, self._settings, self._transform = columns, subset, settings, transform
        self._order = DealtOrder(subset.count, batch_size, settings.seed, settings.shuffle)
        self._passes = passes
        self.steps = (steps or self._order.steps) if subset.count else 0
        self._ahead = -1, range(0), np.empty(0, np.int64)
        self._pooling: tuple[World, dict[str, Any]] | None = None

    @property
    def pooled(self) -> bool:
        return self._pooling is not None

    def pool_on_first_rank(self, world: World) -> None:
        """From now on `slices` is a collective, which gives each batch whole to rank 0."""
        own = {name: (rows.shape[1:], rows[:0].dtype.name) for name, rows in self._columns.items()}
        self._pooling = world, next(filter(None, world.gather_values(own, name="row types")))

    def positions(self, step: int) -> range:
        """What the loop knows a step by. Epochs need not line up with passes over the rows."""
        return range(step * self._order.batch_size, (step + 1) * self._order.batch_size)

    def slices(self, epoch: int, positions: range) -> list[Slice]:
        """One for each backward pass, or none where this rank holds no row of the batch."""
        step = epoch * self.steps + positions.start // self._order.batch_size
        lap, step = divmod(step, self._order.steps)
        batch = self._order.batch(step)
        rows = self._own_rows(lap, batch)
        columns, rows = self._pool(rows) if self._pooling else (self._columns, rows[rows >= 0])
        pieces = np.array_split(rows, self._passes) if self._passes > 1 else [rows]
        return [self._gather(columns, piece, len(batch)) for piece in pieces if piece.size]

    def __iter__(self) -> Iterator[Slice]:
        """The first epoch's slices, with no row twice."""
        for step in range(min(self.steps, self._order.steps)):
            yield from self.slices(0, self.positions(step))

    def _own_rows(self, lap: int, batch: range) -> NDArray[np.int64]:
        """Where this rank keeps each of the batch's rows, or -1."""
        known_lap, known, rows = self._ahead
        if lap != known_lap or batch.start < known.start or batch.stop > known.stop:
            known = range(batch.start, min(batch.stop + _POSITIONS_AT_ONCE, self._order.count))
            rows = self._subset.local_rows(self._order.samples(lap, known))
            self._ahead = lap, known, rows
        return rows[batch.start - known.start : batch.stop - known.start]

    def _pool(self, rows: NDArray[np.int64]) -> tuple[Mapping[str, Rows], NDArray[np.int64]]:
        """Each rank puts its own rows among zeros, and so their sum is the batch."""
        assert self._pooling
        (world, kinds), own = self._pooling, rows >= 0
        batch = {name: np.zeros((len(rows), *shape), dtype) for name, (shape, dtype) in kinds.items()}
        for name, array in batch.items():
            if own.any():
                array[own] = self._columns[name][rows[own]]
            world.allreduce_(array, name="rows of the batch")
        return batch, np.arange(0 if world.rank else len(rows))

    def _gather(self, columns: Mapping[str, Rows], rows: NDArray[np.int64], batch_rows: int) -> Slice:
        settings = self._settings
        arrays = {  # `take` copies whole rows, and is the faster
            name: column.take(rows, 0) if isinstance(column, np.ndarray) else column[rows]
            for name, column in columns.items()
        }
        if self._transform:
            arrays = _transformed(self._transform, arrays)
        return Slice(
            shaped(arrays, settings.features, settings.input_shapes, "input_shapes"),
            shaped(arrays, settings.labels, settings.label_shapes, "label_shapes"),
            arrays[settings.weight].reshape(len(rows)) if settings.weight else None,
            batch_rows,
        )


def shaped(arrays: Mapping[str, NDArray[Any]], names: list[str], shapes: Any, setting: str) -> Arrays:
    chosen = [arrays[name] for name in names]
    if not shapes:
        return chosen
    return [
        array.reshape(len(array), *fitted_shape(name, array.shape[1:], shape, setting))
        for name, array, shape in zip(names, chosen, shapes, strict=True)
    ]


def _transformed(transform: Callable[..., Any], arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    rows = [transform(dict(zip(arrays, row, strict=True))) for row in zip(*arrays.values(), strict=True)]
    if not all(isinstance(row, Mapping) and row.keys() >= arrays.keys() for row in rows):
        raise InputError(f"transformation_fn must return its row: a dict that holds {', '.join(arrays)}.")
    return {name: np.stack([row[name] for row in rows]) for name in arrays}
