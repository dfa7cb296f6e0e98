"""A user's torch module, called on NumPy rows."""

from typing import Any

import torch
from numpy.typing import NDArray

from instep._base.errors import InputError


def precision_of(model: Any) -> str:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Give a torch.nn.Module.")
    return "float64" if any(weight.dtype == torch.float64 for weight in model.parameters()) else "float32"


class TorchNetwork:
    def __init__(self, module: torch.nn.Module, device: str, shaped: bool) -> None:
        """Unless the rows come `shaped`, a column of scalars is given as (rows, 1)."""
        self.module, self.device, self._shaped = module.to(device), device, shaped
        self.dtype = getattr(torch, precision_of(module))
        self._embeds = any(
            isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag) for part in module.modules()
        )

    def __call__(self, features: list[NDArray[Any]]) -> list[torch.Tensor]:
        inputs = []
        for array in features:
            tensor = torch.from_numpy(array if self._shaped or array.ndim > 1 else array[:, None])
            whole = self._embeds and not tensor.is_floating_point()
            inputs.append(tensor.to(self.device, torch.int64 if whole else self.dtype))
        outputs = self.module(*inputs)
        if isinstance(outputs, dict):
            return list(outputs.values())
        return list(outputs) if isinstance(outputs, list | tuple) else [outputs]

    def predict(self, features: list[NDArray[Any]]) -> list[NDArray[Any]]:
        if self.module.training:
            self.module.eval()
        with torch.inference_mode():
            return [output.to("cpu", torch.float64).numpy() for output in self(features)]
