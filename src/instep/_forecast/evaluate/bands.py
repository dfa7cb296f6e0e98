"""Calibrate bands on rows that the forecaster was not fitted to (split conformal)."""

from dataclasses import replace

import numpy as np
import torch

from instep._base.workers import mapped
from instep._forecast.bands import LEVELS, Bands, movement_of, own_spreads, scale_of
from instep._forecast.forecaster import Forecaster
from instep._forecast.problem.parts import Part
from instep._models.blend import point
from instep._ranks.world import World

_MOST_WINDOWS, _FEWEST_WINDOWS, _CELLS = 2000, 24, 1 << 18
# Overlapping windows repeat one another. A factor is half believed at this many that do not.
_PRIOR_WINDOWS = {"wider": 8, "narrower": 40, "lead": 40, "column": 10}
_TINY = 1e-30


def calibration_windows(part: Part) -> Part:
    cells = part.horizon * part.columns
    return part.thinned(int(np.clip(_CELLS // cells, _FEWEST_WINDOWS, _MOST_WINDOWS)))


def calibrate(
    forecaster: Forecaster, part: Part, world: World, forecasts: torch.Tensor | None = None
) -> Bands:
    """Rank 0 does it. `forecasts` are those of the part's windows, if they are at hand."""
    bands = Bands.as_given(forecaster.spec)
    if not len(part):
        return bands
    if world.rank == 0:
        bands = _calibrated(forecaster, part, world, forecasts)
    return replace(
        bands, **{name: world.broadcast(getattr(bands, name), name=name) for name in ("quantiles", "calm")}
    )


def _calibrated(forecaster: Forecaster, part: Part, world: World, forecasts: torch.Tensor | None) -> Bands:
    spec, pieces = forecaster.spec, []

    def measured(chunk: range) -> list[torch.Tensor]:
        batch = part.batch(chunk)
        forecast = (
            forecaster.predict(batch.inputs) if forecasts is None else forecasts[chunk.start : chunk.stop]
        )
        errors, scored = batch.targets.copied_out() - point(forecast), batch.scored_cells()
        windows = batch.inputs.copied_out()
        scale = scale_of(spec, windows, batch.inputs.beside)
        own = (
            forecast,
            errors if scored is None else errors.masked_fill(~scored, torch.nan),
            scale,
            movement_of(windows) / scale,
        )
        return [values.cpu() for values in own]

    for piece in mapped(measured, part.chunks()):
        pieces.append(piece)
        world.beat()
    forecast, errors, scale, movement = (torch.cat(values) for values in zip(*pieces, strict=True))
    bands, independent = Bands.as_given(spec), independent_windows(part)
    if errors.isnan().all():
        return bands
    if not spec.quantiles:
        # The second keeps a column that mostly stands still, such as rainfall, from dividing by zero.
        calm = torch.maximum(movement.quantile(0.25, dim=0), movement.mean(0) / 4)[0].float()
        calm = torch.where(calm > 0, calm, torch.inf)
        sizes = (errors.abs() / (scale * (movement / calm).clamp_min(1))).numpy()
        usual = _usual_sizes(sizes, independent, flat=False)
        shape = conformal_quantiles(
            (sizes / np.maximum(usual, _TINY))[:, :, usual.any(0)].ravel(), independent * sizes[0].size
        )
        return replace(bands, quantiles=(shape[:, None, None] * usual).astype(np.float32), calm=calm.numpy())

    def relative(level: float) -> np.ndarray:
        low, high = own_spreads(spec, forecast, [0.5 - level / 2, 0.5 + level / 2]).abs().unbind(-1)
        return (errors.abs() / torch.where(errors > 0, high, low).clamp_min(_TINY)).numpy()

    sizes = relative(0.8)
    usual = _usual_sizes(np.minimum(sizes, 4 * np.nanquantile(sizes, 0.8)), independent, flat=True)
    usual = np.maximum(usual / max(usual.mean(), _TINY), 0.1)
    factors = np.array(list(mapped(lambda level: np.nanquantile(relative(level) / usual, level), LEVELS)))
    # Outer levels rest on few values, so they follow the inner ones until there are more.
    inner, count = np.interp(0.8, LEVELS, factors), independent * part.columns
    outer = count / (count + 3 / np.minimum(LEVELS, 1 - LEVELS))
    factors = np.maximum(inner, 1e-6) ** (1 - outer) * np.maximum(factors, 1e-6) ** outer
    # A band is narrowed on more evidence than it is widened on, and is a little wider for resting on little.
    factors **= count / (count + _PRIOR_WINDOWS["wider" if inner > 1 else "narrower"])
    factors *= 1 + 1 / max(count, 4)
    return replace(bands, quantiles=(factors[:, None, None] * usual).astype(np.float32))


def conformal_quantiles(sizes: np.ndarray, independent: float) -> np.ndarray:
    """For each level, the size that a new one stays within that often. The fewer there are, the larger."""
    sizes = sizes[~np.isnan(sizes)]
    if not len(sizes):
        return np.ones(len(LEVELS))
    return np.quantile(
        sizes, np.minimum(LEVELS * (1 + 1 / min(independent, len(sizes))) - 1e-9, 1), method="inverted_cdf"
    )


def _usual_sizes(sizes: np.ndarray, independent: float, *, flat: bool) -> np.ndarray:
    """(horizon, columns): the mean size. With few windows, it is near a column's share times a lead's.

    With `flat`, the model has itself allowed for leads and columns, so those shares are drawn towards 1.
    """
    seen = ~np.isnan(sizes)

    def mean(values: np.ndarray, axis: int | tuple[int, ...] | None, otherwise: float) -> np.ndarray:
        count = seen.sum(axis)
        return np.where(count > 0, np.where(seen, values, 0).sum(axis) / np.maximum(count, 1), otherwise)

    def believed(kind: str, count: float) -> float:
        return count / (count + _PRIOR_WINDOWS[kind])

    whole = float(mean(sizes, None, 1))
    by_column = mean(sizes, (0, 1), whole)
    by_lead = mean(sizes / np.maximum(by_column, _TINY), (0, 2), 1)
    if flat:
        by_column = whole + (by_column - whole) * believed("column", independent)
        by_lead = 1 + (by_lead - 1) * believed("lead", independent * sizes.shape[2])
    both = by_lead[:, None] * by_column
    return both + np.where(seen.any(0), mean(sizes, 0, 0) - both, 0) * believed(
        "lead", independent / (1 + 3 * flat)
    )


def independent_windows(part: Part) -> float:
    """Errors a third of a horizon apart have much less in common."""
    apart = np.diff(part.origins.rows(np.arange(len(part)))) * 3 / part.horizon
    return float(1 + np.minimum(apart, 1).sum())
