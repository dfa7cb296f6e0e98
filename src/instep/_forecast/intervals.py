"""Prediction intervals from validation residuals, for each lead time and column (split conformal)."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from instep._errors import InputError
from instep._forecast.batches import Part, scored_cells
from instep._forecast.scoring import Forecaster
from instep._forecast.tensor_files import write_tensors
from instep._world import World

LEVELS = np.array([0.1, 0.3, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.925, 0.95, 0.975, 0.99])
_MOST_WINDOWS = 4000
_FEWEST_WINDOWS = 200
_CELLS = 1 << 23


def residual_quantiles(forecaster: Forecaster, part: Part, world: World) -> NDArray[np.float32]:
    """(levels, horizon, columns), in the table's units. Rank 0 works them out on evenly spaced windows."""
    shape = part.horizon, part.rows.shape[1]
    quantiles = np.zeros((len(LEVELS), *shape), np.float32)
    if world.rank == 0:
        count = min(len(part), _MOST_WINDOWS, max(_FEWEST_WINDOWS, _CELLS // (shape[0] * shape[1])))
        samples = np.arange(count) * len(part) // count
        residuals = np.empty((*shape, count), np.float32)
        for chunk in part.chunks(count):
            batch = part.batch(samples[chunk.start : chunk.stop])
            errors = batch.targets.copied_out().sub_(forecaster(batch.inputs)).abs_()
            if (scored := scored_cells(batch)) is not None:
                errors.masked_fill_(~scored, torch.inf)
            residuals[..., chunk.start : chunk.stop] = errors.permute(1, 2, 0).cpu().numpy()
            world.beat()
        quantiles = conformal_quantiles(residuals)
    return world.broadcast(quantiles, name="intervals")


def conformal_quantiles(residuals: NDArray[np.float32]) -> NDArray[np.float32]:
    """The ceil((n + 1) level)-th smallest along the last axis, of the n that are finite. NaN where n is 0."""
    residuals.sort(axis=-1)
    finite = np.isfinite(residuals).sum(axis=-1, keepdims=True)
    places = np.minimum(np.ceil((finite + 1) * LEVELS - 1e-9).astype(np.int64), finite) - 1
    chosen = np.where(finite > 0, np.take_along_axis(residuals, places, axis=-1), np.nan)
    return np.ascontiguousarray(np.moveaxis(chosen, -1, 0), np.float32)


def half_width(
    quantiles: NDArray[np.float32], level: float, levels: NDArray[np.float64] = LEVELS
) -> NDArray[np.float32]:
    """(horizon, columns), on the line between the two nearest stored levels."""
    if isinstance(level, bool) or not isinstance(level, int | float) or not levels[0] <= level <= levels[-1]:
        raise InputError(f"interval is {level!r}. It must be from {levels[0]} to {levels[-1]}, such as 0.9.")
    place = np.interp(level, levels, np.arange(len(levels)))
    below = min(int(place), len(levels) - 2)
    return quantiles[below] + np.float32(place - below) * (quantiles[below + 1] - quantiles[below])


def save(path: Path, quantiles: NDArray[np.float32]) -> None:
    write_tensors(path, {"levels": torch.from_numpy(LEVELS), "quantiles": torch.from_numpy(quantiles)})
