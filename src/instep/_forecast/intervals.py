"""Prediction intervals from validation residuals, for each lead time and column (split conformal).

Errors grow with a signal's movement, so one width for all windows fails where the future is rougher than the
validation part. Each residual is divided by its window's unrest before the quantiles are taken, and each
interval is multiplied by the unrest of its own window.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from instep._base.errors import InputError
from instep._forecast.batches import Part, scored_cells
from instep._forecast.scoring import Forecaster
from instep._forecast.tensor_files import write_tensors
from instep._models.compact import compact_windows
from instep._models.contract import Windows
from instep._ranks.world import World

LEVELS = np.array([0.1, 0.3, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.925, 0.95, 0.975, 0.99])
_MOST_WINDOWS = 4000
_FEWEST_WINDOWS = 200
_CELLS = 1 << 23


@dataclass(frozen=True)
class Intervals:
    """In the table's units. The fields are those of the stored file."""

    levels: torch.Tensor
    quantiles: torch.Tensor  # (levels, horizon, columns)
    calm: torch.Tensor  # (columns,): the movement above which a window's interval widens

    def half_widths(self, level: float) -> Forecaster:
        """For any windows, (windows, horizon, columns). On the line between the two nearest stored levels."""
        levels = self.levels.tolist()
        if (
            isinstance(level, bool)
            or not isinstance(level, int | float)
            or not levels[0] <= level <= levels[-1]
        ):
            raise InputError(
                f"interval is {level!r}. It must be from {levels[0]} to {levels[-1]}, such as 0.9."
            )
        place = float(np.interp(level, levels, np.arange(len(levels))))
        below = min(int(place), len(levels) - 2)
        width = self.quantiles[below].lerp(self.quantiles[below + 1], place - below)
        return lambda inputs: (width * _unrest(_movement(inputs), self.calm)).to(inputs.rows.device)

    def save(self, path: Path) -> None:
        write_tensors(path, vars(self))


def calibrate(forecaster: Forecaster, part: Part, world: World) -> Intervals:
    """Rank 0 does it, on evenly spaced windows."""
    shape = part.horizon, part.rows.shape[1]
    quantiles, calm = np.zeros((len(LEVELS), *shape), np.float32), np.zeros(shape[1], np.float32)
    if world.rank == 0:
        count = min(len(part), _MOST_WINDOWS, max(_FEWEST_WINDOWS, _CELLS // (shape[0] * shape[1])))
        samples = np.arange(count) * len(part) // count
        residuals, movements = np.empty((*shape, count), np.float32), torch.empty(count, shape[1])
        for chunk in part.chunks(count):
            batch = part.batch(samples[chunk.start : chunk.stop])
            errors = batch.targets.copied_out().sub_(forecaster(batch.inputs)).abs_()
            if (scored := scored_cells(batch)) is not None:
                errors.masked_fill_(~scored, torch.inf)
            residuals[..., chunk.start : chunk.stop] = errors.permute(1, 2, 0).cpu().numpy()
            movements[chunk.start : chunk.stop] = _movement(batch.inputs)
            world.beat()
        # The second keeps a column that mostly stands still, such as rainfall, from dividing by zero.
        calm = np.maximum(np.quantile(movements.numpy(), 0.25, axis=0), movements.numpy().mean(axis=0) / 4)
        calm = np.where(calm > 0, calm, np.inf).astype(np.float32)
        residuals /= _unrest(movements, torch.from_numpy(calm)).permute(1, 2, 0).numpy()
        quantiles = conformal_quantiles(residuals)
    quantiles, calm = world.broadcast(quantiles, name="intervals"), world.broadcast(calm, name="calm")
    return Intervals(*map(torch.from_numpy, (LEVELS, quantiles, calm)))


def conformal_quantiles(residuals: NDArray[np.float32]) -> NDArray[np.float32]:
    """The ceil((n + 1) level)-th smallest along the last axis, of the n that are finite. NaN where n is 0."""
    residuals.sort(axis=-1)
    finite = np.isfinite(residuals).sum(axis=-1, keepdims=True)
    places = np.minimum(np.ceil((finite + 1) * LEVELS - 1e-9).astype(np.int64), finite) - 1
    chosen = np.where(finite > 0, np.take_along_axis(residuals, places, axis=-1), np.nan)
    return np.ascontiguousarray(np.moveaxis(chosen, -1, 0), np.float32)


def _movement(inputs: Windows) -> torch.Tensor:
    """(windows, columns): the mean size of a step from one row to the next."""
    own = compact_windows(inputs, torch.float64)
    travelled = own.rows.diff(dim=0, prepend=own.rows[:1]).abs_().cumsum_(0)
    return ((travelled[own.starts + own.length - 1] - travelled[own.starts]) / max(own.length - 1, 1)).float()


def _unrest(movement: torch.Tensor, calm: torch.Tensor) -> torch.Tensor:
    """(windows, 1, columns). Never below 1: a still window may be about to jump."""
    return (movement / calm).clamp_(min=1)[:, None]
