"""A fitted model with its transform, or a blend of such: all that scoring, `predict` and `export` know."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from instep._forecast.problem.problem import Member, Problem
from instep._models.arrays import Tensor
from instep._models.blend import blended
from instep._models.catalog import entry, load
from instep._models.contract import ModelSpec, Predictor, Windows
from instep._models.formulas.formula import Served
from instep._models.transform import Scaled
from instep._runs.tensors import group_of, grouped


@dataclass
class Single:
    member: Member
    spec: ModelSpec
    model: Predictor

    @classmethod
    def build(cls, problem: Problem, member: Member, **engine: Any) -> "Single":
        from instep._engines.build import build  # and with it torch

        spec = problem.spec(member)
        return cls(member, spec, build(spec, **engine))

    @classmethod
    def in_numpy(cls, problem: Problem, member: Member, state: Mapping[str, Tensor]) -> "Single":
        spec, place = problem.spec(member), entry(member.name).formula
        assert place is not None
        return cls(member, spec, Served(load(place).restored(spec, state)))

    def predict(self, inputs: Windows) -> Tensor:
        inputs = inputs.tail(self.spec.lookback)
        if self.spec.scaling == "column" and not self.spec.masked:
            return self.model.predict(inputs)
        scaled = Scaled.of(self.spec, inputs.copied_out(), inputs.beside)
        return scaled.undo(self.model.predict(Windows.of(scaled.windows, scaled.beside)))


@dataclass
class Forecaster:
    singles: Sequence[Single]

    @classmethod
    def in_numpy(
        cls, problem: Problem, members: Sequence[Member], state: Mapping[str, Tensor]
    ) -> "Forecaster":
        """For members that all have a formula. It takes and gives NumPy's arrays."""
        return cls([Single.in_numpy(problem, own, _part(state, own, members)) for own in members])

    @property
    def members(self) -> list[Member]:
        return [single.member for single in self.singles]

    @property
    def spec(self) -> ModelSpec:
        return leading_spec(single.spec for single in self.singles)

    def predict(self, inputs: Windows) -> Tensor:
        """(windows, horizon, columns[, quantiles]), in the table's units."""
        forecasts = [single.predict(inputs) for single in self.singles]
        return blended(forecasts, [member.weight for member in self.members], self.spec.quantiles)

    def state(self) -> dict[str, Tensor]:
        states = {single.member.name: single.model.state() for single in self.singles}
        return grouped(states) if len(states) > 1 else next(iter(states.values()))

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for single in self.singles:
            single.model.load_state(_part(state, single.member, self.members))


def leading_spec(specs: Iterable[ModelSpec]) -> ModelSpec:
    """Of the member that decides the form of the output."""
    return max(specs, key=lambda spec: len(spec.quantiles))


def _part(state: Mapping[str, Tensor], member: Member, members: Sequence[Member]) -> Mapping[str, Tensor]:
    return group_of(state, member.name) if len(members) > 1 else state
