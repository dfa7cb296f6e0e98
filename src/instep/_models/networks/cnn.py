"""`cnn` as a plain module."""

import torch

from instep._base.errors import InputError
from instep._models.contract import ModelSpec
from instep._models.head import dense_head, forecast_shape

FILTERS = 256
WIDTH = 3


class Cnn(torch.nn.Module):
    """One convolution over the window's last rows, ReLU, and a dense head."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        if spec.lookback < WIDTH:
            raise InputError(
                f"The model cnn reads the last {WIDTH} rows, and lookback is {spec.lookback}. "
                f"Use a lookback of {WIDTH} or more."
            )
        self.conv = torch.nn.Conv1d(spec.columns, FILTERS, WIDTH)
        self.head = dense_head(FILTERS, spec)
        self.forecast_shape = forecast_shape(spec)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        features = self.conv(windows[:, -WIDTH:].transpose(1, 2)).squeeze(2).relu()
        return self.head(features).unflatten(1, self.forecast_shape)


def flops(spec: ModelSpec, run_length: int) -> float:
    return 2.0 * FILTERS * spec.columns * (2 * WIDTH + 3 * spec.horizon)
