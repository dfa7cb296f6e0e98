"""Fits the regression on the inputs, one part at a time.

Each part is least squares given the others, so the passes are: the matrix, the coefficients, the matrix
again, and the response.
"""

import numpy as np
import torch

from instep._models.closed_form.linear import Linear
from instep._models.contract import Batch, ModelSpec, Windows
from instep._models.formulas.regression import RegressionMap
from instep._models.solver import SolvedModel, as_array

_RIDGE = 1e-3  # of each regressor's sum of squares


def build(spec: ModelSpec) -> SolvedModel:
    return Regression(spec) if spec.has_inputs else Linear(spec)


class Regression(SolvedModel):
    module: RegressionMap

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec, RegressionMap(spec))
        self._linear = Linear(spec)
        # With the calendar, the coefficients come first: the matrix would take the cycles for itself.
        self._passes = ["coefficients"] * self.module.has_level + ["matrix"]
        self._passes += ["coefficients", "matrix"] * bool(len(self.module.coefficients))
        self._passes += ["response"] * bool(len(self.module.response))

    def zero_sums(self) -> torch.Tensor:
        if self._passes[0] == "matrix":
            return self._linear.zero_sums()
        regressors, outputs = getattr(self.module, self._passes[0]).shape
        return torch.zeros(regressors * (regressors + outputs), dtype=torch.float64)

    def sums(self, batch: Batch) -> torch.Tensor:
        module, inputs = self.module, batch.inputs
        past, known, static = (
            inputs.beside[role].to("cpu", self.dtype) for role in ("past", "known", "static")
        )
        times = inputs.beside["times"].cpu()
        if self._passes[0] == "matrix":
            if module.coefficients.any():
                batch = _less(batch, module.terms(known, times) @ module.coefficients)
            return self._linear.sums(batch)
        errors, scored = (
            (batch.targets.copied_out() - self.predict(inputs)).to("cpu", self.dtype),
            batch.scored_cells(),
        )
        errors = errors if scored is None else errors * scored.cpu()
        if self._passes[0] == "coefficients":
            x, y = module.unforeseen(module.terms(known, times)).flatten(0, 1), errors.flatten(0, 1)
        else:
            x, y = module.facts(past, static), errors.flatten(1)
        return (x.T @ torch.cat([x, y], 1)).flatten()

    def solve(self, sums: torch.Tensor) -> bool:
        part = self._passes.pop(0)
        if part == "matrix":
            self._linear.solve(sums)
            self.module.matrix.load_state_dict(self._linear.state())
        else:
            weights = getattr(self.module, part)
            xx, xy = np.split(as_array(sums).reshape(len(weights), -1), [len(weights)], axis=1)
            ridge = _RIDGE * xx.diagonal() + 1e-9 * max(xx.trace(), 1e-9)
            # The errors were those left by the weights so far.
            weights += torch.from_numpy(
                np.linalg.solve(xx + np.diag(ridge), xy - ridge[:, None] * as_array(weights))
            )
        return bool(self._passes)


def _less(batch: Batch, effects: torch.Tensor) -> Batch:
    before, ahead = effects.to(batch.inputs.rows).split([batch.inputs.length, batch.targets.length], 1)
    scored = batch.scored_cells()
    return Batch(
        Windows.of(batch.inputs.copied_out() - before),
        Windows.of(batch.targets.copied_out() - ahead),
        None if scored is None else scored.flatten(0, 1),
    )
