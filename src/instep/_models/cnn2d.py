"""`cnn2d` as a plain module, and its fast engine."""

import torch

from instep._models.contract import ModelSpec, Windows
from instep._models.head import dense_head
from instep._models.reference import ReferenceNetwork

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


class FastCnn2d(ReferenceNetwork):
    """A convolution with one output channel leaves a CPU's matrix units idle, so this uses one product.

    The channels are equal, so their kernels add to one, K. With P = K' X for the window X, output j is the
    sum over k of P[k, j + k]. Reading P with rows one cell longer lines those diagonals up as columns.
    """

    engine = "fast"
    module: Cnn2d

    def forecast(self, inputs: Windows) -> torch.Tensor:
        conv, head, columns = self.module.conv, self.module.head, self.spec.columns
        windows = inputs.copied_out()
        last = windows[:, -1:].clone()
        if self.spec.anchor:
            windows -= last
        kernel = conv.weight.sum((0, 1)).T
        products = torch.bmm(kernel.expand(len(windows), -1, -1), windows.to(self.working_dtype))
        skewed = torch.nn.functional.pad(products.flatten(1), (0, len(kernel))).unflatten(
            1, (-1, columns + 1)
        )
        features = skewed[:, :, : head.in_features].sum(1) + conv.bias
        output = head(features).unflatten(1, self.module.forecast_shape).to(self.weights.dtype)
        return output + last if self.spec.anchor else output


def flops(spec: ModelSpec, run_length: int) -> float:
    width = kernel_width(spec)
    return 2.0 * spec.columns * (2 * spec.lookback * width + 3 * (spec.columns - width + 1) * spec.horizon)
