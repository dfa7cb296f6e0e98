"""Add up a global batch's gradient over the ranks, in one reduction."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from instep._base.order import derive_seed, share
from instep._ranks.world import World
from instep._training.learner import Learner


@dataclass(frozen=True)
class BatchSum:
    """The same on every rank. `gradient` times `factor` is that of the batch's summed loss."""

    gradient: torch.Tensor
    factor: float
    tallies: list[float]
    stop: bool


class FloatSum:
    """Each rank takes one slice. Results at different rank counts agree to rounding."""

    def __init__(self, learner: Learner, world: World, seed: int) -> None:
        self._learner, self._world, self._seed = learner, world, seed
        self.samples = 0  # that this rank computed
        self._size = learner.gradient.numel()
        # The tallies and the wish to stop ride behind the gradient, so that they cost no round trip.
        self._buffer = learner.gradient.new_zeros(self._size + learner.tallies + 1)

    @cached_property
    def _views(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._buffer[: self._size], self._buffer[self._size :]

    def __call__(self, epoch: int, batch: range, scale: float) -> BatchSum:
        world, learner = self._world, self._learner
        tallies = self._compute(epoch, batch, world.rank, world.size, scale)
        self.samples += round(tallies[1]) if tallies else 0
        if world.size == 1 and tallies:
            return BatchSum(learner.gradient, 1 / scale, tallies, world.stop_requested)
        gradient, tail = self._views
        with world.phase("communicate"):
            if not tallies:
                self._buffer.zero_()
                tail[-1] = world.stop_requested
            else:
                if learner.gradient is not gradient:
                    gradient.copy_(learner.gradient)
                tail.copy_(torch.from_numpy(np.array([*tallies, world.stop_requested], np.float64)))
        world.allreduce_(self._buffer, name="gradients")
        *totals, stops = tail.tolist()
        return BatchSum(gradient, 1 / scale, totals, stops > 0)

    def _compute(self, epoch: int, batch: range, part: int, parts: int, scale: float) -> list[float] | None:
        with self._world.phase("batch"):
            samples = self._learner.load(epoch, batch, part, parts)
        if samples is None:
            return None
        with self._world.phase("compute"):
            seed = derive_seed(self._seed, epoch, batch.start, part)
            torch.default_generator.manual_seed(seed)
            if self._learner.gradient.is_cuda:
                torch.cuda.manual_seed(seed)
            return list(self._learner.backward(samples, scale))


class ExactSum(FloatSum):
    """The same bits at any rank count.

    The batch is cut into slices whose number depends on its size alone. Each slice's gradient is rounded to
    whole multiples of a power of two. Whole numbers below 2**53 add without error in float64, so the order
    of the additions does not matter. If a value is too large for that, all ranks redo the batch with a
    coarser unit.
    """

    def __init__(self, learner: Learner, world: World, seed: int, slices: int) -> None:
        super().__init__(learner, world, seed)
        self._slices = slices  # also the most ranks that it can keep busy
        self._buffer = torch.zeros(self._size + learner.tallies + 3, dtype=torch.float64)
        self._rounded = torch.zeros_like(learner.gradient)

    def __call__(self, epoch: int, batch: range, scale: float) -> BatchSum:
        # Mean gradients up to 512 fit at first, in steps of 6e-14.
        unit = 2.0 ** (len(batch).bit_length() - 44)
        while True:
            samples = self._add_own_slices(epoch, batch, scale, unit)
            self._world.allreduce_(self._buffer, name="gradients")
            *tallies, too_large, not_finite, stops = self._buffer[self._size :].tolist()
            if not_finite or not too_large:
                break
            unit *= 2.0**20
        self.samples += samples
        with self._world.phase("compute"):
            # Adding 0 turns -0 into 0: which of them a sum is depends on whether an idle rank took part.
            self._rounded.copy_(self._buffer[: self._size]).add_(0.0)
        # The sample count is whole already, and is added as it is.
        totals = [value if place == 1 else value * unit for place, value in enumerate(tallies)]
        return BatchSum(self._rounded, unit, totals, stops > 0)

    def _add_own_slices(self, epoch: int, batch: range, scale: float, unit: float) -> int:
        world = self._world
        sums = self._buffer.numpy()
        gradients, samples, is_first = sums[: self._size], 0, True
        sums[self._size :] = 0
        for part in share(range(self._slices), world.rank, world.size):
            tallies = self._compute(epoch, batch, part, self._slices, scale)
            if tallies is None:
                continue
            samples += round(tallies[1])
            with world.phase("compute"), np.errstate(over="ignore", invalid="ignore"):
                gradient = self._learner.gradient.cpu()
                extremes = [float(value) / scale for value in gradient.aminmax()]
                largest = float(np.abs([*extremes, tallies[0], *tallies[2:]]).max())
                sums[-3] += largest / unit >= 2.0**53 / self._slices
                sums[-2] += not math.isfinite(largest)
                rounded = gradient.mul_(1 / (unit * scale)).round_().numpy()
                if is_first:
                    gradients[:] = rounded
                else:
                    gradients += rounded
                is_first = False
                whole = np.rint(np.divide(tallies, unit))
                whole[1] = tallies[1]
                sums[self._size : -3] += whole
        if is_first:
            gradients.fill(0)
        sums[-1] = world.stop_requested
        return samples
