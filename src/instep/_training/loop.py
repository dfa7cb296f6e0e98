"""The training loop. Every rank takes the same steps, whatever its share of each batch."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from instep._base.errors import InputError
from instep._ranks.world import World, progress
from instep._training import overflow
from instep._training.checkpoints import Checkpoints, decode, encode
from instep._training.learner import Learner
from instep._training.overlap import HeadFirst, OverlappedSum
from instep._training.progress import Progress
from instep._training.sums import BatchSum, ExactSum, FloatSum

logger = logging.getLogger(__name__)

# The first steps pay for compilation and caches, so operators are timed after them.
_PROFILED_STEPS = range(2, 5)
# Times the first loss. Weights blow up some steps before they overflow, and then cannot be brought back.
_SOUND, _BLOWN_UP = 2, 1000


@dataclass(frozen=True)
class Schedule:
    """`batch(step)` gives the positions of an epoch's global batches, as `Order.batch` does."""

    epochs: int
    steps: int  # in an epoch
    batch: Callable[[int], range]
    seed: int = 0
    exact: bool = False
    fewest_slices: int = 4  # of an exact batch
    scale_loss: bool = False
    checkpoint_every: int | None = None  # steps; None is each epoch
    profile: bool = False
    overlap: HeadFirst | None = None  # the learner's network, to reduce its head during the backward pass


class Diverged(InputError):
    """The loss stays non-finite."""


