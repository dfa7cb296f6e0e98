"""The baseline as a model: repeat the last season, or with no season the last row."""

import numpy as np

from instep._models.arrays import Tensor, take
from instep._models.contract import ModelSpec
from instep._models.formulas.formula import Formula


class LastSeason(Formula):
    dtype = "float32"

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.rows = spec.lookback - spec.season + np.arange(spec.horizon) % spec.season

    def forward(self, windows: Tensor) -> Tensor:
        return take(windows, self.rows, 1)
