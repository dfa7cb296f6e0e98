"""`dmd`: a linear system's state, from the whole window of all columns, and the response to that state.

A few delays of all columns put their noise in the leading directions. So, as for `instep modes`, the columns
are reduced to their leading components, and the state is what their past tells about the future.
"""

from collections.abc import Mapping

import numpy as np
import torch

from instep._base.errors import InputError
from instep._models.closed_form.noise import AcrossColumns, asked_noise
from instep._models.closed_form.snapshots import SnapshotDmd
from instep._models.contract import ModelSpec
from instep._models.formulas.dmd import MAX_SNAPSHOT, StateResponse
from instep._models.options import whole_option
from instep._models.solver import Array, SolvedModel, as_array


def build(spec: ModelSpec) -> SolvedModel:
    return SnapshotDmd(spec) if asked_noise(spec) == 0 else Dmd(spec)


class Dmd(AcrossColumns):
    def __init__(self, spec: ModelSpec) -> None:
        if spec.columns > MAX_SNAPSHOT:
            raise InputError(
                f"dmd takes {MAX_SNAPSHOT:,} columns, and there are {spec.columns:,}. Choose fewer."
            )
        if spec.lookback < (least := (whole_option(spec, "delays") or 1) + spec.anchor):
            raise InputError(
                f"lookback is {spec.lookback}, but dmd needs {least}. Raise lookback, or lower delays."
            )
        super().__init__(spec, StateResponse(spec))
        self._fitted: StateResponse = self.module

    def survey(self, windows: Array) -> Array:
        rows = windows[:, :: max(1, self.spec.lookback // 4)].reshape(-1, self.spec.columns)
        return (rows.T @ rows).ravel()

    def prepare(self, survey: Array) -> None:
        columns, components = self._fitted.basis.shape
        directions = np.linalg.eigh(survey.reshape(columns, columns))[1][:, -components:]
        self._fitted.basis.copy_(
            torch.from_numpy(_signed(directions) if components < columns else np.eye(columns))
        )

    def products(self, windows: torch.Tensor, targets: torch.Tensor) -> Array:
        x = self._fitted.features(windows).numpy()
        return np.append(x.T @ x, x.T @ targets.flatten(1).numpy())

    def regularise(self, strength: float) -> None:
        size, variance = len(self._fitted.encoder), strength * self.noise.expected
        xx, xy = (part.reshape(size, -1) for part in np.split(self.means, [size * size]))
        means, basis = as_array(self._fitted.means), as_array(self._fitted.basis)
        xx = xx + variance * np.kron(means @ means.T, np.eye(basis.shape[1]))
        # The last row's noise is in the anchored targets too.
        xy = xy - variance * self.spec.anchor * np.tile(np.kron(means[:, -1:], basis.T), self.spec.horizon)
        whitening = np.linalg.inv(
            np.linalg.cholesky(xx + (1e-12 * np.trace(xx) / size + 1e-100) * np.eye(size))
        )
        told = whitening @ xy
        states = _signed(np.linalg.eigh(told @ told.T)[1][:, -len(self._fitted.response) :])
        self._fitted.encoder.copy_(torch.from_numpy(whitening.T @ states))
        self._fitted.response.copy_(torch.from_numpy(states.T @ told))

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        """Runs that were stored with no `noise` option may hold the operator on snapshots."""
        if "operator" not in state:
            return super().load_state(state)
        stored = SnapshotDmd(self.spec)
        stored.load_state(state)
        self.module = stored.module


def _signed(directions: Array) -> Array:
    """Signs are arbitrary, and would otherwise change with the order in which ranks add their sums."""
    return directions * np.where(np.cos(np.arange(len(directions))) @ directions < 0, -1, 1)
