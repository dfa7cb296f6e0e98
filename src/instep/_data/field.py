"""Where each column of a field lies, so that a forecast can be drawn as a map or written as it was read."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from instep._data.names import find_name

_ANGLES = {
    "latitude": (r"degrees?_?(n|north)", ("lat", "latitude"), "NS"),
    "longitude": (r"degrees?_?(e|east)", ("lon", "long", "longitude"), "EW"),
}


@dataclass(frozen=True)
class Variable:
    dims: list[str]  # without time
    attrs: dict[str, str]  # units, long_name and the like
    values: Any = None  # of a coordinate, as nested lists


@dataclass(frozen=True)
class Field:
    """Each cell of each variable is a column, such as t2m_58N_10W, unless it has no values.

    Along `series_dim`, such as stations, each place is a series instead.
    """

    time: str
    sizes: dict[str, int]
    variables: dict[str, Variable]
    coordinates: dict[str, Variable]
    series_dim: str | None = None
    series_column: str | None = None  # the coordinate that names the series

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, held: Mapping[str, Any]) -> "Field":
        groups: dict[str, Any] = {
            group: {name: Variable(**variable) for name, variable in held[group].items()}
            for group in ("variables", "coordinates")
        }
        return cls(**{**held, **groups})

    @property
    def latitude(self) -> str | None:
        """The name of that coordinate."""
        return next((name for name in self.coordinates if self._angle(name) == "latitude"), None)

    @property
    def longitude(self) -> str | None:
        return next((name for name in self.coordinates if self._angle(name) == "longitude"), None)

    def cell_dims(self, variable: str) -> list[str]:
        return [dim for dim in self.variables[variable].dims if dim != self.series_dim]

    def shape(self, variable: str) -> tuple[int, ...]:
        return tuple(self.sizes[dim] for dim in self.cell_dims(variable))

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        """By variable, the name of each cell's column, last dimension fastest."""
        labels = {dim: self._labels(dim) for dim in self.sizes if dim != self.series_dim}
        return {
            name: list(map("_".join, product([name], *(labels[dim] for dim in self.cell_dims(name)))))
            for name in self.variables
        }

    def places(self, variable: str, columns: Sequence[str]) -> np.ndarray:
        """In the variable's shape: each cell's place among `columns`, or -1."""
        place_of = {name: place for place, name in enumerate(columns)}
        return np.array([place_of.get(name, -1) for name in self.columns[variable]]).reshape(
            self.shape(variable)
        )

    def spread(self, variable: str, columns: Sequence[str], figures: np.ndarray) -> np.ndarray:
        """`figures` of (..., columns) as maps of (..., *shape), with NaN for the cells that are no column."""
        places = self.places(variable, columns)
        return np.where(places >= 0, np.asarray(figures)[..., places], np.nan)

    def at_cells(self, coordinate: str, variable: str) -> np.ndarray | None:
        """The coordinate in the variable's shape, or None if it varies in another way."""
        own, dims = self.coordinates[coordinate], self.cell_dims(variable)
        if not {*own.dims} <= {*dims}:
            return None
        values = np.asarray(own.values).transpose([own.dims.index(dim) for dim in dims if dim in own.dims])
        lengths = [self.sizes[dim] if dim in own.dims else 1 for dim in dims]
        return np.broadcast_to(values.reshape(lengths), self.shape(variable))

    def area_weights(self, columns: Sequence[str]) -> np.ndarray:
        """For each column, the cosine of its latitude where that is an axis of the grid, and otherwise 1."""
        weights = np.ones(len(columns))
        if self.latitude and self.coordinates[self.latitude].dims == [self.latitude]:
            for variable in self.variables:
                if (degrees := self.at_cells(self.latitude, variable)) is not None:
                    places = self.places(variable, columns)
                    weights[places[places >= 0]] = np.cos(np.radians(degrees[places >= 0].astype(float)))
        return weights

    def expand(self, names: Sequence[str], columns: Sequence[str]) -> list[str]:
        """The names, with each variable's in place of those of its cells that are among `columns`."""
        held, variables, expanded = set(columns), list(self.variables), []
        for name in names:
            place = None if name in held else find_name(name, variables)
            expanded += [name] if place is None else [c for c in self.columns[variables[place]] if c in held]
        return list(dict.fromkeys(expanded))

    def _angle(self, name: str) -> str | None:
        attrs = self.coordinates[name].attrs
        for angle, (units, names, _) in _ANGLES.items():
            named = attrs.get("standard_name") == angle or name.lower() in names
            if named or re.fullmatch(units, attrs.get("units", "").lower()):
                return angle
        return None

    def _labels(self, dim: str) -> list[str]:
        """By coordinate and not by place, so that a grid that is stored upside down has the same columns."""
        values = self.coordinates[dim].values if dim in self.coordinates else []
        if all(isinstance(value, int | float) and math.isfinite(value) for value in values):
            angle = self._angle(dim) if values else None
            values = [_degrees(value, angle) if angle else _number(value) for value in values]
        labels = [str(value).replace(",", "") for value in values]
        return (
            labels if len(set(labels)) == self.sizes[dim] else [f"{dim}{n}" for n in range(self.sizes[dim])]
        )


def _degrees(value: float, angle: str) -> str:
    value = round((value + 180) % 360 - 180 if angle == "longitude" else value, 4)
    return f"{abs(value):.7g}{_ANGLES[angle][2][value < 0]}"


def _number(value: float) -> str:
    """Names are matched with no regard to dashes, so a minus is spelled m."""
    return (str(value) if isinstance(value, int) else f"{value:.7g}").replace("-", "m")
