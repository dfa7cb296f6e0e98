"""Fits the graph filter. Its weights are shared by all nodes, so they are few and have a closed form."""

import numpy as np
import torch

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._models.closed_form.noise import AcrossColumns
from instep._models.contract import ModelSpec
from instep._models.formulas.graph import GraphMap
from instep._models.solver import Array, as_array

MOST_NODES = 2048
_ENOUGH_SAMPLES = 1 << 18  # windows times nodes


class GraphFilter(AcrossColumns):
    module: GraphMap

    def __init__(self, spec: ModelSpec) -> None:
        if spec.adjacency is None:
            raise InputError(
                f"The model graph needs a graph of the columns. Pass {setting('graph', 'FILE')}."
            )
        nodes = len(spec.adjacency)
        if nodes > MOST_NODES or spec.columns % nodes or spec.columns > 16 * nodes:
            raise InputError(
                f"The model graph takes up to {MOST_NODES:,} nodes, with up to 16 signals at each. "
                f"This graph has {nodes:,} nodes, for {spec.columns:,} columns. Choose another model."
            )
        super().__init__(spec, GraphMap(spec))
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
