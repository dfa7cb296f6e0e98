"""The few of `torch.nn`'s layers that a served network is built from, in NumPy."""

import math

import numpy as np

from instep._models.arrays import dense
from instep._models.formulas.formula import Layer

# Abramowitz and Stegun's 7.1.26: erfc(x) = exp(-x^2) times this polynomial in t, within 1.5e-7.
_ERFC = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_ERFC_RATE = 0.3275911  # t = 1 / (1 + rate x)


class Linear(Layer):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        self.weight, self.bias = np.zeros((outputs, inputs)), np.zeros(outputs) if bias else None
        self.stored = ("weight", "bias") if bias else ("weight",)

    def forward(self, x: np.ndarray) -> np.ndarray:
        return dense(x, self.weight, self.bias)


class GELU(Layer):
    def forward(self, x: np.ndarray) -> np.ndarray:
        """max(x, 0) - |x| erfc(|x| / sqrt 2) / 2. NumPy has no erfc, and SciPy is slow to import."""
        size = abs(x) * math.sqrt(0.5)
        if x.dtype == np.float64:
            tail = np.vectorize(math.erfc, [float])(size)
        else:
            t, tail = 1 / (1 + _ERFC_RATE * size), np.zeros_like(x)
            for coefficient in _ERFC:
                tail += coefficient
                tail *= t
            tail *= np.exp(-(np.minimum(size, 8) ** 2))  # beyond that it would be subnormal, and slow
        return np.maximum(x, 0) - math.sqrt(0.5) * size * tail


class Sequential(Layer):
    def __init__(self, *layers: Layer) -> None:
        vars(self).update({str(place): layer for place, layer in enumerate(layers)})

    def forward(self, x: np.ndarray) -> np.ndarray:
        for layer in vars(self).values():
            x = layer(x)
        return x
