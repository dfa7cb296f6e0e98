"""A module that takes no gradient steps: one that `solve` fills in, or one with nothing to learn."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from instep._models.arrays import Tensor
from instep._models.contract import ModelSpec, Windows
from instep._models.formulas.formula import Formula, check_fit
from instep._models.transform import anchored

Array = NDArray[np.float64]
AnyFormula = TypeVar("AnyFormula", bound=Formula)


class SolvedModel:
    """`module` maps anchored windows to anchored forecasts, in `dtype` whatever the run's precision."""

    engine = "fast"
    dtype = torch.float64

    def __init__(self, spec: ModelSpec, module: Formula | torch.nn.Module) -> None:
        self.spec = spec
        self.module: Any = (
            in_torch(module, self.dtype)
            if isinstance(module, Formula)
            else module.to(self.dtype).requires_grad_(False).eval()
        )

    def predict(self, inputs: Windows) -> torch.Tensor:
        windows = inputs.copied_out().to("cpu", torch.float64)
        return anchored(self.module, self.spec, windows, inputs.beside, self.dtype).to(inputs.rows)

    def state(self) -> dict[str, torch.Tensor]:
        return {name: value.clone() for name, value in self.module.state_dict().items()}

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        check_fit(self.spec, {name: own.shape for name, own in self.module.state_dict().items()}, state)
        self.module.load_state_dict(state)


class FixedModel(SolvedModel):
    engine = "reference"
    dtype = torch.float32


def in_torch(formula: AnyFormula, dtype: torch.dtype) -> AnyFormula:
    def convert(values: Tensor) -> torch.Tensor:
        tensor = torch.as_tensor(values)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return formula.converted(convert)


def as_array(tensor: torch.Tensor) -> Array:
    return tensor.to("cpu", torch.float64).numpy()
