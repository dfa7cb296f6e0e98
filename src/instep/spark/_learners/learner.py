"""What the PyTorch and Keras learners share: slices of rows in, and sums over all ranks out."""

import logging
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from instep._base.errors import InputError
from instep._ranks.world import World
from instep._training.learner import Learner
from instep.spark._freezing import Frozen
from instep.spark._learners.feed import Feed, Slice
from instep.spark._settings import Settings

logger = logging.getLogger(__name__)


class Stop(Exception):
    """A callback has ended the training, on every rank."""


class RowLearner(Learner):
    """A `Learner` whose slice of a batch is the rows that this rank holds."""

    def __init__(
        self, objects: dict[str, Any], settings: Settings, world: World, train: Feed, val: Feed
    ) -> None:
        self.objects, self.settings, self.world, self.train, self.val = objects, settings, world, train, val
        self._widths = [0] * len(settings.labels)

    def load(self, epoch: int, batch: range, part: int, parts: int) -> list[Slice] | None:
        return self.train.slices(epoch, batch) or None

    def keep_batches_whole_if_needed(self) -> None:
        """For the default batch, which is so small that sharing statistics would cost more than it saves."""
        world = self.world
        if world.size > 1 and world.allreduce(int(self._depends_on_batch()), name="model kind", op="max"):
            self.train.pool_on_first_rank(world)
            if world.rank == 0:
                logger.info(
                    "The model draws random numbers or takes statistics of a batch. So that the weights do "
                    "not depend on num_proc, one rank computes each batch. Set a batch size to share it."
                )

    def output_widths(self) -> list[int]:
        """How many numbers each output has for a row. A rank without rows has not seen any."""
        return self.world.allreduce(np.array(self._widths), name="output widths", op="max").tolist()

    def first_bad_tensor(self, gradient: torch.Tensor) -> str:
        weights = self.trainable()
        pieces = gradient.split([weight.numel() for weight in weights.values()])
        for what, tensors in (("", weights.values()), ("the gradient of ", pieces)):
            for name, tensor in zip(weights, tensors, strict=True):
                if not tensor.isfinite().all():
                    return f"{what}{name} is not finite"
        return "every weight and gradient is finite"

    def description(self) -> str:
        """Words that tell this model and its training from another, and are the same in every process."""
        return re.sub(r" at 0x[0-9a-f]+", "", repr(list(self._traits())))

    def _note_outputs(self, shapes: Sequence[Sequence[int]], rows: int) -> None:
        self._widths = widths_of(shapes, rows, self.settings.labels)

    def _validation_means(self, sums_of: Callable[[Slice], Sequence[float]]) -> list[float]:
        """The loss and the other tallies, for a row, over all ranks."""
        sums = np.zeros(self.tallies)
        for rows in self.val:
            sums += sums_of(rows)
            self.world.beat()
        return means(self.world.allreduce_(sums, name="validation").tolist())

    @abstractmethod
    def prepare(self, row_shapes: Mapping[str, list[int]]) -> None:
        """Set up the model, the optimizer, `gradient` and `tallies`."""

    @abstractmethod
    def trainable(self) -> dict[str, torch.Tensor]:
        """The weights by name, in the order of `gradient`."""

    @abstractmethod
    def finish(self) -> Frozen | None:
        """On rank 0, the parameters of the fitted model."""

    @abstractmethod
    def _depends_on_batch(self) -> bool:
        """Whether a row's gradient depends on the rows beside it, or on its place among them."""

    @abstractmethod
    def _traits(self) -> Iterable[object]: ...


def means(tallies: Sequence[float]) -> list[float]:
    loss, count, *others = tallies
    return [total / count for total in (loss, *others)]


def widths_of(shapes: Sequence[Sequence[int]], rows: int, labels: list[str]) -> list[int]:
    if len(shapes) != len(labels):
        raise InputError(
            f"The model gives {len(shapes)} outputs for the {len(labels)} label columns {labels}. "
            "Give one column for each output."
        )
    sizes = [int(np.prod(shape)) for shape in shapes]
    for label, shape, size in zip(labels, shapes, sizes, strict=True):
        if size % rows:
            raise InputError(
                f"The model's output for {label!r} has the shape {list(shape)}, given {rows} rows. "
                "Its first size must be the number of rows."
            )
    return [size // rows for size in sizes]
