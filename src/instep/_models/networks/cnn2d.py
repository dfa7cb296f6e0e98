"""`cnn2d` as a plain module."""

import torch

from instep._models.contract import ModelSpec
from instep._models.head import dense_head

CHANNELS = 4


def kernel_width(spec: ModelSpec) -> int:
    """Square where the data is wide enough. Otherwise half the columns, which leaves several outputs."""
    return spec.lookback if spec.columns >= spec.lookback else (spec.columns + 1) // 2


class Cnn2d(torch.nn.Module):
    """The window as an image with equal channels, one kernel as tall as the image, and a dense head."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.conv = torch.nn.Conv2d(CHANNELS, 1, (spec.lookback, kernel_width(spec)))
        self.head = dense_head(spec.columns - kernel_width(spec) + 1, spec)
        self.forecast_shape = (spec.horizon, spec.columns)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        image = windows.unsqueeze(1).expand(-1, CHANNELS, -1, -1)
        return self.head(self.conv(image).flatten(1)).unflatten(1, self.forecast_shape)


def flops(spec: ModelSpec, run_length: int) -> float:
    width = kernel_width(spec)
    return 2.0 * spec.columns * (2 * spec.lookback * width + 3 * (spec.columns - width + 1) * spec.horizon)
