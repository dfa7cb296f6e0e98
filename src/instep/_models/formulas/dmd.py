"""`dmd`'s forecast: the response to a linear system's state, which is read from the window."""

from collections.abc import Mapping

import numpy as np

from instep._models.arrays import Tensor, contiguous, dense, flatten, library, unflatten
from instep._models.contract import ModelSpec
from instep._models.formulas.blocks import block_means
from instep._models.formulas.formula import Formula
from instep._models.options import whole_option

MAX_SNAPSHOT = 4096  # values in a snapshot: the sums grow with its square, and the solve with its cube
_DEFAULT_SNAPSHOT = 512
_MOST_FEATURES = 384
_FEWEST_MEANS, _MOST_MEANS = 8, 64
_MOST_ORDER = 96


class StateResponse(Formula):
    stored = ("basis", "encoder", "response")

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        components = min(spec.columns, _MOST_FEATURES // _FEWEST_MEANS)
        delays = whole_option(spec, "delays")
        self.means: Tensor = block_means(
            spec, min(_MOST_MEANS, _MOST_FEATURES // components), delays and delays + spec.anchor
        )
        size = len(self.means) * components
        order = min(whole_option(spec, "rank") or _MOST_ORDER, size, spec.horizon * spec.columns)
        self.basis: Tensor = np.zeros((spec.columns, components))
        self.encoder: Tensor = np.zeros((size, order))
        self.response: Tensor = np.zeros((order, spec.horizon * spec.columns))

    @classmethod
    def restored(cls, spec: ModelSpec, state: Mapping[str, np.ndarray]) -> Formula:
        """Runs with no noise hold the operator on snapshots."""
        return ReducedOperator.restored(spec, state) if "operator" in state else super().restored(spec, state)

    def features(self, windows: Tensor) -> Tensor:
        return flatten(dense(contiguous(windows.swapaxes(1, 2)), self.means).swapaxes(1, 2) @ self.basis, 1)

    def forward(self, windows: Tensor) -> Tensor:
        flat = self.features(windows) @ self.encoder @ self.response
        return unflatten(flat, 1, (self.spec.horizon, self.spec.columns))


class ReducedOperator(Formula):
    stored = ("encoder", "operator", "decoder", "variances")

    def __init__(self, spec: ModelSpec, rank: int = 1) -> None:
        super().__init__(spec)
        self.delays = snapshot_delays(spec)
        self.encoder: Tensor = np.zeros((rank, self.delays * spec.columns))
        self.operator: Tensor = np.zeros((rank, rank))
        self.decoder: Tensor = np.zeros((spec.columns, rank))  # the next row, from the reduced snapshot
        self.variances: Tensor = np.zeros(rank)  # of the reduced snapshots
        self.response: Tensor = np.zeros((spec.horizon * spec.columns, rank))  # the whole forecast

    @classmethod
    def restored(cls, spec: ModelSpec, state: Mapping[str, np.ndarray]) -> Formula:
        formula = cls(spec, len(state.get("operator", ())))
        formula.load_state_dict(state)
        return formula

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        super().load_state_dict(state)
        leads = [self.decoder]
        for _ in range(self.spec.horizon - 1):
            leads.append(leads[-1] @ self.operator)
        response = library(self.decoder).stack(leads)
        self.response = flatten(response.cumsum(0) if self.spec.anchor else response, 0, 1)

    def forward(self, windows: Tensor) -> Tensor:
        recent = windows[:, -self.delays :]
        if self.spec.anchor:
            recent = recent - windows[:, -self.delays - 1 : -1]
        flat = dense(dense(flatten(recent, 1), self.encoder), self.response)
        return unflatten(flat, 1, (self.spec.horizon, self.spec.columns))


def snapshot_delays(spec: ModelSpec) -> int:
    default = min(max(spec.lookback - spec.anchor, 1), max(2, _DEFAULT_SNAPSHOT // spec.columns))
    return whole_option(spec, "delays") or min(default, max(1, MAX_SNAPSHOT // spec.columns))