class Loop:
    def __init__(
        self, learner: Learner, schedule: Schedule, world: World, checkpoints: Checkpoints | None = None
    ) -> None:
        self._learner, self._schedule, self._world, self._checkpoints = learner, schedule, world, checkpoints
        batch_size = len(schedule.batch(0))
        self._sum: FloatSum
        if schedule.exact:
            self._sum = ExactSum(
                learner, world, schedule.seed, max(schedule.fewest_slices, batch_size // 256)
            )
        elif schedule.overlap and world.size > 1:
            self._sum = OverlappedSum(learner, world, schedule.seed, schedule.overlap)
        else:
            self._sum = FloatSum(learner, world, schedule.seed)
        self._steps_taken = 0
        self._first_loss = self._last_loss = 0.0
        self._sound_step = 0  # the last whose weights gave a sound loss
        self._profiling = ExitStack()
        self.first_step_ended: float | None = None  # by perf_counter
        self.progress = Progress(
            loss_scale=overflow.first_loss_scale(batch_size) if schedule.scale_loss else 1.0
        )

    @property
    def samples(self) -> int:
        """How many samples this rank has trained on."""
        return self._sum.samples

    def run(self) -> Progress:
        """Train to the last epoch, from the newest checkpoint if there is one."""
        self._restore()
        now, schedule = self.progress, self._schedule
        self._sound_step = self._overall_step
        self._first_loss = abs(now.history[0]["train_loss"]) if now.history else 0.0
        # Each step seeds torch for its dropout, and the caller's random state must not show it.
        with self._world.handling_stop(), self._profiling, torch.random.fork_rng(devices=[]):
            stop = False
            while now.epoch < schedule.epochs and not stop:
                stop = self._step()
                if now.step == schedule.steps:
                    self._end_epoch()
                every = schedule.checkpoint_every
                due = self._overall_step % every == 0 if every else now.step == 0
                due &= self._last_loss <= _BLOWN_UP * self._first_loss
                if (due or stop or now.epoch == schedule.epochs) and not now.bad_streak:
                    self._save()
            # A signal may come after the last step. This also holds every rank until the checkpoint is
            # written: once any exits, srun and mpiexec kill the others.
            if self._world.allreduce(int(self._world.stop_requested), name="stop"):
                raise KeyboardInterrupt(f"stopped after step {self._overall_step}.")
        self._world.step = None
        return now

    @property
    def _overall_step(self) -> int:
        return self.progress.epoch * self._schedule.steps + self.progress.step

    def _step(self) -> bool:
        now, schedule, world = self.progress, self._schedule, self._world
        self._profile_if_due()
        started = perf_counter()
        world.step = self._overall_step
        total = self._sum(now.epoch, schedule.batch(now.step), now.loss_scale)
        with world.phase("compute"):
            self._apply(total)
        now.step += 1
        self._steps_taken += 1
        self.first_step_ended = self.first_step_ended or perf_counter()
        if world.rank == 0:
            loss = f", loss {now.totals[0] / now.totals[1]:.4g}" if now.totals and now.totals[1] else ""
            progress(self._overall_step, schedule.epochs * schedule.steps, f"epoch {now.epoch + 1}{loss}")
        now.train_seconds += perf_counter() - started
        return total.stop

    def _apply(self, total: BatchSum) -> None:
        now, scaled = self.progress, self._schedule.scale_loss
        loss, samples = total.tallies[:2]
        gradient = total.gradient.mul_(total.factor / (samples or 1))
        if math.isfinite(loss):
            self._last_loss = abs(loss) / (samples or 1)
            self._first_loss = self._first_loss or self._last_loss
            if self._last_loss <= _SOUND * self._first_loss:
                self._sound_step = self._overall_step
            before = now.totals or [0.0] * len(total.tallies)
            now.totals = [old + new for old, new in zip(before, total.tallies, strict=True)]
        # Every rank holds the same sums, so all take the same branch with no message between them.
        if math.isfinite(loss) and math.isfinite(gradient.sum()):
            self._learner.update(gradient, self._overall_step)
            overflow.note_good_step(now, scaled=scaled)
            return
        overflow.note_skipped_step(now, scaled=scaled, loss_is_finite=math.isfinite(loss))
        if overflow.has_diverged(now):
            raise self._diverged(f"the loss is {loss:.4g}, and {self._learner.first_bad_tensor(gradient)}")

    def _end_epoch(self) -> None:
        now = self.progress
        started = perf_counter()
        totals = now.totals or [math.nan] * self._learner.tallies
        with self._world.phase("evaluate"):
            measured: dict[str, Any] = self._learner.end_epoch(now.epoch, totals)
        entry = {"epoch": now.epoch + 1, "train_loss": totals[0] / (totals[1] or 1), **measured}
        for name in ("train_loss", "val_mse"):
            if not math.isfinite(entry.get(name) or 0):
                bad = self._learner.first_bad_tensor(torch.zeros_like(self._learner.gradient))
                raise self._diverged(f"{name} is {entry[name]}, and {bad}")
        if self._world.rank == 0:
            scores = ", ".join(f"{key} {value:.4g}" for key, value in entry.items() if type(value) is float)
            logger.info("epoch %d/%d: %s", now.epoch + 1, self._schedule.epochs, scores)
        entry |= {"train_seconds": now.train_seconds, "seconds": now.train_seconds + perf_counter() - started}
        now.history.append(entry)
        now.epoch, now.step, now.totals, now.train_seconds = now.epoch + 1, 0, [], 0.0

    def _diverged(self, finding: str) -> Diverged:
        kept = ""
        if self._checkpoints:
            if self._world.rank == 0:
                self._checkpoints.drop_after(self._sound_step)
            self._world.barrier(name="diverged")  # The first rank to raise ends the others.
            kept = f" Checkpoints from before the loss grew stay in {self._checkpoints.folder}."
        return Diverged(
            f"training diverged at step {self._world.step} (epoch {self.progress.epoch + 1}): {finding}. "
            f"Resume it with a lower learning rate, or start again in a higher precision.{kept}"
        )

    def _profile_if_due(self) -> None:
        if self._schedule.profile and self._steps_taken == _PROFILED_STEPS.start:
            self._profiling.enter_context(self._world.profile_operators())
        elif self._steps_taken == _PROFILED_STEPS.stop:
            self._profiling.close()

    def _save(self) -> None:
        if self._checkpoints is None or self._world.rank != 0:
            return
        with self._world.phase("checkpoint"):
            state = {name: _as_array(tensor) for name, tensor in self._learner.state().items()}
            self._checkpoints.save(self._overall_step, encode(self.progress, state), self._world.beat)

    def _restore(self) -> None:
        """Rank 0 reads and sends, so that the other hosts need not see its disk."""
        if self._checkpoints is None:
            return
        world = self._world
        with world.phase("checkpoint"):
            content = (self._checkpoints.latest() if world.rank == 0 else None) or b""
            size = int(world.broadcast(np.array([len(content)]), name="checkpoint size")[0])
            if not size:
                return
            sent = np.frombuffer(bytearray(content or size), np.uint8)
            received = world.broadcast(sent, name="checkpoint").tobytes()
            self.progress, state = decode(received, self._checkpoints.folder)
            self._learner.load_state({name: torch.tensor(array) for name, array in state.items()})
        if world.rank == 0:
            logger.info(
                "resuming at step %d of %d", self._overall_step, self._schedule.epochs * self._schedule.steps
            )


def _as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """NumPy has no bfloat16, and float32 holds every such value."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()
