"""`lstm` and `cnn` in tensor operations that do no work twice. They run on any device."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn.functional import linear

from instep._engines.cuda.graphs import GraphedNetwork
from instep._models.contract import ModelSpec, Windows
from instep._models.networks.cnn import WIDTH
from instep._models.networks.lstm import Lstm

FP32_SHARED_BYTES = 140 * 1024  # what the kernels need on chip in fp32: an A100 or H100 has it

# (projected, offsets, w_hidden, places, steps) -> the last hidden state
Recurrence = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, int], torch.Tensor]


class SharedLstm(GraphedNetwork):
    """Projects each row once, as kernels/tiles.py explains, and runs all time steps in one Triton kernel.

    Where that kernel cannot run, or where `kernels` is "cudnn", the module's cuDNN layer does.
    """

    def __init__(
        self, spec: ModelSpec, module: Lstm, precision: str, device: str, kernels: str = "triton"
    ) -> None:
        super().__init__(spec, module, precision, device)
        self.recurrence: Recurrence | None = None
        self._lstm: Any = module
        self._rows = 0
        wanted = self.weights.is_cuda and kernels == "triton"
        if wanted and _runs_kernels(device, precision):
            from instep._engines.cuda.recurrence import recurrence

            self.recurrence = recurrence

    def plan(self, inputs: Windows) -> int:
        """The rows in use, rounded up by at most a quarter, so that most batches share one graph."""
        if self.recurrence is None:
            return 0
        used = int(_advances(inputs).sum()) + inputs.length
        unit = 1 << max(0, used.bit_length() - 3)
        self._rows = -(-used // unit) * unit
        return self._rows

    def forecast(self, inputs: Windows) -> torch.Tensor:
        if self.recurrence is None:
            return super().forecast(inputs)
        (layer,), last = self._lstm.layers, inputs.length - 1
        places, rows = self._merged(inputs)
        projected = linear(rows.to(self.working_dtype), layer.weight_ih_l0)
        w_hidden = layer.weight_hh_l0.to(projected.dtype)
        projected = projected.to(self.weights.dtype)
        offsets = (layer.bias_ih_l0 + layer.bias_hh_l0).to(projected.dtype).expand(len(inputs), -1)
        if self.spec.anchor:
            offsets = offsets - projected.index_select(0, places + last)
        hidden = self.recurrence(projected, offsets.contiguous(), w_hidden, places, inputs.length)
        output = self._lstm.head(hidden.to(self.working_dtype)).to(self.weights.dtype)
        output = output.unflatten(1, self._lstm.forecast_shape)
        return (
            output + inputs.rows.index_select(0, inputs.starts + last)[:, None]
            if self.spec.anchor
            else output
        )

    def _merged(self, inputs: Windows) -> tuple[torch.Tensor, torch.Tensor]:
        """Each window's place among the rows in use, and those rows, with each stretch centred if anchored.

        No shape here depends on a value on the device, which a graph would forbid.
        """
        advances, last = _advances(inputs), inputs.length - 1
        places = advances.cumsum(0)
        at = torch.arange(self._rows, device=places.device)
        window = torch.searchsorted(places, at, right=True) - 1
        rows = inputs.rows.index_select(0, inputs.starts[window] + (at - places[window]).clamp_max(last))
        if self.spec.anchor:
            opens_stretch = torch.arange(len(inputs), device=places.device) * (advances == inputs.length)
            origins = inputs.starts[opens_stretch.cummax(0).values] + last
            rows = rows - inputs.rows.index_select(0, origins[window])
        return places, rows


def _runs_kernels(device: str, precision: str) -> bool:
    gpu = torch.cuda.get_device_properties(device)
    fits = precision != "fp32" or getattr(gpu, "shared_memory_per_block_optin", 0) >= FP32_SHARED_BYTES
    return fits and precision != "fp64" and gpu.major >= 8 and find_spec("triton") is not None


def _advances(inputs: Windows) -> torch.Tensor:
    """How many rows after the window before it each one begins, once unused rows are left out."""
    gaps = inputs.starts.diff(prepend=inputs.starts[:1])
    return gaps.masked_fill((gaps < 0) | (gaps > inputs.length), inputs.length)


class RecentRowsCnn(GraphedNetwork):
    """Copies out only the rows that the convolution reads."""

    def forecast(self, inputs: Windows) -> torch.Tensor:
        return super().forecast(Windows(inputs.rows, inputs.starts + (inputs.length - WIDTH), WIDTH))
