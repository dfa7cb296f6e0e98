"""What stands between the table and any model: filling, scaling and the anchor, each with its inverse.

The table is already standardised by column. Everything here works on NumPy's arrays as on torch's tensors,
and can be traced into an ONNX graph.
"""

import inspect
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from instep._models.arrays import Tensor, cast, copied, flatten, is_traced, library, like, near
from instep._models.contract import Batch, ModelSpec, Windows

Beside = Mapping[str, Tensor]

ROLES = ("past", "known", "static")
_OFFERED = (*ROLES, "observed", "times", "zero")
FARTHEST = 50.0  # in scales. After a still window, one jump would otherwise outweigh a whole batch
ROUNDING = 1e-12


def wanted_by(module: Any) -> tuple[str, ...]:
    """What its `forward` names of what lies beside the windows."""
    return _named_by(type(module).forward)


@cache
def _named_by(forward: Any) -> tuple[str, ...]:
    return tuple(name for name in list(inspect.signature(forward).parameters)[2:] if name in _OFFERED)


def call(module: Any, windows: Tensor, beside: Beside) -> Any:
    return module(windows, **arguments(module, windows, beside))


def arguments(module: Any, windows: Tensor, beside: Beside) -> dict[str, Tensor]:
    def suited(name: str) -> Tensor:
        return (near if name in ("observed", "times") else like)(beside[name], windows)

    return {name: suited(name) for name in wanted_by(module)}


def anchored(module: Any, spec: ModelSpec, windows: Tensor, beside: Beside, dtype: Any) -> Tensor:
    """The module's forecast, computed in `dtype`. Anchored, it sees and gives changes from the last row."""
    if not spec.anchor:
        return like(call(module, cast(windows, dtype), beside), windows)
    last = windows[:, -1:]
    if "zero" in wanted_by(module):
        beside = _with(beside, zero=like(beside["zero"], last) - last)
    output = like(call(module, cast(windows - last, dtype), beside), windows)
    return output + _for_each_quantile(last, output)


def filled(windows: Tensor, observed: Tensor, season: int) -> Tensor:
    """An absent value becomes the last at its place in the season, or else the next, or the nearest."""
    xp, tracing, length = library(windows), is_traced(windows), int(windows.shape[1])
    if not tracing and not (partial := ~flatten(observed, 1).all(1)).all():
        windows = copied(windows)
        if partial.any():
            windows[partial] = filled(windows[partial], observed[partial], season)
        return windows
    windows, seen = xp.where(observed, windows, 0), observed
    for period, earlier in product(dict.fromkeys((season, 1)), (True, False)):
        # Doubling the shift reaches across any gap in log(length) steps.
        shift = period
        while shift < length:
            reached = _shifted(seen, shift, earlier) & ~seen
            if not tracing and not reached.any():
                break
            windows, seen = xp.where(reached, _shifted(windows, shift, earlier), windows), seen | reached
            shift *= 2
    return windows


def _shifted(rows: Tensor, shift: int, earlier: bool) -> Tensor:
    """For each row, the one `shift` before or after it, or itself where there is none."""
    return library(rows).concatenate(
        [rows[:, :shift], rows[:, :-shift]] if earlier else [rows[:, shift:], rows[:, -shift:]], 1
    )


@dataclass(frozen=True)
class Scaled:
    """Windows in units of their own, or of their series."""

    windows: Tensor
    beside: Beside
    centre: Tensor  # (windows, 1, columns)
    scale: Tensor

    @classmethod
    def of(cls, spec: ModelSpec, windows: Tensor, beside: Beside) -> "Scaled":
        if spec.masked:
            windows = filled(windows, beside["observed"], spec.season)
        if spec.scaling == "column":
            xp, row = library(windows), windows[:, :1]
            return cls(windows, beside, xp.zeros_like(row), xp.ones_like(row))
        if spec.scaling == "series":
            moments = like(beside["moments"], windows)
            centre, scale = moments[:, :1], moments[:, 1:]
        else:
            centre, scale = window_moments(spec, windows, beside)
        zero = (beside["zero"] - centre) / scale
        return cls((windows - centre) / scale, _with(beside, zero=zero), centre, scale)

    def undo(self, forecast: Tensor) -> Tensor:
        return forecast * _for_each_quantile(self.scale, forecast) + _for_each_quantile(self.centre, forecast)


def window_moments(spec: ModelSpec, windows: Tensor, beside: Beside) -> tuple[Tensor, Tensor]:
    """The mean of the last season, and the mean distance of the window's values from their own mean."""
    xp = library(windows)
    weights = like(beside["observed"], windows) if spec.masked else xp.ones_like(windows)
    weights = weights / weights.sum(1, keepdims=True).clip(min=1)
    centre = windows[:, -spec.season :].mean(1, keepdims=True)
    level = (windows * weights).sum(1, keepdims=True)
    spread = (abs(windows - level) * weights).sum(1, keepdims=True)
    size, rounding = abs(centre - beside["zero"]), ROUNDING * (abs(centre) + abs(beside["zero"]))
    quiet = beside["quiet"] if "quiet" in beside else like(spec.quiet or 1.0, windows)
    # A hundredth of 60 Hz is hundreds of times that column's spread, which is 1 here.
    still = xp.where(size > rounding, (0.01 * size).clip(max=0.1), quiet)
    return centre, xp.where(spread > rounding, spread, still)


def scaled_batch(spec: ModelSpec, batch: Batch) -> Batch:
    """The batch as the model learns from it. By column it is unchanged, and windows still share rows."""
    if spec.scaling == "column" and not spec.masked:
        return batch
    scaled = Scaled.of(spec, batch.inputs.copied_out(), batch.inputs.beside)
    targets = ((batch.targets.copied_out() - scaled.centre) / scaled.scale).clamp_(-FARTHEST, FARTHEST)
    scored = batch.scored_cells()
    return Batch(
        Windows.of(scaled.windows, scaled.beside),
        Windows.of(targets),
        None if scored is None else scored.flatten(0, 1),
    )


def _with(beside: Beside, **changed: Tensor) -> Beside:
    """Not a new dict: what lies beside the windows is only gathered when it is asked for."""
    return ChainMap(changed, beside)  # type: ignore[arg-type]


def _for_each_quantile(by_column: Tensor, forecast: Tensor) -> Tensor:
    return by_column[..., None] if forecast.ndim == 4 else by_column
