"""What the known inputs explain of a window, by a regression within that window.

It runs on surprises, so that a level, trend or season which an input merely shares counts for nothing.
"""

import numpy as np
import torch

from instep._models.contract import ModelSpec

_EFFECT = 0.6  # the usual size of a coefficient, in the window's scale
_BENDS = (-1.0, 0.0, 1.0)  # in standard deviations: load rises both in the cold and in the heat
_ITERATIONS = 8


class Effects(torch.nn.Module):
    surprising: torch.Tensor  # (lookback, rows): from a window to its surprises
    fading: (
        torch.Tensor
    )  # (lookback + horizon,) twice: a fading mean, since load follows several hours' weather

    def __init__(self, spec: ModelSpec, surprising: np.ndarray) -> None:
        super().__init__()
        self.spec, rows = spec, np.arange(spec.lookback + spec.horizon)
        age = (rows - rows[:, None]) / max(spec.season / 6, 1.5)
        fading = np.exp(-np.abs(age).clip(max=12)) * ((age >= 0) & (age < 12))
        for name, value in {"surprising": surprising, "fading": fading / fading.sum(0)}.items():
            self.register_buffer(name, torch.from_numpy(value.astype(np.float32)), persistent=False)

    def forward(self, x: torch.Tensor, seen: torch.Tensor, known: torch.Tensor) -> list[torch.Tensor]:
        """The effects over the lookback and over the horizon. Like `x`, each is (windows, columns, rows)."""
        lookback, known = self.spec.lookback, known.transpose(1, 2).contiguous()
        terms = torch.cat([known, known @ self.fading], 1)
        terms = torch.cat([terms, *((terms - bend).abs() / 2 for bend in _BENDS)], 1)
        terms = terms - terms[..., lookback - self.spec.season : lookback].mean(2, keepdim=True)
        surprises = terms[..., :lookback] @ self.surprising * seen.amax(1, keepdim=True)
        found = _coefficients(surprises, x @ self.surprising * seen, seen.sum(2, keepdim=True))
        return list((found @ terms).split([lookback, self.spec.horizon], 2))


def _coefficients(terms: torch.Tensor, values: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    """(windows, columns, terms), from the surprises (windows, terms, rows) and (windows, columns, rows).

    A ridge regression, by conjugate gradients, which an ONNX graph can hold.
    """
    products, left = terms @ terms.transpose(1, 2), values @ terms.transpose(1, 2)
    ridge = (_dot(values, values) + 1e-6) / (count + 0.1) / _EFFECT**2
    diagonal = terms.square().sum(2)[:, None] + ridge
    found, direction = torch.zeros_like(left), left / diagonal
    size = _dot(left, direction)
    for _ in range(_ITERATIONS):
        change = direction @ products + ridge * direction
        step = size / (_dot(direction, change) + 1e-20)
        found, left, before = found + step * direction, left - step * change, size
        size = _dot(left, left / diagonal)
        direction = left / diagonal + size / (before + 1e-20) * direction
    return found


def _dot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a * b).sum(-1, keepdim=True)
