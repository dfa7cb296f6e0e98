"""Errors of a forecaster and of the baselines. Each window is scored once, and no filled value is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from instep._base.order import share
from instep._forecast.batches import Part, scored_cells
from instep._models.contract import Batch, Windows
from instep._ranks.world import World

Forecaster = Callable[[Windows], torch.Tensor]


@dataclass(frozen=True)
class Units:
    """For each column, what one unit of the scaled table is worth."""

    names: Sequence[str]
    in_deviations: NDArray[np.float64]  # of the training rows
    in_own: NDArray[np.float64]


def mean_squared_error(forecaster: Forecaster, part: Part, units: Units, world: World | None = None) -> float:
    """Summed by chunks that do not depend on the ranks, so that neither does the choice of the best epoch."""
    chunks = part.chunks()
    sums = np.zeros((len(chunks), 2))
    for number in _own(len(chunks), world):
        batch = part.batch(chunks[number])
        scored = scored_cells(batch)
        errors = _errors(forecaster, batch, scored)
        by_column = errors.square_().sum(dim=(0, 1)).cpu().numpy()
        cells = errors.numel() if scored is None else int(scored.sum())
        sums[number] = (by_column * units.in_deviations**2).sum(), cells
    squares, cells = (world.allreduce(sums, name="validation error") if world else sums).sum(axis=0)
    return float(squares / max(cells, 1))


def score(
    forecaster: Forecaster,
    part: Part,
    units: Units,
    world: World | None = None,
    *,
    season: int | None = None,
    half_widths: dict[str, Forecaster] | None = None,
) -> dict[str, Any]:
    """`test` of result.json. `half_widths` holds the intervals whose coverage is wanted, by level."""
    contenders = {"model": forecaster, "persistence": _repeating(1, part.horizon)}
    if season and 1 < season <= part.lookback:
        contenders["seasonal"] = _repeating(season, part.horizon)
    widths = half_widths or {}
    sums = _sums(contenders, widths, part, world)
    cells = sums["cells"]

    def mean(name: str, weights: NDArray[np.float64] | int, axis: int | None = None) -> Any:
        with np.errstate(invalid="ignore"):
            return (sums[name] * weights).sum(axis) / cells.sum(axis)

    def errors(name: str) -> dict[str, Any]:
        deviations = units.in_deviations
        return {"mse": float(mean(f"{name}^2", deviations**2)), "mae": float(mean(name, deviations))}

    baselines = {name: errors(name) for name in contenders if name != "model"}
    if "seasonal" in baselines:
        baselines["seasonal"]["period"] = season
    maes, rmses = mean("model", units.in_own, 0), np.sqrt(mean("model^2", 1, 0)) * units.in_own
    by_lead = {name: mean(f"{name}^2", units.in_deviations**2, 1).tolist() for name in contenders}
    return {
        **errors("model"),
        "windows": len(part),
        "baselines": baselines,
        "columns": {
            name: {"mae": float(mae), "rmse": float(rmse)}
            for name, mae, rmse in zip(units.names, maes, rmses, strict=True)
        },
        "by_lead": {"mse": by_lead.pop("model"), **by_lead},
        "coverage": {level: float(mean(f"within {level}", 1)) for level in widths},
    }


def _sums(
    contenders: dict[str, Forecaster], widths: dict[str, Forecaster], part: Part, world: World | None
) -> dict[str, NDArray[np.float64]]:
    """Sums over all windows, each (horizon, columns)."""
    names = ["cells", *contenders, *(f"{name}^2" for name in contenders), *(f"within {w}" for w in widths)]
    stack = torch.zeros(len(names), part.horizon, part.rows.shape[1], dtype=torch.float64)
    sums = dict(zip(names, stack, strict=True))
    chunks = part.chunks()
    for number in _own(len(chunks), world):
        batch = part.batch(chunks[number])
        scored = scored_cells(batch)
        sums["cells"] += len(chunks[number]) if scored is None else scored.sum(0).cpu()
        for name, forecaster in contenders.items():
            errors = _errors(forecaster, batch, scored).abs_()
            sums[name] += errors.sum(0).cpu()
            for level, width in widths.items() if name == "model" else ():
                within = errors <= width(batch.inputs)
                sums[f"within {level}"] += (within if scored is None else within & scored).sum(0).cpu()
            sums[f"{name}^2"] += errors.square_().sum(0).cpu()
    total = world.allreduce(stack.numpy(), name="test errors") if world else stack.numpy()
    return dict(zip(names, total, strict=True))


def _own(chunks: int, world: World | None) -> Iterator[int]:
    """This rank's chunks. Each one that is finished shows the watchdog progress."""
    for number in share(range(chunks), world.rank, world.size) if world else range(chunks):
        yield number
        if world:
            world.beat()


def _errors(forecaster: Forecaster, batch: Batch, scored: torch.Tensor | None) -> torch.Tensor:
    errors = batch.targets.copied_out().sub_(forecaster(batch.inputs))
    return errors if scored is None else errors.mul_(scored)


def _repeating(period: int, horizon: int) -> Forecaster:
    """The baseline that repeats the window's last `period` rows."""

    def forecast(inputs: Windows) -> torch.Tensor:
        last = Windows(inputs.rows, inputs.starts + inputs.length - period, period).copied_out()
        return last if period == 1 else last[:, torch.arange(horizon) % period]

    return forecast
