"""A forecasting network with its windows and optimizer, as the training loop sees it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import torch

from instep._base.workers import mapped
from instep._forecast.config.settings import Settings
from instep._forecast.fit.samplers import Drawn, EachOnce
from instep._models.catalog import entry
from instep._models.contract import Batch, ModelSpec, Network
from instep._models.transform import scaled_batch
from instep._runs.tensors import group_of, grouped
from instep._training.optimizers import OPTIMIZERS, cosine_schedule

_CELLS_AT_ONCE, _STEPS_AT_ONCE = 1 << 20, 10


class WindowLearner:
    tallies = 2

    def __init__(
        self,
        network: Network,
        spec: ModelSpec,
        sampler: EachOnce | Drawn,
        settings: Settings,
        validate: Callable[[], tuple[float, float] | None],
    ) -> None:
        """`validate` gives the mean squared error, and the loss by which the best epoch is chosen."""
        self._network, self._spec, self._sampler, self._settings = network, spec, sampler, settings
        self._validate, self._order = validate, sampler.order
        self._decay = entry(spec.name).decay / math.sqrt(len(sampler.part) * spec.columns + 100)
        self._optimizer = OPTIMIZERS[settings.optimizer](network.weights)
        # For each slice of a batch that this rank takes: the prepared steps at hand, and those to come.
        self._ready: dict[int, dict[tuple[int, int], Any]] = {}
        self._coming: dict[int, Iterator[dict[tuple[int, int], Any]]] = {}
        self.gradient = network.gradient
        self.best_weights: dict[str, torch.Tensor] = {}
        self.best_epoch = 0
        self.best_error = math.inf

    def load(self, epoch: int, batch: range, part: int, parts: int) -> Batch | None:
        positions = self._sampler.part.slice_of(batch, part, parts)
        if not positions:
            return None
        if not (isinstance(self._sampler, Drawn) and hasattr(self._network, "prepared")):
            samples = self._sampler.load(epoch, batch, positions)
            return scaled_batch(self._spec, samples) if len(samples.inputs) else None
        at = epoch, self._order.step_at(batch.start)
        if part not in self._coming:
            self._coming[part] = self._prepared_from(at, self._sampler, self._network.prepared, part, parts)
        while at not in self._ready.get(part, ()):
            self._ready[part] = next(self._coming[part])
        return self._ready[part][at]

    def _prepared_from(
        self, first: tuple[int, int], sampler: Drawn, prepared: Callable, part: int, parts: int
    ) -> Iterator[dict[tuple[int, int], Any]]:
        """Several steps at once, by epoch and step. For one, calling torch costs more than what it computes.

        The same steps go together at any rank count and after a resume, so `exact` holds.
        """
        spec, order = self._spec, self._order
        cells = (spec.lookback + spec.horizon) * (1 + spec.past + spec.known) * order.batch_size
        together = min(max(1, _CELLS_AT_ONCE * parts // cells), _STEPS_AT_ONCE)

        def group(start: tuple[int, int]) -> dict[tuple[int, int], Any]:
            epoch, steps = start[0], range(order.steps)[start[1] :][:together]
            slices = [(batch, sampler.part.slice_of(batch, part, parts)) for batch in map(order.batch, steps)]
            windows, sizes = sampler.load_together(epoch, slices)
            ready = prepared(windows, sizes) if any(sizes) else sizes
            return {
                (epoch, at): own if size else None for at, size, own in zip(steps, sizes, ready, strict=True)
            }

        starts = product(range(self._settings.epochs or 0), range(0, order.steps, together))
        return mapped(group, (start for start in starts if (start[0], start[1] + together) > first))

    def backward(self, samples: Batch, scale: float) -> Sequence[float]:
        return self._network.backward(samples, scale), len(samples.inputs)

    def update(self, gradient: torch.Tensor, step: int) -> None:
        if self._decay:
            self._network.weights.mul_(1 - self._decay * self._lr(step))
        self._optimizer.step(gradient, self._lr(step))

    def end_epoch(self, epoch: int, totals: Sequence[float]) -> dict[str, Any]:
        mse, error = self._validate() or (None, None)
        if error is None or error < self.best_error:
            self.best_weights = {name: tensor.clone() for name, tensor in self._network.state().items()}
            self.best_epoch, self.best_error = epoch + 1, math.inf if error is None else error
        own = {} if error == mse else {"val_loss": error}
        return {"val_mse": mse, **own, "lr": self._lr((epoch + 1) * self._order.steps - 1)}

    def first_bad_tensor(self, gradient: torch.Tensor) -> str:
        if name := self._first_not_finite():
            return f"the weight {name} is not finite"
        # Only the network knows which part of the flat buffer has which name.
        weights = self._network.weights.clone()
        self._network.weights.copy_(gradient)
        name = self._first_not_finite()
        self._network.weights.copy_(weights)
        if name:
            return f"the gradient of {name} is not finite"
        return f"the forecast overflows: the largest weight is {float(weights.abs().max()):.3g}"

    def state(self) -> dict[str, torch.Tensor]:
        groups = {
            "weights": self._network.state(),
            "best": self.best_weights,
            "optimizer": self._optimizer.state(),
            "choice": {"best": torch.tensor([self.best_epoch, self.best_error], dtype=torch.float64)},
        }
        return grouped(groups)

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        self._network.load_state(group_of(state, "weights"))
        self._optimizer.load_state(group_of(state, "optimizer"))
        self.best_weights = group_of(state, "best")
        epoch, self.best_error = state["choice/best"].tolist()
        self.best_epoch = int(epoch)

    def _lr(self, step: int) -> float:
        settings = self._settings
        assert settings.lr and settings.epochs
        if settings.schedule == "constant":
            return settings.lr
        return settings.lr * cosine_schedule(step, settings.epochs * self._order.steps)

    def _first_not_finite(self) -> str | None:
        return next(
            (name for name, value in self._network.state().items() if not value.isfinite().all()), None
        )
