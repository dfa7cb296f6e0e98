"""Errors of a forecaster and of the baselines. Each window is scored once, and no filled value is."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from instep._base.order import share
from instep._forecast.evaluate.bands import Bands
from instep._forecast.problem.parts import Part
from instep._models.blend import point
from instep._models.contract import ModelSpec, Windows
from instep._models.losses import loss_named
from instep._models.transform import Scaled, filled
from instep._ranks.world import World
from instep._runs.result import Scores

Predict = Callable[[Windows], torch.Tensor]

_QUANTILES = (0.05, 0.1, 0.5, 0.9, 0.95)
_INTERVALS = {"0.8": (1, 3), "0.9": (0, 4)}
_squared, _pinball = loss_named("squared"), loss_named("pinball")


def validate(
    predict: Predict, spec: ModelSpec, part: Part, world: World | None = None
) -> tuple[float, float]:
    """The mean squared error on standardised columns, and the model's own loss in its own scale.

    Summed by chunks that do not depend on the ranks, so that neither does the choice of the best epoch.
    """
    problem, chunks = part.table.problem, part.chunks()
    sums = np.zeros((len(chunks), 3))
    for number in own_chunks(len(chunks), world):
        batch = part.batch(chunks[number])
        forecast, truth, scored = predict(batch.inputs), batch.targets.copied_out(), batch.scored_cells()
        squares = _counted(_squared(point(forecast), truth), scored).sum(dim=(0, 1)).cpu().numpy()
        error = loss = (squares * (problem.scaling.scale / problem.deviation) ** 2).sum()
        if spec.scaling != "column" or spec.loss != "squared":
            scale = Scaled.of(spec, batch.inputs.copied_out(), batch.inputs.beside).scale
            forecast = forecast / (scale[..., None] if spec.quantiles else scale)
            losses = loss_named(spec.loss)(forecast, truth / scale, spec.quantiles).clamp_max(50)
            loss = float(_counted(losses, scored).sum())
        sums[number] = error, loss, truth.numel() if scored is None else int(scored.sum())
    error, loss, cells = (world.allreduce(sums, name="validation error") if world else sums).sum(axis=0)
    return float(error / max(cells, 1)), float(loss / max(cells, 1))


def score(predict: Predict, spec: ModelSpec, bands: Bands, part: Part, world: World | None = None) -> Scores:
    problem = part.table.problem
    periods = {"persistence": 1} | ({"seasonal": spec.season} if spec.season > 1 else {})
    sums = _sums(predict, spec, bands, periods, part, world)
    cells, in_own = sums["cells"], problem.scaling.scale
    deviations = in_own / problem.deviation

    def mean(name: str, weights: np.ndarray | int, axis: int | None = None) -> Any:
        with np.errstate(invalid="ignore"):
            return (sums[name] * weights).sum(axis) / cells.sum(axis)

    def errors(name: str) -> dict[str, Any]:
        return {"mse": float(mean(f"{name}^2", deviations**2)), "mae": float(mean(name, deviations))}

    baselines = {
        name: errors(name) | ({"period": rows} if rows > 1 else {}) for name, rows in periods.items()
    }
    maes, rmses = mean("model", in_own, 0), np.sqrt(mean("model^2", 1, 0)) * in_own
    by_lead = {name: mean(f"{name}^2", deviations**2, 1).tolist() for name in ("model", *periods)}
    scores: Scores = {
        "mse": errors("model")["mse"],
        "mae": errors("model")["mae"],
        "windows": len(part),
        "baselines": baselines,
        "columns": {
            name: {"mae": float(mae), "rmse": float(rmse)}
            for name, mae, rmse in zip(problem.targets, maes, rmses, strict=True)
        },
        "by_lead": {"mse": by_lead.pop("model"), **by_lead},
        "coverage": {level: float(mean(f"within {level}", 1)) for level in _INTERVALS if bands.exist},
    }
    if bands.exist:
        scores["pinball"] = float(mean("pinball", deviations))
    return scores


def _sums(
    predict: Predict, spec: ModelSpec, bands: Bands, periods: dict[str, int], part: Part, world: World | None
) -> dict[str, np.ndarray]:
    """Sums over all windows, each (horizon, columns)."""
    names = ["cells", "pinball", *(f"within {level}" for level in _INTERVALS)]
    names += [name + power for name in ("model", *periods) for power in ("", "^2")]
    stack = torch.zeros(len(names), part.horizon, part.columns, dtype=torch.float64)
    sums, chunks = dict(zip(names, stack, strict=True)), part.chunks()
    for number in own_chunks(len(chunks), world):
        batch = part.batch(chunks[number])
        windows, truth, scored = batch.inputs.copied_out(), batch.targets.copied_out(), batch.scored_cells()
        forecast = predict(batch.inputs)
        found = {"cells": torch.ones_like(truth)}
        if bands.exist:
            offsets = bands.offsets(spec, forecast, windows, batch.inputs.beside, _QUANTILES)
            quantiles = bands.floored(point(forecast)[..., None] + offsets, windows)
            found["pinball"] = _pinball(quantiles[..., 1:4], truth, _QUANTILES[1:4])
            for level, (low, high) in _INTERVALS.items():
                found[f"within {level}"] = (quantiles[..., low] <= truth) & (truth <= quantiles[..., high])
        points = {"model": bands.floored(point(forecast), windows)}
        for name, period in periods.items():
            history = filled(windows, batch.inputs.beside["observed"], period) if spec.masked else windows
            points[name] = history[:, -period:][:, torch.arange(part.horizon) % period]
        for name, values in points.items():
            found |= {name: _pinball(values, truth), f"{name}^2": _squared(values, truth)}
        for name, values in found.items():
            sums[name] += _counted(values, scored).sum(0).cpu()
    total = world.allreduce(stack.numpy(), name="test errors") if world else stack.numpy()
    return dict(zip(names, total, strict=True))


def own_chunks(chunks: int, world: World | None) -> Iterator[int]:
    """This rank's chunks. Each one that is finished shows the watchdog progress."""
    for number in share(range(chunks), world.rank, world.size) if world else range(chunks):
        yield number
        if world:
            world.beat()


def _counted(values: torch.Tensor, scored: torch.Tensor | None) -> torch.Tensor:
    return values if scored is None else values * scored
