"""A window as a few means."""

import numpy as np

from instep._models.contract import ModelSpec


def block_means(spec: ModelSpec, count: int, span: int | None = None) -> np.ndarray:
    """B: (means, lookback). The blocks grow with age. Anchored, each mean is less the last row."""
    span = min(span or spec.lookback, spec.lookback) - spec.anchor
    steps = np.arange(1 + (count := min(count, span)))
    edges = spec.anchor + steps + np.round((span - count) * (steps / max(count, 1)) ** 2)
    ages = np.arange(spec.lookback)[::-1]
    means = ((edges[:-1, None] <= ages) & (ages < edges[1:, None])) / np.diff(edges)[:, None]
    means[:, -1] -= spec.anchor
    return means
