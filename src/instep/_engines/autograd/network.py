"""The reference engine: any torch module, on copied-out windows, with autograd. It is the oracle."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from instep._engines.autograd.flat import FlatWeights
from instep._models.contract import Batch, ModelSpec, Windows
from instep._models.losses import loss_named
from instep._models.transform import anchored

# The type of the module's own parameters. `amp` keeps float32 ones and lets autocast choose by operator.
PRECISIONS = {
    "fp32": torch.float32,
    "fp64": torch.float64,
    "amp": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


class ReferenceNetwork(FlatWeights):
    """Runs a working copy of the master weights, in the working precision.

    The anchor, the loss and the gradient stay in the master precision. A subclass with a faster way to
    the same forecast overrides `forecast`.
    """

    engine = "reference"

    def __init__(
        self, spec: ModelSpec, module: torch.nn.Module, precision: str = "fp32", device: str = "cpu"
    ) -> None:
        super().__init__(module, precision, device)
        self.spec = spec
        self.precision = precision
        self._errors = loss_named(spec.loss)
        self.working_dtype = PRECISIONS[precision]
        self.module = module.to(device=device, dtype=self.working_dtype)
        self._working = [value for value in self.module.parameters() if value.requires_grad]

    def forecast(self, inputs: Windows) -> torch.Tensor:
        """(windows, horizon, columns) in the master precision, from inputs in that precision."""
        return anchored(self.module, self.spec, inputs.copied_out(), inputs.beside, self.working_dtype)

    def predict(self, inputs: Windows) -> torch.Tensor:
        with torch.no_grad(), self._running(training=False):
            return self.forecast(self._resident(inputs)).to(inputs.rows)

    def backward(self, batch: Batch, scale: float) -> float:
        return self._step(batch, scale).item()

    def _step(self, batch: Batch, scale: float | torch.Tensor) -> torch.Tensor:
        """Nothing here waits for the device, so that a CUDA graph can hold it."""
        with torch.enable_grad():
            loss = self._loss(batch)
            gradients = torch.autograd.grad(loss * scale, self._working, allow_unused=True)
        for view, gradient in zip(self.grad.values(), gradients, strict=True):
            if gradient is None:
                view.zero_()
            else:
                view.copy_(gradient)
        return loss.detach()

    def _loss(self, batch: Batch) -> torch.Tensor:
        with self._running(training=True):
            forecast = self.forecast(self._resident(batch.inputs))
        errors = self._errors(forecast, self._resident(batch.targets).copied_out(), self.spec.quantiles)
        if (scored := batch.scored_cells()) is not None:
            errors = errors * scored.to(errors)
        return errors.sum() / errors.shape[1:].numel()

    def _resident(self, windows: Windows) -> Windows:
        """The windows on this device, in the master precision. The table may be huge, and is not copied."""
        if (windows.rows.dtype, windows.rows.device) == (self.weights.dtype, self.weights.device):
            return replace(windows, starts=windows.starts.to(self.weights.device))
        return self._resident(Windows.of(windows.copied_out().to(self.weights), windows.beside))

    @contextmanager
    def _running(self, *, training: bool) -> Iterator[None]:
        self.module.train(training)
        for working, master in zip(self._working, self.weight.values(), strict=True):
            working.data.copy_(master)
        if self.precision != "amp":
            yield
            return
        device = self.weights.device.type
        onednn: Any = torch.backends.mkldnn
        enabled = onednn.enabled
        # Under autocast, nn.LSTM goes to oneDNN, which refuses bfloat16 on a CPU without AVX-512.
        onednn.enabled = enabled and torch.backends.cpu.get_cpu_capability() == "AVX512"
        try:
            with torch.autocast(device, dtype=autocast_dtype(device), cache_enabled=False):
                yield
        finally:
            onednn.enabled = enabled

    def _stored(self) -> dict[str, torch.Tensor]:
        """The learned weights, and the buffers and frozen parameters that a user's module may have."""
        learned = {id(value) for value in self._working}
        everything = self.module.state_dict(keep_vars=True)
        return self.weight | {name: kept.data for name, kept in everything.items() if id(kept) not in learned}


def autocast_dtype(device_type: str) -> torch.dtype:
    """bfloat16, which cannot overflow, except on GPUs from before Ampere, which lack it."""
    old_gpu = device_type == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    return torch.float16 if old_gpu else torch.bfloat16
