"""What stands between the table and any model: filling, scaling and the anchor, each with its inverse.

The table is already standardised by column. Everything here can be traced into an ONNX graph.
"""

import inspect
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import torch

from instep._models.contract import Batch, ModelSpec, Windows

Beside = Mapping[str, torch.Tensor]

ROLES = ("past", "known", "static")
_OFFERED = (*ROLES, "observed", "times", "zero")
FARTHEST = 50.0  # in scales. After a still window, one jump would otherwise outweigh a whole batch
ROUNDING = 1e-12


def wanted_by(module: torch.nn.Module) -> tuple[str, ...]:
    """What its `forward` names of what lies beside the windows."""
    return _named_by(type(module).forward)


@cache
def _named_by(forward: Any) -> tuple[str, ...]:
    return tuple(name for name in list(inspect.signature(forward).parameters)[2:] if name in _OFFERED)


def call(module: torch.nn.Module, windows: torch.Tensor, beside: Beside) -> Any:
    return module(windows, **arguments(module, windows, beside))


def arguments(module: torch.nn.Module, windows: torch.Tensor, beside: Beside) -> dict[str, torch.Tensor]:
    def suited(name: str) -> torch.Tensor:
        return beside[name].to(windows.device) if name in ("observed", "times") else beside[name].to(windows)

    return {name: suited(name) for name in wanted_by(module)}


def blank_beside(spec: ModelSpec, count: int) -> dict[str, torch.Tensor]:
    rows = spec.lookback + spec.horizon
    return {
        "observed": torch.ones(count, spec.lookback, spec.columns, dtype=torch.bool),
        "past": torch.zeros(count, spec.lookback, spec.past),
        "known": torch.zeros(count, rows, spec.known),
        "static": torch.zeros(count, spec.static),
        "times": torch.zeros(count, rows, dtype=torch.float64),
        "zero": torch.zeros(count, 1, spec.columns),
    }


def anchored(
    module: torch.nn.Module, spec: ModelSpec, windows: torch.Tensor, beside: Beside, dtype: torch.dtype
) -> torch.Tensor:
    """The module's forecast, computed in `dtype`. Anchored, it sees and gives changes from the last row."""
    if not spec.anchor:
        return call(module, windows.to(dtype), beside).to(windows.dtype)
    last = windows[:, -1:]
    if "zero" in wanted_by(module):
        beside = _with(beside, zero=beside["zero"].to(last) - last)
    output = call(module, (windows - last).to(dtype), beside).to(windows.dtype)
    return output + _for_each_quantile(last, output)


def filled(windows: torch.Tensor, observed: torch.Tensor, season: int) -> torch.Tensor:
    """An absent value becomes the last at its place in the season, or else the next, or the nearest."""
    tracing, length = torch.jit.is_tracing(), int(windows.shape[1])
    if not tracing and not (partial := ~observed.flatten(1).all(1)).all():
        some = filled(windows[partial], observed[partial], season) if partial.any() else windows[partial]
        return windows.index_put((partial,), some)
    windows, seen = torch.where(observed, windows, 0), observed
    for period, earlier in product(dict.fromkeys((season, 1)), (True, False)):
        # Doubling the shift reaches across any gap in log(length) steps.
        shift = period
        while shift < length:
            reached = _shifted(seen, shift, earlier) & ~seen
            if not tracing and not reached.any():
                break
            windows, seen = torch.where(reached, _shifted(windows, shift, earlier), windows), seen | reached
            shift *= 2
    return windows


def _shifted(rows: torch.Tensor, shift: int, earlier: bool) -> torch.Tensor:
    """For each row, the one `shift` before or after it, or itself where there is none."""
    return torch.cat(
        [rows[:, :shift], rows[:, :-shift]] if earlier else [rows[:, shift:], rows[:, -shift:]], 1
    )


@dataclass(frozen=True)
class Scaled:
    """Windows in units of their own, or of their series."""

    windows: torch.Tensor
    beside: Beside
    centre: torch.Tensor  # (windows, 1, columns)
    scale: torch.Tensor

    @classmethod
    def of(cls, spec: ModelSpec, windows: torch.Tensor, beside: Beside) -> "Scaled":
        if spec.masked:
            windows = filled(windows, beside["observed"], spec.season)
        if spec.scaling == "column":
            return cls(windows, beside, torch.zeros_like(windows[:, :1]), torch.ones_like(windows[:, :1]))
        if spec.scaling == "series":
            centre, scale = beside["moments"].to(windows).split(1, dim=1)
        else:
            centre, scale = window_moments(spec, windows, beside)
        zero = (beside["zero"] - centre) / scale
        return cls((windows - centre) / scale, _with(beside, zero=zero), centre, scale)

    def undo(self, forecast: torch.Tensor) -> torch.Tensor:
        return forecast * _for_each_quantile(self.scale, forecast) + _for_each_quantile(self.centre, forecast)


def window_moments(
    spec: ModelSpec, windows: torch.Tensor, beside: Beside
) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean of the last season, and the mean distance of the window's values from their own mean."""
    weights = beside["observed"].to(windows.dtype) if spec.masked else torch.ones_like(windows)
    weights = weights / weights.sum(1, keepdim=True).clamp_min(1)
    centre = windows[:, -spec.season :].mean(1, keepdim=True)
    level = (windows * weights).sum(1, keepdim=True)
    spread = ((windows - level).abs() * weights).sum(1, keepdim=True)
    size, rounding = (centre - beside["zero"]).abs(), ROUNDING * (centre.abs() + beside["zero"].abs())
    quiet = beside["quiet"] if "quiet" in beside else windows.new_tensor(spec.quiet or 1.0)
    # A hundredth of 60 Hz is hundreds of times that column's spread, which is 1 here.
    still = torch.where(size > rounding, (0.01 * size).clamp_max(0.1), quiet)
    return centre, torch.where(spread > rounding, spread, still)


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


def _with(beside: Beside, **changed: torch.Tensor) -> Beside:
    """Not a new dict: what lies beside the windows is only gathered when it is asked for."""
    return ChainMap(changed, beside)  # type: ignore[arg-type]


def _for_each_quantile(by_column: torch.Tensor, forecast: torch.Tensor) -> torch.Tensor:
    return by_column[..., None] if forecast.dim() == 4 else by_column
