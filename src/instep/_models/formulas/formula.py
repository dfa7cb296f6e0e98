"""A forward pass with its arrays. Training and export run it on torch's tensors, and serving on NumPy's."""

import copy
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np

from instep._base.errors import InputError
from instep._models.arrays import Tensor, like
from instep._models.contract import ModelSpec, Windows
from instep._models.transform import anchored


class Layer:
    """It is built with NumPy arrays as attributes, and answers to the names that a torch module does."""

    stored: tuple[str, ...] = ()  # the attributes that a run keeps. The others follow from them and the spec
    forward: Callable[..., Tensor]

    def __call__(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        return self.forward(*inputs, **named)

    def state_dict(self) -> dict[str, Tensor]:
        """With that of its layers. An array that two of them share has its first name."""
        named = [(name, getattr(self, name)) for name in self.stored]
        for name, part in vars(self).items():
            if isinstance(part, Layer):
                named += [(f"{name}.{inner}", value) for inner, value in part.state_dict().items()]
        return dict({id(value): (name, value) for name, value in reversed(named)}.values())

    def converted(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """A copy in which each array has been through `convert`."""
        other = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Layer):
                setattr(other, name, value.converted(convert))
            elif hasattr(value, "__dlpack__"):  # an array of either library
                setattr(other, name, convert(value))
        return other


class Formula(Layer):
    """A whole model."""

    dtype = "float64"  # in which it computes

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    @classmethod
    def restored(cls, spec: ModelSpec, state: Mapping[str, np.ndarray]) -> "Formula":
        formula = cls(spec)
        formula.load_state_dict(state)
        return formula

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        own = self.state_dict()
        check_fit(self.spec, {name: value.shape for name, value in own.items()}, state)
        for name, value in own.items():
            value[...] = like(state[name], value)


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


def check_fit(spec: ModelSpec, shapes: Mapping[str, tuple[int, ...]], state: Mapping[str, Tensor]) -> None:
    if shapes != {name: value.shape for name, value in state.items()}:
        raise InputError(
            f"The stored weights do not fit {spec.name}. "
            "Use the model, columns, lookback and horizon that they were trained with."
        )
