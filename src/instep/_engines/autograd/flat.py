"""A module's parameters as one flat vector, beside a flat gradient: one optimizer step, one reduction."""

from collections.abc import Mapping

import torch

from instep._base.errors import InputError, listing
from instep._models.contract import ModelSpec

_BF16 = ("avx512bf16", "amx-bf16", "bf16")  # by LLVM's names; the last is Arm's
_INSTRUCTIONS = {"amp": _BF16, "bf16": _BF16, "fp16": ("amx-fp16", "fullfp16")}


class FlatWeights:
    """The base of every torch engine. `weight[name]` and `grad[name]` are views of the flat vectors.

    `emulated`: its 16-bit numbers are multiplied in float32, so its speed says nothing of that precision's.
    """

    def __init__(self, module: torch.nn.Module, precision: str, device: str = "cpu") -> None:
        learned = {name: value for name, value in module.named_parameters() if value.requires_grad}
        if not learned:
            raise InputError(f"The model {type(module).__name__} has no parameter to learn.")
        dtype = torch.float64 if precision == "fp64" else torch.float32
        self._shapes = {name: value.shape for name, value in learned.items()}
        self.weights = torch.cat([value.detach().flatten().to(device, dtype) for value in learned.values()])
        self.gradient = torch.zeros_like(self.weights)
        self.weight = self.views(self.weights)
        self.grad = self.views(self.gradient)
        self.emulated = precision in _INSTRUCTIONS and not _can_multiply(precision, device)

    @staticmethod
    def supports(spec: ModelSpec, precision: str) -> bool:
        """Whether a fast engine computes this problem."""
        return spec.is_plain

    def views(self, flat: torch.Tensor) -> dict[str, torch.Tensor]:
        pieces = flat.split([shape.numel() for shape in self._shapes.values()])
        return {
            name: piece.view(self._shapes[name]) for name, piece in zip(self._shapes, pieces, strict=True)
        }

    def state(self) -> dict[str, torch.Tensor]:
        return {name: value.to("cpu", copy=True) for name, value in self._stored().items()}

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        own = self._stored()
        misfits = [name for name in own if name not in state or state[name].shape != own[name].shape]
        misfits += [name for name in state if name not in own]
        if misfits:
            raise InputError(
                f"The stored weights do not fit this model: {listing(misfits)} differ in name or shape. "
                "Use the model, columns, lookback and horizon that they were trained with."
            )
        for name, value in own.items():
            value.copy_(state[name])

    def _stored(self) -> dict[str, torch.Tensor]:
        return self.weight


def _can_multiply(precision: str, device: str) -> bool:
    if device.startswith("cuda"):
        return precision != "bf16" or torch.cuda.get_device_capability(device) >= (8, 0)
    from instep._jit.target import this_cpu

    return this_cpu(precision).has(*_INSTRUCTIONS[precision])
