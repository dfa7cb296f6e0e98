"""The one statement that models, losses, exports and reports all read. Importing this loads no torch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from instep._data.dataset import Dataset
from instep._forecast.problem.inputs import HOLIDAY, Encoding, holiday_flags
from instep._forecast.problem.padding import Padding
from instep._forecast.problem.scaling import Scaling
from instep._models.catalog import entry
from instep._models.contract import ModelSpec
from instep._models.transform import ROLES

_STORED_APART = ("scaling", "deviation", "adjacency")


@dataclass(frozen=True)
class Member:
    """A model, and how it sees the problem. A blend has several, and any other run has one."""

    name: str
    lookback: int
    anchor: bool = True
    options: Mapping[str, Any] = field(default_factory=dict)
    scaling: str = "column"
    quantiles: tuple[float, ...] = ()
    loss: str = "squared"
    masked: bool = False
    inputs: bool = True  # False for one in a blend that cannot take them
    weight: float = 1.0
    strength: float = 1.0  # of a closed form's regularisation, as validation chose it


@dataclass(frozen=True, eq=False)
class Problem:
    targets: list[str]
    lookback: int
    horizon: int
    scaling: Scaling  # of the table
    deviation: np.ndarray  # of the training rows, in which errors are reported
    adjacency: np.ndarray | None = None
    past: Encoding = field(default_factory=Encoding)
    known: Encoding = field(default_factory=Encoding)  # with `holidays`, their flag comes last
    static: Encoding = field(default_factory=Encoding)
    holidays: str | None = None
    quantiles: tuple[float, ...] = ()  # that forecasts come with, unless others are asked for
    seasons: tuple[int, ...] = ()
    step_days: float | None = None
    quiet: tuple[float, ...] = ()

    @property
    def given(self) -> list[str]:
        """The known inputs that a user must give for the future."""
        return self.known.columns[: len(self.known.columns) - bool(self.holidays)]

    @property
    def inputs(self) -> list[str]:
        return [*self.past.columns, *self.given, *self.static.columns]

    @property
    def zero(self) -> np.ndarray:
        return -self.scaling.mean / self.scaling.scale

    def spec(self, member: Member) -> ModelSpec:
        widths: dict[str, Any] = {role: getattr(self, role).width * member.inputs for role in ROLES}
        return ModelSpec(
            *(member.name, len(self.targets), member.lookback, self.horizon, member.anchor),
            adjacency=self.adjacency,
            options=member.options,
            quantiles=tuple(member.quantiles),
            loss=member.loss,
            scaling=member.scaling,
            seasons=tuple(self.seasons),
            step_days=self.step_days,
            masked=member.masked,
            quiet=tuple(self.quiet),
            **widths,
        )

    def raw(self, role: str, dataset: Dataset, padding: Padding, rows: np.ndarray) -> np.ndarray:
        """The role's inputs at these rows of the table, in the user's units."""
        names = self.given if role == "known" else getattr(self, role).columns
        places = [dataset.columns.index(name) for name in names]
        values = dataset.values[padding.data_rows(rows)[0][..., None], np.array(places, np.int64)]
        if role == "known" and self.holidays:
            values = np.concatenate([values, holiday_flags(self.holidays, padding.days(rows))[..., None]], -1)
        return values

    def with_holidays(self, code: str | None) -> "Problem":
        return replace(self, holidays=code, known=self.known.with_flag(HOLIDAY)) if code else self

    def to_json(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in _STORED_APART}
        return own | {role: asdict(own[role]) for role in ROLES}

    @classmethod
    def from_result(cls, result: Mapping[str, Any]) -> "Problem":
        adjacency = None
        if graph := result["data"].get("graph"):
            adjacency = np.zeros((graph["nodes"], graph["nodes"]))
            adjacency[graph["from"], graph["to"]] = graph["weight"]
        own = result["problem"] | {role: Encoding(**result["problem"].get(role, {})) for role in ROLES}
        scaling = result["scaling"]
        return cls(
            **own,
            scaling=Scaling.from_json(scaling),
            deviation=np.array(scaling["deviation"]),
            adjacency=adjacency,
        )


def targets_of(dataset: Dataset, count: int) -> Dataset:
    """A view of the targets, which come before the inputs."""
    if count == len(dataset.columns):
        return dataset
    observed = None if dataset.observed is None else dataset.observed[:, :count]
    return replace(
        dataset, values=dataset.values[:, :count], observed=observed, columns=dataset.columns[:count]
    )


def table_dtype(members: list[Member], precision: str) -> str:
    """Scales of a series' or a window's own are taken in float64, as is a closed form."""
    exacting = any(member.scaling != "column" or entry(member.name).solver for member in members)
    return "float64" if exacting or precision == "fp64" else "float32"
