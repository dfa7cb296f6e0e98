"""A forward pass with its arrays. Training and export run it on torch's tensors, and serving on NumPy's."""

import copy
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, Self

import numpy as np

from instep._base.errors import InputError
from instep._models.arrays import Tensor, like
from instep._models.contract import ModelSpec, Windows
from instep._models.transform import anchored


class Formula:
    """It is built with NumPy arrays as attributes, and answers to the names that a torch module does."""

    stored: tuple[str, ...] = ()  # the attributes that a run keeps. The others follow from them and the spec
    dtype = "float64"  # in which it computes
    forward: Callable[..., Tensor]

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    @classmethod
    def restored(cls, spec: ModelSpec, state: Mapping[str, np.ndarray]) -> "Formula":
        formula = cls(spec)
        formula.load_state_dict(state)
        return formula

    def __call__(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        return self.forward(*inputs, **named)

    def state_dict(self) -> dict[str, Tensor]:
        return {name: attrgetter(name)(self) for name in self.stored}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        check_fit(self.spec, own := self.state_dict(), state)
        for name, value in own.items():
            value[...] = like(state[name], value)

    def converted(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """A copy in which each array has been through `convert`."""
        other = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Formula):
                setattr(other, name, value.converted(convert))
            elif hasattr(value, "shape") and value.shape:
                setattr(other, name, convert(value))
        return other


class Served:
    """A stored model in NumPy."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula.converted(
            lambda own: own.astype(formula.dtype, copy=False) if own.dtype.kind == "f" else own
        )

    def predict(self, inputs: Windows) -> np.ndarray:
        formula = self.formula
        return anchored(formula, formula.spec, inputs.copied_out(), inputs.beside, formula.dtype)

    def state(self) -> dict[str, Tensor]:
        return self.formula.state_dict()

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.formula.load_state_dict(state)


def check_fit(spec: ModelSpec, own: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    if own.keys() != stored.keys() or any(tuple(own[name].shape) != stored[name].shape for name in own):
        raise InputError(
            f"The stored weights do not fit {spec.name}. "
            "Use the model, columns, lookback and horizon that they were trained with."
        )
