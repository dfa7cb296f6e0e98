"""Optimizers on one flat buffer, and the learning rate at each step.

They equal `torch.optim`'s with its defaults, whose first use costs a second of imports on every rank.
"""

import math
from collections.abc import Mapping

import torch


class Optimizer:
    """Plain gradient descent, and the base of the optimizers that keep `slots` for each weight."""

    slots: tuple[str, ...] = ()

    def __init__(self, weights: torch.Tensor) -> None:
        self._weights = weights
        self._state = {name: torch.zeros_like(weights) for name in self.slots}
        self._state["updates"] = torch.zeros((), dtype=torch.int64)

    def step(self, gradient: torch.Tensor, lr: float) -> None:
        """Update the weights. `gradient` is used as scratch space."""
        self._state["updates"] += 1
        self._move(gradient, lr)

    def state(self) -> dict[str, torch.Tensor]:
        return self._state

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in self._state.items():
            tensor.copy_(state[name])

    def _move(self, gradient: torch.Tensor, lr: float) -> None:
        self._weights.add_(gradient, alpha=-lr)


class Adagrad(Optimizer):
    slots = ("squares",)

    def _move(self, gradient: torch.Tensor, lr: float) -> None:
        squares = self._state["squares"].addcmul_(gradient, gradient)
        self._weights.addcdiv_(gradient, squares.sqrt().add_(1e-10), value=-lr)


class Adam(Optimizer):
    slots = ("mean", "squares")

    def _move(self, gradient: torch.Tensor, lr: float) -> None:
        updates = int(self._state["updates"])
        mean = self._state["mean"].lerp_(gradient, 0.1)
        squares = self._state["squares"].mul_(0.999).addcmul_(gradient, gradient, value=0.001)
        # m / (sqrt(v) / c + eps) = c m / (sqrt(v) + c eps), which saves a pass.
        correction = math.sqrt(1 - 0.999**updates)
        spread = torch.sqrt(squares, out=gradient).add_(1e-8 * correction)
        self._weights.addcdiv_(mean, spread, value=-lr * correction / (1 - 0.9**updates))


OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": Adam, "adagrad": Adagrad, "sgd": Optimizer}


def cosine_schedule(step: int, steps: int) -> float:
    """The share of the peak rate: a ramp over the first 5% of `steps`, then half a cosine down to 2%."""
    ramp = steps // 20
    if step < ramp:
        return (step + 1) / (ramp + 1)
    return 0.02 + 0.49 * (1 + math.cos(math.pi * (step - ramp) / (steps - ramp)))
