"""What the known inputs explain of a window, by a regression within that window.

It runs on surprises, so that a level, trend or season which an input merely shares counts for nothing.
"""

import numpy as np

from instep._models.arrays import Tensor, cast, contiguous, library, product
from instep._models.contract import ModelSpec
from instep._models.formulas.formula import Layer

_EFFECT = 0.6  # the usual size of a coefficient, in the window's scale
_BENDS = (-1.0, 0.0, 1.0)  # in standard deviations: load rises both in the cold and in the heat
_ITERATIONS = 8


class Effects(Layer):
    def __init__(self, spec: ModelSpec, surprising: np.ndarray) -> None:
        self.spec, rows = spec, np.arange(spec.lookback + spec.horizon)
        age = (rows - rows[:, None]) / max(spec.season / 6, 1.5)
        fading = np.exp(-np.abs(age).clip(max=12)) * ((age >= 0) & (age < 12))
        self.surprising: Tensor = surprising  # (used rows, rows): from a window to its surprises
        # A mean, since load follows several hours' weather.
        self.fading: Tensor = (fading / fading.sum(0))[:, spec.lookback - len(surprising) :]

    def forward(self, x: Tensor, seen: Tensor, known: Tensor) -> list[Tensor]:
        """The effects over the rows of `x` and the horizon. Like it, each is (windows, columns, rows)."""
        xp, lookback, known = library(x), len(self.surprising), contiguous(known.swapaxes(1, 2))
        terms = xp.concatenate([known[..., self.spec.lookback - lookback :], product(known, self.fading)], 1)
        terms = xp.concatenate([terms, *(abs(terms - bend) / 2 for bend in _BENDS)], 1)
        terms = terms - terms[..., max(lookback - self.spec.season, 0) : lookback].mean(2, keepdims=True)
        surprises = product(terms[..., :lookback], self.surprising) * xp.amax(seen, 1, keepdims=True)
        found = _coefficients(surprises, product(x, self.surprising) * seen, seen.sum(2, keepdims=True))
        effects = found @ terms
        return [effects[..., :lookback], effects[..., lookback:]]


def _coefficients(terms: Tensor, values: Tensor, count: Tensor) -> Tensor:
    """(windows, columns, terms), from the surprises (windows, terms, rows) and (windows, columns, rows).

    A ridge regression, by conjugate gradients, which an ONNX graph can hold. In float32 they would magnify
    rounding ten thousand times.
    """
    dtype, (terms, values, count) = (
        values.dtype,
        (cast(x, library(x).float64) for x in (terms, values, count)),
    )
    products, left = terms @ terms.swapaxes(1, 2), values @ terms.swapaxes(1, 2)
    ridge = (_dot(values, values) + 1e-6) / (count + 0.1) / _EFFECT**2
    diagonal = (terms**2).sum(2)[:, None] + ridge
    found, direction = library(left).zeros_like(left), left / diagonal
    size = _dot(left, direction)
    for _ in range(_ITERATIONS):
        change = direction @ products + ridge * direction
        step = size / (_dot(direction, change) + 1e-20)
        found, left, before = found + step * direction, left - step * change, size
        size = _dot(left, left / diagonal)
        direction = left / diagonal + size / (before + 1e-20) * direction
    return cast(found, dtype)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdims=True)
