"""A module that takes no gradient steps: one that `solve` fills in, or one with nothing to learn."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from instep._base.errors import InputError
from instep._models.contract import ModelSpec, Windows
from instep._models.transform import anchored

Array = NDArray[np.float64]


class SolvedModel:
    """`module` maps anchored windows to anchored forecasts, in `dtype` whatever the run's precision."""

    engine = "fast"
    dtype = torch.float64

    def __init__(self, spec: ModelSpec, module: torch.nn.Module) -> None:
        self.spec = spec
        self.module = module.to(self.dtype).requires_grad_(False).eval()

    def predict(self, inputs: Windows) -> torch.Tensor:
        windows = inputs.copied_out().to("cpu", torch.float64)
        return anchored(self.module, self.spec, windows, inputs.beside, self.dtype).to(inputs.rows)

    def state(self) -> dict[str, torch.Tensor]:
        return {name: value.clone() for name, value in self.module.state_dict().items()}

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        shapes = {name: value.shape for name, value in self.module.state_dict().items()}
        if shapes != {name: value.shape for name, value in state.items()}:
            raise InputError(
                f"The stored weights do not fit {self.spec.name}. "
                "Use the model, columns, lookback and horizon that they were trained with."
            )
        self.module.load_state_dict(state)


class FixedModel(SolvedModel):
    engine = "reference"
    dtype = torch.float32


def as_array(tensor: torch.Tensor) -> Array:
    return tensor.to("cpu", torch.float64).numpy()
