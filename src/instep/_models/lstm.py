"""`lstm` and `stacked-lstm` as plain modules."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from instep._models.contract import ModelSpec
from instep._models.head import dense_head

WIDTHS = {"lstm": (64,), "stacked-lstm": (512, 256, 128, 64)}


class Lstm(torch.nn.Module):
    """LSTM layers, and a dense head on the last layer's last hidden state."""

    def __init__(self, spec: ModelSpec, widths: Sequence[int]) -> None:
        super().__init__()
        sizes = pairwise([spec.columns, *widths])
        self.layers = torch.nn.ModuleList(torch.nn.LSTM(*size, batch_first=True) for size in sizes)
        self.head = dense_head(widths[-1], spec)
        self.forecast_shape = (spec.horizon, spec.columns)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            windows, _ = layer(windows)
        return self.head(windows[:, -1]).unflatten(1, self.forecast_shape)


def single(spec: ModelSpec) -> Lstm:
    return Lstm(spec, WIDTHS["lstm"])


def stacked(spec: ModelSpec) -> Lstm:
    return Lstm(spec, WIDTHS["stacked-lstm"])


def flops(spec: ModelSpec, run_length: int) -> float:
    """A product is computed three times (forward, two gradients), or twice where its input is data."""
    widths = WIDTHS[spec.name]
    rows = (spec.lookback + run_length - 1) / run_length
    first = 2 * rows * spec.columns * 4 * widths[0]
    between = 3 * spec.lookback * sum(below * 4 * above for below, above in pairwise(widths))
    recurrent = 3 * (spec.lookback - 1) * sum(width * 4 * width for width in widths)
    head = 3 * widths[-1] * spec.horizon * spec.columns
    return 2.0 * (first + between + recurrent + head)
