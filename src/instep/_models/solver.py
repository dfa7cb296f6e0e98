"""What the closed-form models share: prediction and storage around a module that `solve` fills in."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from instep._base.errors import InputError
from instep._models.contract import ModelSpec, Windows

Array = NDArray[np.float64]


class SolvedModel:
    """`module` maps anchored windows to anchored forecasts, in float64 whatever the run's precision."""

    engine = "fast"

    def __init__(self, spec: ModelSpec, module: torch.nn.Module) -> None:
        self.spec = spec
        self.module = module.double().requires_grad_(False)

    def predict(self, inputs: Windows) -> torch.Tensor:
        windows = inputs.copied_out().to("cpu", torch.float64)
        anchor = windows[:, -1:].clone() if self.spec.anchor else 0.0
        return self.module(windows.sub_(anchor)).add_(anchor).to(inputs.rows)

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


def as_array(tensor: torch.Tensor) -> Array:
    return tensor.to("cpu", torch.float64).numpy()
