"""How one model is got: by gradient steps, from reduced sums, or as it is."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter
from typing import Any, cast

import torch

from instep._base.order import Order
from instep._base.workers import mapped
from instep._engines.autograd.network import ReferenceNetwork
from instep._engines.autograd.ranks_alike import ranks_alike
from instep._forecast.config.settings import Settings
from instep._forecast.evaluate.scoring import validate
from instep._forecast.fit.learner import WindowLearner
from instep._forecast.fit.samplers import DRAWN_STEPS, Drawn, EachOnce
from instep._forecast.fit.wandering import PLENTY, Wandering
from instep._forecast.forecaster import Single
from instep._forecast.problem.parts import Part, Table
from instep._forecast.problem.problem import Member
from instep._models.catalog import entry
from instep._models.closed_form.noise import Regularised, UnderNoise
from instep._models.closed_form.regression import Regression
from instep._models.contract import Batch, Network, Solver
from instep._models.transform import scaled_batch
from instep._ranks.world import World
from instep._training.checkpoints import Checkpoints
from instep._training.loop import Loop, Schedule
from instep._training.overlap import HeadFirst

_WINDOWS_IN_A_SUM = 8192
_EXACT_SLICES = 8
_DRAWN_FOR_SUMS = 384, 896  # windows: of one series, and the most of many
_CELLS_IN_A_BLEND = 1 << 22  # that a closed form copies out, where it is one member of several
_WINDOWS_TO_REGRESS = 2000
_VALIDATED = 768  # columns of windows, after each epoch of drawn ones
_FINE_TUNING: dict[str, Any] = {"batch_size": 8, "epochs": 1, "lr": 1e-4}
_TUNED_CELLS = 1 << 18
UPDATE_EFFORT = 0.15


@dataclass
class Fit:
    """How fitting went. The model is left holding its best weights."""

    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 1
    samples: int = 0  # in an epoch, over all ranks
    windows: int = 0  # that this rank trained on
    steps: int = 0
    first_step_ended: float | None = None  # by perf_counter
    skipped_steps: int = 0

    @property
    def seconds(self) -> float:
        return sum(epoch["seconds"] for epoch in self.history)


class Recipe:
    """A model with nothing to learn, and the base of those that have."""

    def __init__(
        self, single: Single, table: Table, settings: Settings, world: World, checkpoints: Path
    ) -> None:
        self.single, self._table, self._settings, self._world = single, table, settings, world
        self._checkpoints = checkpoints
        self._any_series = entry(single.member.name).any_series
        # In a blend every member forecasts from masked windows, but only some can learn from them.
        self._spec = replace(single.spec, masked=self._any_series)

    def fit(self) -> Fit:
        """Learn from the training part."""
        return Fit()

    def refit(self, effort: float = 1) -> Fit:
        """Go on to learn from every row."""
        return Fit()

    def _part(self, name: str) -> Part:
        return self._table.part(name, self._spec.lookback, self._any_series)

    def _to_learn(self, name: str) -> Part:
        return self._table.to_learn(name, self._spec.lookback, self._any_series, self._world)

    def _validate(self, part: Part) -> tuple[float, float] | None:
        single = replace(self.single, spec=self._spec)
        return validate(single.predict, self._spec, part, self._world) if len(part) else None


class Descent(Recipe):
    _best_epoch = 0

    def fit(self) -> Fit:
        val = self._part("val")
        return self._descend(
            "train",
            val.thinned(_VALIDATED // val.columns + 4) if self._any_series else val,
            self._settings,
            self._checkpoints,
        )

    def refit(self, effort: float = 1) -> Fit:
        settings = self._settings
        assert settings.epochs and settings.lr
        # As long as the first fit went on gaining, and a little longer for the added rows.
        epochs = max(
            1,
            round(
                (1.5 * self._best_epoch + 0.5)
                if effort == 1 and self._any_series
                else effort * (self._best_epoch or settings.epochs)
            ),
        )
        lr = settings.lr * (1 if effort == 1 else 0.2)
        return self._descend(
            "all",
            None,
            replace(settings, epochs=epochs, lr=lr, seed=settings.seed + 1),
            self._checkpoints / "refit",
        )

    def _descend(self, name: str, val: Part | None, settings: Settings, checkpoints: Path) -> Fit:
        network, part = self.single.model, self._to_learn(name)
        if entry(self._spec.name).pretrained:
            settings, val = replace(settings, **_FINE_TUNING), None
        assert (
            isinstance(network, Network) and settings.batch_size and settings.run_length and settings.epochs
        )
        if not len(part):
            return Fit()
        count = DRAWN_STEPS * settings.batch_size if self._any_series else len(part)
        order = Order(count, settings.batch_size, settings.seed, run_length=settings.run_length)
        users_own = ":" in self._spec.name
        scarce = entry(self._spec.name).decay and len(part) * part.columns < PLENTY
        wandering = Wandering(self._spec, len(part)) if scarce else None
        sampler = (
            Drawn(part, order, wandering) if self._any_series else EachOnce(part, order, unsorted=users_own)
        )
        learner = WindowLearner(
            network, self._spec, sampler, settings, lambda: self._validate_alike(network, val)
        )
        schedule = Schedule(
            *(settings.epochs, order.steps, order.batch),
            seed=settings.seed,
            exact=settings.exact,
            fewest_slices=2 if self._any_series else 4,  # mlp's kernel is no faster on under 64 windows
            scale_loss=settings.precision in ("fp16", "amp"),
            checkpoint_every=settings.checkpoint_every,
            profile=settings.profile,
            overlap=network if settings.overlap and isinstance(network, HeadFirst) else None,
        )
        alike = learner
        if users_own and isinstance(network, ReferenceNetwork):
            alike = ranks_alike(
                learner, network.module, self._world, order.batch(0), seed=settings.seed, exact=settings.exact
            )
        loop = Loop(alike, schedule, self._world, Checkpoints(checkpoints))
        progress = loop.run()
        network.load_state(learner.best_weights)
        self._best_epoch = learner.best_epoch
        steps = order.steps * settings.epochs
        return Fit(
            progress.history,
            learner.best_epoch,
            count,
            loop.samples,
            steps,
            loop.first_step_ended,
            progress.skipped_steps,
        )

    def _validate_alike(self, network: Network, val: Part | None) -> tuple[float, float] | None:
        """A module's buffers may differ by rank. Rank 0's are saved, so those are scored."""
        state = network.state() if self._world.size > 1 else {}
        if sum(tensor.numel() for tensor in state.values()) > network.weights.numel():
            network.load_state({name: self._world.broadcast(own, name=name) for name, own in state.items()})
        return None if val is None else self._validate(val)


class ClosedForm(Recipe):
    _windows = 0  # that this rank summed in the last pass

    def fit(self) -> Fit:
        started = perf_counter()
        fit, solved = self._solve("train"), perf_counter()
        with self._world.phase("evaluate"):
            self._choose_strength()
            parts = [self._part(name) for name in ("train", "val")]
            errors = [
                self._validate(part.thinned(4 + 64 // part.columns) if self.single.spec.masked else part)
                for part in parts
            ]
        train, val = (error and error[0] for error in errors)
        times = {"train_seconds": solved - started, "seconds": perf_counter() - started}
        return replace(fit, history=[{"epoch": 1, "train_loss": train, "val_mse": val, **times}])

    def refit(self, effort: float = 1) -> Fit:
        if self._any_series:  # its search goes on, but does not turn on a few new rows
            return self._solve("all") if effort == 1 else Fit()
        self.single.model = Single.build(self._table.problem, self.single.member).model
        fit = self._solve("all")
        if isinstance(self.single.model, Regularised) and self.single.member.strength != 1:
            self.single.model.regularise(self.single.member.strength)
        return fit

    def _choose_strength(self) -> None:
        """The regularisation that does best on validation windows with the noise of measurements."""
        model, part = self.single.model, self._part("val")
        if not (isinstance(model, Regularised) and model.strengths and len(part)):
            return
        part = part.thinned(_TUNED_CELLS // (part.columns * part.horizon) + 32)
        noisy = replace(self.single, spec=self._spec, model=cast(Any, UnderNoise(model, model.noise.lacking)))
        least = float("inf")
        for strength in model.strengths:
            model.regularise(strength)
            loss = validate(noisy.predict, self._spec, part, self._world)[1]
            if loss < 0.999 * least:  # so that rounding, which differs with the ranks, decides nothing
                least, self.single.member = loss, replace(self.single.member, strength=strength)
        model.regularise(self.single.member.strength)

    def _solve(self, name: str) -> Fit:
        world, solver, part = self._world, self.single.model, self._to_learn(name)
        assert isinstance(solver, Solver)
        regresses = isinstance(solver, Regression)
        shares_rows = self._spec.scaling == "column" and not regresses
        if self.single.spec.masked and regresses:  # each row counts about twice
            enough = min(2 * len(part) // part.horizon, _WINDOWS_TO_REGRESS)
            part = part.thinned(max(enough, _WINDOWS_TO_REGRESS // part.columns) + 30)
        elif self.single.spec.masked and not shares_rows and not self._any_series:
            part = part.thinned(
                max(2000, _CELLS_IN_A_BLEND // (part.lookback + part.horizon)) // part.columns + 100
            )
        part = part.thinned(getattr(solver, "enough_windows", len(part)))
        count = self._drawn * bool(len(part)) if self._any_series else len(part)
        slices = _EXACT_SLICES if self._settings.exact else world.size
        pieces = {
            number: part.slice_of(range(count), number, slices)
            for number in range(world.rank, slices, world.size)
        }
        at_once = (
            _WINDOWS_IN_A_SUM
            if shares_rows
            else 128
            if self._any_series
            else len(next(iter(part.chunks()), "1"))
        )
        again: bool | None = True
        while again:
            self._windows = 0
            with world.phase("compute"):
                own = {
                    number: self._sums(solver, part, samples, at_once) for number, samples in pieces.items()
                }
                total = solver.zero_sums()
            if self._settings.exact:
                # Fixed slices, added in a fixed order on every rank.
                for number in range(slices):
                    total += world.broadcast(own.get(number, total), root=number % world.size, name="sums")
            else:
                total = world.allreduce(own[world.rank], name="sums")
            with world.phase("compute"):
                again = solver.solve(total)
        return Fit(samples=count, windows=self._windows, steps=1, first_step_ended=perf_counter())

    def _sums(self, solver: Solver, part: Part, samples: range, at_once: int) -> torch.Tensor:
        def summed(start: int) -> tuple[torch.Tensor | float, int]:
            batch = self._load(part, samples[start : start + at_once])
            windows = len(batch.inputs)
            return solver.sums(scaled_batch(self._spec, batch)) if windows else 0.0, windows

        total = solver.zero_sums()
        for sums, windows in mapped(summed, range(0, len(samples), at_once)):
            total += sums
            self._windows += windows
            self._world.beat()
        return total

    @property
    def _drawn(self) -> int:
        fewest, most = _DRAWN_FOR_SUMS
        return min(most, fewest + len(self._table.folds.ends) // 64 * 128)

    def _load(self, part: Part, samples: range) -> Batch:
        if not self._any_series:
            return part.batch(samples)
        return Drawn(part, Order(self._drawn, self._drawn, self._settings.seed)).load(
            0, range(self._drawn), samples
        )


def recipe_for(member: Member, table: Table, settings: Settings, world: World, checkpoints: Path) -> Recipe:
    engine = {
        name: getattr(settings, name) for name in ("framework", "engine", "precision", "gpu_engine", "seed")
    }
    single = Single.build(table.problem, member, device=world.device, **engine)
    kind = (
        ClosedForm
        if isinstance(single.model, Solver)
        else Descent
        if isinstance(single.model, Network)
        else Recipe
    )
    return kind(single, table, settings, world, checkpoints)
