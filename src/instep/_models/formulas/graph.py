"""A graph filter: a node's forecast is a regression on its own past and on that of ever wider surroundings.

A disturbance spreads along the edges, so neighbours show what is coming, and their mean holds less noise than
any one of them.
"""

from statistics import NormalDist

import numpy as np

from instep._models.arrays import Tensor, flatten, permute, unflatten
from instep._models.contract import ModelSpec
from instep._models.formulas.blocks import block_means
from instep._models.formulas.formula import Formula

_STEPS = (0, 1, 2, 4, 8, 16, 64)  # of a lazy random walk
_MOST_REGRESSORS = 168


class GraphMap(Formula):
    stored = ("weight", "spread")

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        assert spec.adjacency is not None
        self.nodes, adjacency = len(spec.adjacency), np.abs(spec.adjacency).astype(float)
        self.signals = spec.columns // self.nodes
        edges = adjacency - np.diag(adjacency.diagonal())
        degrees = edges.sum(axis=1, keepdims=True)
        walk = np.divide(edges, 2 * degrees, out=np.zeros_like(edges), where=degrees > 0)
        walk += np.diag(1 - walk.sum(axis=1))
        means = max(3, min(12, _MOST_REGRESSORS // (len(_STEPS) * self.signals)))
        self.means: Tensor = block_means(spec, means)
        self.walks: Tensor = _orthogonal([np.linalg.matrix_power(walk, steps) for steps in _STEPS])
        self.near: Tensor = np.linalg.matrix_power(walk, 4)
        self.scores: Tensor = np.array([NormalDist().inv_cdf(level) for level in spec.quantiles])
        regressors = len(self.walks) * self.signals * len(self.means)
        self.weight: Tensor = np.zeros((regressors, spec.horizon * self.signals))
        self.spread: Tensor = np.zeros((spec.horizon, spec.columns))  # of the errors, over the movement

    def regressors(self, windows: Tensor) -> Tensor:
        """(windows, nodes, steps * signals * means). Columns hold one signal after another."""
        own = unflatten(self.means @ windows, 2, (self.signals, self.nodes))
        around = unflatten(own @ flatten(self.walks, 0, 1).T, 3, (len(self.walks), self.nodes))
        return flatten(permute(around, 0, 4, 3, 2, 1), 2)

    def movement(self, windows: Tensor) -> Tensor:
        """(windows, 1, columns): how far each node's surroundings have moved in the window."""
        own = abs(windows - windows.mean(1, keepdims=True)).mean(1)
        return flatten(unflatten(own, 1, (self.signals, self.nodes)) @ self.near.T, 1)[:, None]

    def forward(self, windows: Tensor) -> Tensor:
        by_node = unflatten(self.regressors(windows) @ self.weight, 2, (self.spec.horizon, self.signals))
        forecast = flatten(permute(by_node, 0, 2, 3, 1), 2)
        if not self.spec.quantiles:
            return forecast
        return forecast[..., None] + (self.spread * self.movement(windows))[..., None] * self.scores


def _orthogonal(walks: list[np.ndarray]) -> np.ndarray:
    """What each adds to those before it. Long walks are nearly alike, and their weights would cancel."""
    kept: list[np.ndarray] = []
    for walk in walks:
        new = walk - sum(other * np.vdot(other, walk) / len(walk) for other in kept)
        if np.linalg.norm(new) > 0.03 * np.linalg.norm(walk):
            kept.append(new * np.sqrt(len(walk)) / np.linalg.norm(new))
    return np.stack(kept)
