"""The baseline as a model: repeat the last season, or with no season the last row."""

import torch

from instep._models.contract import ModelSpec


class LastSeason(torch.nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.rows = spec.lookback - spec.season + torch.arange(spec.horizon) % spec.season

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        return windows.index_select(1, self.rows)
