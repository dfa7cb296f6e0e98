"""The reference engine: any torch module, on copied-out windows, with autograd. It is the oracle."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from instep._base.errors import InputError
from instep._engines.autograd.flat import FlatWeights
from instep._models.contract import Batch, ModelSpec, Windows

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
        self.working_dtype = PRECISIONS[precision]
        self.module = module.to(device=device, dtype=self.working_dtype)
        self._working = [value for value in self.module.parameters() if value.requires_grad]

    def forecast(self, inputs: Windows) -> torch.Tensor:
        """(windows, horizon, columns) in the master precision, from inputs in that precision."""
        windows = inputs.copied_out()
        last = windows[:, -1:]
        output = self.module((windows - last if self.spec.anchor else windows).to(self.working_dtype))
        expected = (len(inputs), self.spec.horizon, self.spec.columns)
        if not isinstance(output, torch.Tensor) or output.shape != expected:
            found = tuple(output.shape) if isinstance(output, torch.Tensor) else f"a {type(output).__name__}"
            raise InputError(
                f"The model {self.spec.name} returned {found} for an input of {tuple(windows.shape)}. "
                f"It must return a tensor of (windows, horizon, columns) = {expected}."
            )
        output = output.to(self.weights.dtype)
        return output + last if self.spec.anchor else output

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
        error = forecast - self._resident(batch.targets).copied_out()
        if batch.scored is not None:
            scored = Windows(batch.scored, batch.targets.starts, batch.targets.length)
            error = error * scored.copied_out().to(error)
        return error.square().sum() / (self.spec.horizon * self.spec.columns)

    def _resident(self, windows: Windows) -> Windows:
        """The windows on this device, in the master precision. The table may be huge, and is not copied."""
        if (windows.rows.dtype, windows.rows.device) == (self.weights.dtype, self.weights.device):
            return Windows(windows.rows, windows.starts.to(self.weights.device), windows.length)
        rows = windows.copied_out().flatten(0, 1).to(self.weights).contiguous()
        return Windows(rows, torch.arange(len(windows), device=rows.device) * windows.length, windows.length)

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
