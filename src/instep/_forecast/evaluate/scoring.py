"""Errors of a forecaster and of the baselines. Each window is scored once, and no filled value is."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from instep._base.order import share
from instep._base.workers import Done, Piece, mapped
from instep._forecast.bands import Bands
from instep._forecast.evaluate.tally import QUANTILES, Tally
from instep._forecast.problem.parts import Part
from instep._models.blend import point
from instep._models.contract import ModelSpec, Predict
from instep._models.losses import loss_named
from instep._models.transform import Scaled
from instep._ranks.world import World
from instep._runs.result import Scores

_squared = loss_named("squared")


def validate(
    predict: Predict, spec: ModelSpec, part: Part, world: World | None = None
) -> tuple[float, float]:
    """The mean squared error on standardised columns, and the model's own loss in its own scale.

    Summed by chunks that do not depend on the ranks, so that neither does the choice of the best epoch.
    """
    problem, chunks = part.table.problem, part.chunks()

    def summed(chunk: range) -> tuple[float, float, int]:
        batch = part.batch(chunk)
        forecast, truth, scored = predict(batch.inputs), batch.targets.copied_out(), batch.scored_cells()
        squares = _counted(_squared(point(forecast), truth), scored).sum(dim=(0, 1)).cpu().numpy()
        error = loss = (squares * (problem.scaling.scale / problem.deviation) ** 2).sum()
        if spec.scaling != "column" or spec.loss != "squared":
            scale = Scaled.of(spec, batch.inputs.copied_out(), batch.inputs.beside).scale
            forecast = forecast / (scale[..., None] if spec.quantiles else scale)
            losses = loss_named(spec.loss)(forecast, truth / scale, spec.quantiles).clamp_max(50)
            loss = float(_counted(losses, scored).sum())
        return error, loss, truth.numel() if scored is None else int(scored.sum())

    sums = np.zeros((len(chunks), 3))
    for number, own in shared_out(summed, chunks, world):
        sums[number] = own
    error, loss, cells = (world.allreduce(sums, name="validation error") if world else sums).sum(axis=0)
    return float(error / max(cells, 1)), float(loss / max(cells, 1))


def score(predict: Predict, spec: ModelSpec, bands: Bands, part: Part, world: World | None = None) -> Scores:
    return tallied(predict, spec, bands, part, world).scores()


def tallied(predict: Predict, spec: ModelSpec, bands: Bands, part: Part, world: World | None = None) -> Tally:
    def forecast_of(chunk: range) -> tuple[Any, ...]:
        origins = part.origins.rows(chunk)
        batch = part.at(origins)
        windows, forecast, quantiles = batch.inputs.copied_out(), predict(batch.inputs), None
        if bands.exist:
            offsets = bands.offsets(spec, forecast, windows, batch.inputs.beside, QUANTILES)
            quantiles = bands.floored(point(forecast)[..., None] + offsets, windows)
        return origins, batch, windows, bands.floored(point(forecast), windows), quantiles

    tally = Tally(part, spec.season)
    for _, made in shared_out(forecast_of, part.chunks(), world):
        tally.add(*made)
    if world:
        tally.add_up_over(world)
    return tally


def shared_out(
    work: Callable[[Piece], Done], pieces: Sequence[Piece], world: World | None
) -> Iterator[tuple[int, Done]]:
    """This rank's pieces by number, on its threads. Each one that is finished shows the watchdog progress."""
    numbers = share(range(len(pieces)), world.rank, world.size) if world else range(len(pieces))
    for done in zip(numbers, mapped(work, pieces[numbers.start : numbers.stop]), strict=True):
        yield done
        if world:
            world.beat()


def _counted(values: torch.Tensor, scored: torch.Tensor | None) -> torch.Tensor:
    return values if scored is None else values * scored
