"""Fit one model on this rank: by the training loop, or in closed form from reduced sums."""

import math
import os
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import torch

from instep._base.order import Order, share
from instep._forecast.batches import Part
from instep._forecast.learner import WindowLearner
from instep._forecast.scoring import Units, mean_squared_error
from instep._forecast.settings import Settings
from instep._models.contract import Network, Solver
from instep._ranks.world import World
from instep._training.checkpoints import Checkpoints
from instep._training.loop import Loop, Plan
from instep._training.overlap import HeadFirst

_WINDOWS_IN_A_SUM = 8192
_EXACT_SLICES = 8


@dataclass
class Fit:
    """How fitting went. The model is left holding its best weights."""

    history: list[dict[str, Any]]
    best_epoch: int
    windows: int  # that this rank trained on
    steps: int
    first_step_ended: float | None  # by perf_counter
    skipped_steps: int = 0
    seconds: float = field(init=False)

    def __post_init__(self) -> None:
        self.seconds = sum(entry["seconds"] for entry in self.history)

    @property
    def val_mse(self) -> float:
        error = self.history[self.best_epoch - 1]["val_mse"]
        return error if error is not None and math.isfinite(error) else math.inf


@dataclass(frozen=True)
class Fitter:
    train: Part
    val: Part
    units: Units
    settings: Settings
    world: World

    def fit(self, model: Network | Solver, checkpoints: Checkpoints) -> Fit:
        return self._solve(model) if isinstance(model, Solver) else self._descend(model, checkpoints)

    def _validate(self, model: Network | Solver) -> float | None:
        return mean_squared_error(model.predict, self.val, self.units, self.world) if len(self.val) else None

    def _validate_alike(self, network: Network) -> float | None:
        """Buffers, such as batch statistics, differ by rank. Rank 0's are saved, so those are scored."""
        state = network.state() if self.world.size > 1 else {}
        if sum(tensor.numel() for tensor in state.values()) > network.weights.numel():
            network.load_state({name: self.world.broadcast(own, name=name) for name, own in state.items()})
        return self._validate(network)

    def _descend(self, network: Network, checkpoints: Checkpoints) -> Fit:
        settings = self.settings
        assert settings.batch_size and settings.run_length
        order = Order(len(self.train), settings.batch_size, settings.seed, run_length=settings.run_length)
        learner = WindowLearner(network, self.train, order, settings, partial(self._validate_alike, network))
        plan = Plan(
            settings.epochs,
            order.steps,
            order.batch,
            seed=settings.seed,
            exact=settings.exact,
            scale_loss=settings.precision in ("fp16", "amp"),
            checkpoint_every=settings.checkpoint_every,
            profile=settings.profile,
            overlap=network
            if isinstance(network, HeadFirst) and os.getenv("INSTEP_OVERLAP") == "1"
            else None,
        )
        loop = Loop(learner, plan, self.world, checkpoints)
        progress = loop.run()
        network.load_state(learner.best_weights)
        steps = order.steps * settings.epochs
        return Fit(
            progress.history,
            learner.best_epoch,
            loop.samples,
            steps,
            loop.first_step_ended,
            progress.skipped_steps,
        )

    def _solve(self, solver: Solver) -> Fit:
        world, started = self.world, perf_counter()
        slices = _EXACT_SLICES if self.settings.exact else world.size
        pieces = [share(range(len(self.train)), number, slices) for number in range(slices)]
        with world.phase("compute"):
            own = {n: self._sums(solver, pieces[n]) for n in range(world.rank, slices, world.size)}
            total = solver.zero_sums()
        if self.settings.exact:
            # Fixed slices, added in a fixed order on every rank.
            for number in range(slices):
                total += world.broadcast(own.get(number, total), root=number % world.size, name="sums")
        else:
            total = world.allreduce(own[world.rank], name="sums")
        with world.phase("compute"):
            solver.solve(total)
        solved = perf_counter()
        with world.phase("evaluate"):
            train_loss = mean_squared_error(solver.predict, self.train, self.units, world)
            entry = {"epoch": 1, "train_loss": train_loss, "val_mse": self._validate(solver)}
        entry |= {"train_seconds": solved - started, "seconds": perf_counter() - started}
        return Fit([entry], 1, sum(len(pieces[number]) for number in own), 1, solved)

    def _sums(self, solver: Solver, samples: range) -> torch.Tensor:
        total = solver.zero_sums()
        for start in range(0, len(samples), _WINDOWS_IN_A_SUM):
            total += solver.sums(self.train.batch(samples[start : start + _WINDOWS_IN_A_SUM]))
            self.world.beat()
        return total
