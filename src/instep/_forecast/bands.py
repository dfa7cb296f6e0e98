"""Bands around any forecast.

A band is a spread times a factor for its level, lead and column. A model with quantiles brings its own
spread. For any other it is the window's unrest, since errors grow with a signal's movement. `Bands` takes
NumPy's arrays or torch's tensors, and can be traced into an ONNX graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from instep._models.arrays import Tensor, library, like
from instep._models.blend import level_shares, point
from instep._models.contract import ModelSpec
from instep._models.transform import Beside, window_moments

LEVELS = np.array([0.1, 0.3, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.925, 0.95, 0.975, 0.99])


@dataclass(frozen=True)
class Bands:
    """In the table's units. The fields are those of the stored file."""

    levels: np.ndarray  # of intervals
    quantiles: np.ndarray  # the factors: (levels, horizon, columns)
    calm: np.ndarray  # (columns,): the movement above which a window's band widens
    floor: np.ndarray = field(default_factory=lambda: np.array(-np.inf, np.float32))  # (columns,)

    @classmethod
    def as_given(cls, spec: ModelSpec) -> "Bands":
        """A model's own quantiles, with no calibration. NaN for a model that has none."""
        factors = np.full(
            (len(LEVELS), spec.horizon, spec.columns), 1 if spec.quantiles else np.nan, np.float32
        )
        return cls(LEVELS, factors, np.full(spec.columns, np.inf, np.float32))

    @property
    def exist(self) -> bool:
        return not np.isnan(self.quantiles).all()

    def with_floor(self, zero: np.ndarray, floored: Sequence[bool]) -> "Bands":
        return replace(self, floor=np.where(floored, zero, -np.inf))

    def floored(self, values: Tensor, windows: Tensor) -> Tensor:
        """A window that is below the floor itself shows that there is none."""
        if not np.isfinite(self.floor).any():
            return values
        xp, floor = library(values), like(self.floor, values)
        below = xp.amin(windows, 1, keepdims=True) < floor - 1e-6 * abs(floor)
        floor = xp.where(below, -np.inf, floor)
        return xp.maximum(values, floor[..., None] if values.ndim == 4 else floor)

    def offsets(
        self,
        spec: ModelSpec,
        forecast: Tensor,
        windows: Tensor,
        beside: Beside,
        asked: Sequence[float],
    ) -> Tensor:
        """(windows, horizon, columns, asked): each quantile less the point forecast. `asked` is ascending."""
        xp, stored = library(forecast), [0.0, *self.levels.tolist()]
        shares = np.array(
            [[np.interp(abs(2 * p - 1), stored, one) for one in np.eye(len(stored))] for p in asked]
        )
        if spec.quantiles:
            shares[:, 1] += shares[:, 0]  # towards the median, the model's own spread already narrows
            spreads = own_spreads(spec, forecast, asked)
        else:
            spreads = _unrest(spec, windows, beside, self.calm)[..., None] * like(
                np.sign(np.array(asked) - 0.5), windows
            )
        factors = like(self.quantiles.transpose(1, 2, 0) @ shares[:, 1:].T, spreads)
        each = [spreads[..., place] * factors[..., place] for place in range(len(asked))]
        for place in [place for place in range(1, len(asked)) if asked[place - 1] > 0.5]:
            each[place] = xp.maximum(each[place], each[place - 1])
        for place in [place for place in reversed(range(len(asked) - 1)) if asked[place + 1] < 0.5]:
            each[place] = xp.minimum(each[place], each[place + 1])
        return xp.stack(each, -1)

    def state(self) -> dict[str, np.ndarray]:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> "Bands":
        return cls(**state)


def own_spreads(spec: ModelSpec, forecast: Tensor, asked: Sequence[float]) -> Tensor:
    return (forecast - point(forecast)[..., None]) @ like(level_shares(spec.quantiles, asked), forecast)


def scale_of(spec: ModelSpec, windows: Tensor, beside: Beside) -> Tensor:
    if spec.scaling == "window":
        return window_moments(spec, windows, beside)[1]
    return (
        like(beside["moments"][:, 1:], windows)
        if spec.scaling == "series"
        else library(windows).ones_like(windows[:, :1])
    )


def movement_of(windows: Tensor) -> Tensor:
    """(windows, 1, columns): the mean size of a step from one row to the next."""
    if int(windows.shape[1]) == 1:
        return library(windows).zeros_like(windows)
    return abs(windows[:, 1:] - windows[:, :-1]).mean(1, keepdims=True)


def _unrest(spec: ModelSpec, windows: Tensor, beside: Beside, calm: np.ndarray) -> Tensor:
    """Never below the scale: a still window may be about to jump."""
    scale = scale_of(spec, windows, beside)
    return library(windows).maximum(movement_of(windows) / like(calm, windows), scale)
