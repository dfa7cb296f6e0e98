"""A run's recipe: those of its members, and the weights between them. A named model is a blend of one."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from instep._base.errors import InputError
from instep._forecast.config.settings import Settings
from instep._forecast.evaluate.bands import Bands, calibrate, calibration_windows, independent_windows
from instep._forecast.evaluate.scoring import own_chunks
from instep._forecast.fit.recipes import Fit, recipe_for
from instep._forecast.fit.weighing import blend_weights
from instep._forecast.forecaster import Forecaster
from instep._forecast.problem.parts import Part, Table
from instep._forecast.problem.problem import Member
from instep._models.blend import blended, point
from instep._models.catalog import BLENDS, entry
from instep._models.transform import Scaled
from instep._ranks.world import World
from instep._training.loop import Diverged

logger = logging.getLogger(__name__)

_FEWEST_WINDOWS = 3  # that do not overlap much, to weigh members on


class Blend:
    def __init__(
        self, members: list[Member], table: Table, settings: Settings, world: World, checkpoints: Path
    ) -> None:
        self._table, self._world, self._several = table, world, settings.model in BLENDS
        self._chooses = bool((settings.model_options or {}).get("choose"))
        self.recipes, self.fits, self.candidates = {}, dict[str, Fit](), list[dict[str, Any]]()
        for member in members:
            folder = checkpoints / member.name if self._several else checkpoints
            try:
                self.recipes[member.name] = recipe_for(member, table, settings, world, folder)
            except InputError as error:
                if not self._several or entry(member.name).any_series or member is members[0]:
                    raise
                logger.info("%s leaves out %s: %s", settings.model, member.name, error)

    @property
    def forecaster(self) -> Forecaster:
        """Those that count, and one with quantiles for its spread if none of them has any."""
        singles = [recipe.single for recipe in self.recipes.values()]
        kept = [single for single in singles if single.member.weight]
        if not any(single.spec.quantiles for single in kept):
            kept += [single for single in singles if single.spec.quantiles][:1]
        return Forecaster(kept)

    def part(self, name: str) -> Part:
        members = [recipe.single.member for recipe in self.recipes.values()]
        return self._table.part(name, self._table.problem.lookback, members[0].masked).within_reach_of(
            members
        )

    def fit(self) -> None:
        for name, recipe in list(self.recipes.items()):
            try:
                self.fits[name] = recipe.fit()
            except Diverged as error:
                if len(self.recipes) == 1:
                    raise
                logger.warning("The blend leaves out %s: %s", name, error)
                del self.recipes[name]

    def calibrate(self, name: str) -> Bands:
        """Weigh the members on this part, and give the bands of their blend."""
        part = calibration_windows(self.part(name))
        if len(self.recipes) == 1:
            return calibrate(self.forecaster, part, self._world)
        if not len(part) or independent_windows(part) * part.columns < _FEWEST_WINDOWS:
            self._take_the_safest(say=name == "held_out")
            return Bands.as_given(self.forecaster.spec)
        forecasts = self._weigh(part)
        kept = self.forecaster.members
        whole = blended([forecasts[member.name] for member in kept], [member.weight for member in kept])
        return calibrate(self.forecaster, part, self._world, whole)

    def refit(self, effort: float = 1) -> None:
        for member in self.forecaster.members:
            fit = self.recipes[member.name].refit(effort)
            earlier = self.fits.setdefault(member.name, fit)
            earlier.windows += fit.windows * (earlier is not fit)

    def _take_the_safest(self, *, say: bool) -> None:
        safest = next(iter(self.recipes))
        self._set_weights([name == safest for name in self.recipes])
        if say and self._world.rank == 0:
            logger.warning(
                "There is too little data to compare models on, so the safest is taken: %s.", safest
            )

    def _set_weights(self, weights: Any) -> None:
        for recipe, weight in zip(self.recipes.values(), weights, strict=True):
            recipe.single.member = replace(recipe.single.member, weight=float(weight))

    def _weigh(self, part: Part) -> dict[str, torch.Tensor]:
        """Returns each member's forecasts of the part."""
        singles, chunks, world = (
            [recipe.single for recipe in self.recipes.values()],
            part.chunks(),
            self._world,
        )
        shape, spec = (
            (len(part), part.horizon, part.columns),
            max((s.spec for s in singles), key=lambda spec: spec.lookback),
        )
        outputs = [
            torch.zeros(*shape, *[len(s.spec.quantiles)] * bool(s.spec.quantiles), dtype=torch.float64)
            for s in singles
        ]
        truth, weight = torch.zeros(2, *shape, dtype=torch.float64)
        for number in own_chunks(len(chunks), world):
            batch, rows = part.batch(chunks[number]), slice(chunks[number].start, chunks[number].stop)
            for output, single in zip(outputs, singles, strict=True):
                output[rows] = single.predict(batch.inputs)
            scored = batch.scored_cells()
            truth[rows] = batch.targets.copied_out()
            weight[rows] = (1 if scored is None else scored) / Scaled.of(
                spec, batch.inputs.copied_out(), batch.inputs.beside
            ).scale
        for values in (*outputs, truth, weight):
            world.allreduce_(values, name="held-out forecasts")
        misses = torch.stack([point(output) - truth for output in outputs]).nan_to_num_(1e6)
        errors = (misses * weight).clamp_(-50, 50).flatten(2).float().numpy()
        trusted = np.array([entry(single.member.name).any_series for single in singles])
        weights = blend_weights(
            errors, _lateness(part), trusted, independent_windows(part) * part.columns**0.5
        )
        problem, counted = self._table.problem, max(int(weight.count_nonzero()), 1)
        squares = (
            (misses * (weight > 0) * torch.from_numpy(problem.scaling.scale / problem.deviation))
            .square()
            .sum((1, 2, 3))
        )
        if self._chooses:
            weights = np.eye(len(weights))[int(squares.argmin())]
        self._set_weights(weights)
        self.candidates = [
            {
                "model": name,
                "weight": float(weights[place]),
                "val_mse": float(squares[place]) / counted,
                "val_loss": float(np.abs(errors[place]).sum()) / counted,
                "seconds": self.fits[name].seconds,
            }
            for place, name in enumerate(self.recipes)
        ]
        return dict(zip(self.recipes, outputs, strict=True))


def _lateness(part: Part) -> np.ndarray:
    """How far through its own series' windows each one is."""
    origins, numbers = part.origins, np.arange(len(part))
    series = origins.series[origins.bounds.searchsorted(numbers, side="right") - 1]
    first, stop = (series.searchsorted(series, side=side) for side in ("left", "right"))  # type: ignore[call-overload]
    return (numbers - first + 0.5) / (stop - first)
