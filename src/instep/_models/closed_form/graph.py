"""A graph filter: a node's forecast is a regression on its own past and on that of ever wider surroundings.

The weights are shared by all nodes, so they are few and have a closed form. A disturbance spreads along
the edges, so neighbours show what is coming, and their mean holds less noise than any one of them.
"""

from statistics import NormalDist

import numpy as np
import torch

from instep._base.errors import InputError
from instep._models.closed_form.noise import AcrossColumns, block_means
from instep._models.contract import ModelSpec
from instep._models.solver import Array, as_array

MOST_NODES = 2048
_STEPS = (0, 1, 2, 4, 8, 16, 64)  # of a lazy random walk
_MOST_REGRESSORS = 168
_ENOUGH_SAMPLES = 1 << 18  # windows times nodes


def _orthogonal(walks: list[Array]) -> Array:
    """What each adds to those before it. Long walks are nearly alike, and their weights would cancel."""
    kept: list[Array] = []
    for walk in walks:
        new = walk - sum(other * np.vdot(other, walk) / len(walk) for other in kept)
        if np.linalg.norm(new) > 0.03 * np.linalg.norm(walk):
            kept.append(new * np.sqrt(len(walk)) / np.linalg.norm(new))
    return np.stack(kept)


class GraphMap(torch.nn.Module):
    walks: torch.Tensor  # (steps, nodes, nodes)
    near: torch.Tensor  # (nodes, nodes)
    means: torch.Tensor  # (means, lookback)
    weight: torch.Tensor  # (steps * signals * means, horizon * signals)
    spread: torch.Tensor  # (horizon, columns): of the errors, as a share of the window's movement
    scores: torch.Tensor  # of the quantiles, under the normal law

    def __init__(self, spec: ModelSpec, adjacency: Array) -> None:
        super().__init__()
        self.spec, self.signals = spec, spec.columns // len(adjacency)
        edges = adjacency - np.diag(adjacency.diagonal())
        degrees = edges.sum(axis=1, keepdims=True)
        walk = np.divide(edges, 2 * degrees, out=np.zeros_like(edges), where=degrees > 0)
        walk += np.diag(1 - walk.sum(axis=1))
        means = block_means(spec, max(3, min(12, _MOST_REGRESSORS // (len(_STEPS) * self.signals))))
        walks = _orthogonal([np.linalg.matrix_power(walk, steps) for steps in _STEPS])
        scores = np.array([NormalDist().inv_cdf(level) for level in spec.quantiles])
        for name, values in {
            "walks": walks,
            "near": np.linalg.matrix_power(walk, 4),
            "means": means,
            "scores": scores,
        }.items():
            self.register_buffer(name, torch.from_numpy(values), persistent=False)
        self.register_buffer(
            "weight", torch.zeros(len(walks) * self.signals * len(means), spec.horizon * self.signals)
        )
        self.register_buffer("spread", torch.zeros(spec.horizon, spec.columns))

    def regressors(self, windows: torch.Tensor) -> torch.Tensor:
        """(windows, nodes, steps * signals * means). Columns hold one signal after another."""
        steps, nodes, _ = self.walks.shape
        own = (self.means @ windows).unflatten(2, (self.signals, nodes))
        around = own @ self.walks.flatten(0, 1).T
        return around.unflatten(3, (steps, nodes)).permute(0, 4, 3, 2, 1).flatten(2)

    def movement(self, windows: torch.Tensor) -> torch.Tensor:
        """(windows, 1, columns): how far each node's surroundings have moved in the window."""
        own = (windows - windows.mean(1, keepdim=True)).abs().mean(1).unflatten(1, (self.signals, -1))
        return (own @ self.near.T).flatten(1)[:, None]

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        by_node = (self.regressors(windows) @ self.weight).unflatten(2, (self.spec.horizon, self.signals))
        forecast = by_node.permute(0, 2, 3, 1).flatten(2)
        if not self.spec.quantiles:
            return forecast
        return forecast[..., None] + (self.spread * self.movement(windows))[..., None] * self.scores


class GraphFilter(AcrossColumns):
    module: GraphMap

    def __init__(self, spec: ModelSpec) -> None:
        if spec.adjacency is None:
            raise InputError("The model graph needs a graph of the columns. Pass --graph FILE.")
        nodes = len(spec.adjacency)
        if nodes > MOST_NODES or spec.columns % nodes or spec.columns > 16 * nodes:
            raise InputError(
                f"The model graph takes up to {MOST_NODES:,} nodes, with up to 16 signals at each. "
                f"This graph has {nodes:,} nodes, for {spec.columns:,} columns. Choose another model."
            )
        super().__init__(spec, GraphMap(spec, np.abs(spec.adjacency).astype(float)))
        self.enough_windows = max(1024, _ENOUGH_SAMPLES // nodes)

    def products(self, windows: torch.Tensor, targets: torch.Tensor) -> Array:
        """X'X and X'Y over the nodes, and the squares that give the size of the errors."""
        x = self.module.regressors(windows).flatten(0, 1).numpy()
        y = (
            targets.unflatten(2, (self.module.signals, -1))
            .permute(0, 3, 1, 2)
            .flatten(2)
            .flatten(0, 1)
            .numpy()
        )
        movement = (self.module.movement(windows) ** 2).unflatten(2, (self.module.signals, -1)).sum((0, 1, 3))
        sums = [x.T @ x, x.T @ y, (y**2).sum(axis=0), movement.numpy()]
        return np.concatenate([part.ravel() for part in sums]) / self.module.walks.shape[1]

    def regularise(self, strength: float) -> None:
        module, (size, outputs) = self.module, self.module.weight.shape
        xx, xy, yy, movement = np.split(self.means, np.cumsum([size * size, size * outputs, outputs]))
        xx, xy = xx.reshape(size, size), xy.reshape(size, outputs)
        walks, means, signals = as_array(module.walks), as_array(module.means), np.eye(module.signals)
        variance = strength * self.noise.expected
        noise = np.kron(np.eye(len(walks) * module.signals), means @ means.T)
        # The last row's noise is in the anchored targets too.
        shared = np.kron(
            np.einsum("knn->k", walks)[:, None] / walks.shape[1], np.kron(signals, means[:, -1:])
        )
        ridge = (1e-10 * np.trace(xx) / max(size, 1) + 1e-300) * np.eye(size)
        weight = np.linalg.solve(
            xx + variance * noise + ridge,
            xy - variance * self.spec.anchor * np.tile(shared, self.spec.horizon),
        )
        errors = (yy + (weight * (xx @ weight - 2 * xy)).sum(axis=0)).clip(0).reshape(self.spec.horizon, -1)
        spread = np.sqrt(errors / movement.clip(1e-30)).repeat(walks.shape[1], axis=1)
        self.load_state({"weight": torch.from_numpy(weight), "spread": torch.from_numpy(spread)})
