"""Optimizers on one flat buffer, and the learning rate at each step.

They equal `torch.optim`'s with its defaults, whose first use costs a second of imports on every rank.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.adam import adam


class Optimizer:
    """Plain gradient descent, and the base of the optimizers that keep `slots` for each weight."""

    slots: tuple[str, ...] = ()

    def __init__(self, weights: torch.Tensor) -> None:
        self._weights = weights
        self._state = {name: torch.zeros_like(weights) for name in self.slots}
        self._state["updates"] = torch.zeros((), dtype=torch.int64)

    def step(self, gradient: torch.Tensor, lr: float) -> None:
        """Update the weights."""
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
        # Fused, it makes one pass over memory in place of six. It counts this update itself.
        before = (self._state["updates"] - 1).to(self._weights.device, torch.float32)
        tensors = [self._weights], [gradient], [self._state["mean"]], [self._state["squares"]]
        settings: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
        adam(*tensors, [], [before], fused=True, lr=lr, amsgrad=False, maximize=False, **settings)


OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": Adam, "adagrad": Adagrad, "sgd": Optimizer}


def cosine_schedule(step: int, steps: int) -> float:
    """The share of the peak rate: a ramp over the first 5% of `steps`, then half a cosine down to 2%."""
    ramp = steps // 20
    if step < ramp:
        return (step + 1) / (ramp + 1)
    return 0.02 + 0.49 * (1 + math.cos(math.pi * (step - ramp) / (steps - ramp)))
