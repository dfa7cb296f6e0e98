"""A fitted model with its transform, or a blend of such: all that scoring, `predict` and `export` know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from instep._engines.build import build
from instep._forecast.problem.problem import Member, Problem
from instep._models.blend import blended
from instep._models.contract import ModelSpec, Predictor, Windows
from instep._models.transform import Scaled
from instep._runs.tensors import group_of, grouped


@dataclass
class Single:
    member: Member
    spec: ModelSpec
    model: Predictor

    @classmethod
    def build(cls, problem: Problem, member: Member, **engine: Any) -> "Single":
        spec = problem.spec(member)
        return cls(member, spec, build(spec, **engine))

    def predict(self, inputs: Windows) -> torch.Tensor:
        inputs = inputs.tail(self.spec.lookback)
        if self.spec.scaling == "column" and not self.spec.masked:
            return self.model.predict(inputs)
        scaled = Scaled.of(self.spec, inputs.copied_out(), inputs.beside)
        return scaled.undo(self.model.predict(Windows.of(scaled.windows, scaled.beside)))


@dataclass
class Forecaster:
    singles: Sequence[Single]

    @property
    def members(self) -> list[Member]:
        return [single.member for single in self.singles]

    @property
    def spec(self) -> ModelSpec:
        """Of the member that decides the form of the output."""
        return max((single.spec for single in self.singles), key=lambda spec: len(spec.quantiles))

    def predict(self, inputs: Windows) -> torch.Tensor:
        """(windows, horizon, columns[, quantiles]), in the table's units."""
        forecasts = [single.predict(inputs) for single in self.singles]
        return blended(forecasts, [member.weight for member in self.members])

    def state(self) -> dict[str, torch.Tensor]:
        states = {single.member.name: single.model.state() for single in self.singles}
        return grouped(states) if len(states) > 1 else next(iter(states.values()))

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        for single in self.singles:
            single.model.load_state(group_of(state, single.member.name) if len(self.singles) > 1 else state)
