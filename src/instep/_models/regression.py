"""A regression on the inputs whose errors follow `linear`'s matrix. `harmonic` adds the calendar to them.

With effects = known @ coefficients for each column,

    forecast = matrix (history - past effects) + future effects + response to the past and static inputs

Each part is least squares given the others, so the passes are: the matrix, the coefficients, the matrix
again, and the response.
"""

from dataclasses import replace

import numpy as np
import torch

from instep._models.calendar import CalendarFeatures
from instep._models.contract import Batch, ModelSpec, Windows
from instep._models.head import joined
from instep._models.linear import Linear, LinearMap
from instep._models.solver import SolvedModel, as_array

_PAST_ROWS = 24
_MOST_FACTS = 256
_RIDGE = 1e-3  # of each regressor's sum of squares
_HINGES = (-1.0, 0.0, 1.0)  # in standard deviations: load rises both in the cold and in the heat


def build(spec: ModelSpec) -> SolvedModel:
    return Regression(spec) if spec.has_inputs else Linear(spec)


class RegressionMap(torch.nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec, self.matrix = spec, LinearMap(spec)
        self.past_rows = min(spec.lookback, _PAST_ROWS, max(1, _MOST_FACTS // max(spec.past, 1) - 1))
        dated = spec if spec.name == "harmonic" else replace(spec, step_days=None)
        self.calendar, self.has_level = CalendarFeatures(dated), spec.name == "harmonic"
        self.reads_times = bool(self.calendar.width)
        terms = spec.known * (1 + len(_HINGES)) + self.calendar.width + self.has_level
        facts = spec.past * (self.past_rows + 1) + spec.static
        self.coefficients = torch.nn.Parameter(torch.zeros(terms, spec.columns))
        self.response = torch.nn.Parameter(torch.zeros(facts, spec.horizon * spec.columns))

    def forward(
        self,
        windows: torch.Tensor,
        past: torch.Tensor,
        known: torch.Tensor,
        static: torch.Tensor,
        times: torch.Tensor,
    ) -> torch.Tensor:
        forecast = self.matrix(windows)
        if len(self.coefficients):
            forecast = forecast + self.unforeseen(self.terms(known, times) @ self.coefficients)
        if len(self.response):
            forecast = forecast + (self.facts(past, static) @ self.response).unflatten(
                1, (self.spec.horizon, -1)
            )
        return forecast

    def terms(self, known: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
        hinges = ((known - knot).clamp_min(0) for knot in _HINGES if self.spec.known)
        level = [torch.ones_like(times[..., None]).to(known.dtype)] * self.has_level
        return joined(known, *hinges, self.calendar(times).to(known.dtype), *level)

    def unforeseen(self, values: torch.Tensor) -> torch.Tensor:
        """Of values over the lookback and the horizon: what the matrix does not forecast of the latter."""
        if self.spec.anchor:
            values = values - values[:, self.spec.lookback - 1 : self.spec.lookback]
        return values[:, self.spec.lookback :] - self.matrix(values[:, : self.spec.lookback])

    def facts(self, past: torch.Tensor, static: torch.Tensor) -> torch.Tensor:
        if not self.spec.past:
            return static
        level = past.mean(1, keepdim=True)
        return joined((past[:, -self.past_rows :] - level).flatten(1), level[:, 0], static)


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
