"""A regression on the inputs whose errors follow `linear`'s matrix. `harmonic` adds the calendar to them.

With effects = known @ coefficients for each column,

    forecast = matrix (history - past effects) + future effects + response to the past and static inputs
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from instep._models.arrays import Tensor, contiguous, dense, flatten, joined, library, like, unflatten
from instep._models.calendar import CalendarFeatures
from instep._models.contract import ModelSpec
from instep._models.formulas.formula import Formula

_PAST_ROWS = 24
_MOST_FACTS = 256
_HINGES = (-1.0, 0.0, 1.0)  # in standard deviations: load rises both in the cold and in the heat


class LinearMap(Formula):
    stored = ("weight",)

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.weight: Tensor = np.zeros((spec.horizon, spec.lookback))

    def forward(self, windows: Tensor) -> Tensor:
        # Left as a view, each window would be a small product of its own, many times slower in all.
        return contiguous(dense(contiguous(windows.swapaxes(1, 2)), self.weight).swapaxes(1, 2))


class RegressionMap(Formula):
    stored = ("coefficients", "response")

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.matrix = LinearMap(spec)
        self.past_rows = min(spec.lookback, _PAST_ROWS, max(1, _MOST_FACTS // max(spec.past, 1) - 1))
        dated = spec if spec.name == "harmonic" else replace(spec, step_days=None)
        self.calendar, self.has_level = CalendarFeatures(dated), spec.name == "harmonic"
        self.reads_times = bool(self.calendar.width)
        terms = spec.known * (1 + len(_HINGES)) + self.calendar.width + self.has_level
        facts = spec.past * (self.past_rows + 1) + spec.static
        self.coefficients: Tensor = np.zeros((terms, spec.columns))
        self.response: Tensor = np.zeros((facts, spec.horizon * spec.columns))

    @classmethod
    def restored(cls, spec: ModelSpec, state: Mapping[str, np.ndarray]) -> Formula:
        """With no inputs, `linear` is the matrix alone."""
        return LinearMap.restored(spec, state) if "weight" in state else super().restored(spec, state)

    def forward(
        self,
        windows: Tensor,
        past: Tensor,
        known: Tensor,
        static: Tensor,
        times: Tensor,
    ) -> Tensor:
        forecast = self.matrix(windows)
        if len(self.coefficients):
            forecast = forecast + self.unforeseen(self.terms(known, times) @ self.coefficients)
        if len(self.response):
            forecast = forecast + unflatten(
                self.facts(past, static) @ self.response, 1, (self.spec.horizon, self.spec.columns)
            )
        return forecast

    def terms(self, known: Tensor, times: Tensor) -> Tensor:
        hinges = ((known - knot).clip(min=0) for knot in _HINGES if self.spec.known)
        level = [like(library(times).ones_like(times[..., None]), known)] * self.has_level
        return joined(known, *hinges, like(self.calendar(times), known), *level)

    def unforeseen(self, values: Tensor) -> Tensor:
        """Of values over the lookback and the horizon: what the matrix does not forecast of the latter."""
        if self.spec.anchor:
            values = values - values[:, self.spec.lookback - 1 : self.spec.lookback]
        return values[:, self.spec.lookback :] - self.matrix(values[:, : self.spec.lookback])

    def facts(self, past: Tensor, static: Tensor) -> Tensor:
        if not self.spec.past:
            return static
        level = past.mean(1, keepdims=True)
        return joined(flatten(past[:, -self.past_rows :] - level, 1), level[:, 0], static)
