"""Errors of a forecaster and of the baselines. Each window is scored once, and no filled value is."""

from collections.abc import Iterator

import numpy as np
import torch

from instep._base.order import share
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
    return tallied(predict, spec, bands, part, world).scores()


def tallied(predict: Predict, spec: ModelSpec, bands: Bands, part: Part, world: World | None = None) -> Tally:
    tally, chunks = Tally(part, spec.season), part.chunks()
    for number in own_chunks(len(chunks), world):
        origins = part.origins.rows(chunks[number])
        batch = part.at(origins)
        windows, forecast, quantiles = batch.inputs.copied_out(), predict(batch.inputs), None
        if bands.exist:
            offsets = bands.offsets(spec, forecast, windows, batch.inputs.beside, QUANTILES)
            quantiles = bands.floored(point(forecast)[..., None] + offsets, windows)
        tally.add(origins, batch, windows, bands.floored(point(forecast), windows), quantiles)
    if world:
        tally.add_up_over(world)
    return tally


def own_chunks(chunks: int, world: World | None) -> Iterator[int]:
    """This rank's chunks. Each one that is finished shows the watchdog progress."""
    for number in share(range(chunks), world.rank, world.size) if world else range(chunks):
        yield number
        if world:
            world.beat()


def _counted(values: torch.Tensor, scored: torch.Tensor | None) -> torch.Tensor:
    return values if scored is None else values * scored
