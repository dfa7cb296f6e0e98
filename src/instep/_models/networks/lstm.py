"""`lstm` and `stacked-lstm` as plain modules."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from instep._models.arrays import joined
from instep._models.contract import ModelSpec
from instep._models.head import dense_head, forecast_shape

WIDTHS = {"lstm": (64,), "stacked-lstm": (512, 256, 128, 64)}


class Lstm(torch.nn.Module):
    """LSTM layers, and a dense head on the last layer's last hidden state."""

    def __init__(self, spec: ModelSpec, widths: Sequence[int]) -> None:
        super().__init__()
        sizes = pairwise([spec.columns, *widths])
        self.layers = torch.nn.ModuleList(torch.nn.LSTM(*size, batch_first=True) for size in sizes)
        self.head = dense_head(widths[-1], spec)
        self.forecast_shape = forecast_shape(spec)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            windows, _ = layer(windows)
        return self.head(windows[:, -1]).unflatten(1, self.forecast_shape)


class InformedLstm(Lstm):
    """The layers also read the inputs. A second head, shared by the leads, reads each one's known inputs."""

    def __init__(self, spec: ModelSpec, widths: Sequence[int]) -> None:
        super().__init__(spec, widths)
        self.spec = spec
        self.layers[0] = torch.nn.LSTM(
            spec.columns + spec.past + spec.known + spec.static, widths[0], batch_first=True
        )
        self.lead = torch.nn.Parameter(torch.zeros(spec.horizon, widths[-1]))
        self.lead_head = torch.nn.Sequential(
            torch.nn.Linear(2 * spec.known + widths[-1], widths[-1]),
            torch.nn.GELU(),
            torch.nn.Linear(widths[-1], spec.columns * (len(spec.quantiles) or 1)),
        )

    def forward(  # type: ignore[override]
        self, windows: torch.Tensor, past: torch.Tensor, known: torch.Tensor, static: torch.Tensor
    ) -> torch.Tensor:
        before, ahead = known[:, : self.spec.lookback], known[:, self.spec.lookback :]
        rows = joined(windows, past, before, static[:, None].expand(-1, self.spec.lookback, -1))
        for layer in self.layers:
            rows, _ = layer(rows)
        leads = joined(ahead, ahead - before[:, -1:], rows[:, -1:] + self.lead)
        output = self.head(rows[:, -1]).unflatten(1, self.forecast_shape)
        return output + self.lead_head(leads).unflatten(2, self.forecast_shape[1:])


def build(spec: ModelSpec) -> Lstm:
    return (InformedLstm if spec.has_inputs else Lstm)(spec, WIDTHS[spec.name])


def flops(spec: ModelSpec, run_length: int) -> float:
    """A product is computed three times (forward, two gradients), or twice where its input is data."""
    widths = WIDTHS[spec.name]
    rows = (spec.lookback + run_length - 1) / run_length
    first = 2 * rows * spec.columns * 4 * widths[0]
    between = 3 * spec.lookback * sum(below * 4 * above for below, above in pairwise(widths))
    recurrent = 3 * (spec.lookback - 1) * sum(width * 4 * width for width in widths)
    head = 3 * widths[-1] * spec.horizon * spec.columns
    return 2.0 * (first + between + recurrent + head)
