"""A run's recipe: those of its members, and the weights between them. A named model is a blend of one."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from instep._base.errors import InputError
from instep._forecast.bands import Bands
from instep._forecast.config.settings import Settings
from instep._forecast.evaluate.bands import calibrate, calibration_windows, independent_windows
from instep._forecast.fit.recipes import Fit, recipe_for
from instep._forecast.fit.weighing import HeldOut
from instep._forecast.forecaster import Forecaster, Single
from instep._forecast.problem.parts import Part, Table
from instep._forecast.problem.problem import Member
from instep._models.blend import blended
from instep._models.catalog import BLENDS, entry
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
        self.held_out_mse: float | None = None  # where the members were last weighed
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
        """Those that count, and if none of them has quantiles, those that have, for their spread."""
        singles = [recipe.single for recipe in self.recipes.values()]
        kept = [single for single in singles if single.member.weight]
        if not any(single.spec.quantiles for single in kept):
            kept += [
                single
                for single in singles
                if single.spec.quantiles and not entry(single.member.name).pretrained
            ]
        return Forecaster(kept)

    def part(self, name: str, members: list[Member] | None = None) -> Part:
        """As far as these members can be run on it. The default is all of them."""
        members = members or [recipe.single.member for recipe in self.recipes.values()]
        lookback = max(member.lookback for member in members)
        return self._table.part(name, lookback, members[0].masked).within_reach_of(members)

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
        singles = [recipe.single for recipe in self.recipes.values()]
        light = [single for single in singles if not entry(single.member.name).pretrained] or singles
        part = calibration_windows(self.part(name, [single.member for single in light]))
        if len(singles) == 1:
            return calibrate(self.forecaster, part, self._world)
        if not len(part) or independent_windows(part) * part.columns < _FEWEST_WINDOWS:
            self._take_the_safest(say=name == "held_out")
            return Bands.as_given(self.forecaster.spec)
        held = HeldOut.of([single.predict for single in light], light[0].spec, part, self._world)
        weights = held.weights(
            [entry(single.member.name).any_series for single in light], choose=self._chooses
        )
        figures = dict(zip((single.member.name for single in light), held.figures(), strict=True))
        self._set_weights(light, weights)
        if len(light) < len(singles):
            # A large model is weighed against the others' blend, on the few windows that it can afford.
            part, large = (
                calibration_windows(self.part(name)),
                [one for one in singles if all(one is not own for own in light)],
            )
            held = HeldOut.of(
                [Forecaster(light).predict, *(one.predict for one in large)], light[0].spec, part, self._world
            )
            shares = held.weights([True] * (1 + len(large)), choose=self._chooses)
            figures |= dict(zip((single.member.name for single in large), held.figures()[1:], strict=True))
            self._set_weights([*light, *large], [*np.round(shares[0] * weights, 3), *shares[1:]])
            weights = shares
        self.held_out_mse = float(weights @ held.products @ weights / weights.sum() ** 2)
        self.candidates = [
            {
                "model": own.name,
                "weight": own.weight,
                **figures[own.name],
                "seconds": self.fits[own.name].seconds,
            }
            for own in (single.member for single in singles)
        ]
        forecasts = blended(held.forecasts, weights.tolist(), self.forecaster.spec.quantiles)
        return calibrate(self.forecaster, part, self._world, forecasts)

    def refit(self, effort: float = 1) -> None:
        for member in self.forecaster.members:
            fit = self.recipes[member.name].refit(effort)
            earlier = self.fits.setdefault(member.name, fit)
            earlier.windows += fit.windows * (earlier is not fit)

    def _take_the_safest(self, *, say: bool) -> None:
        singles = [recipe.single for recipe in self.recipes.values()]
        safest = next((one for one in singles if entry(one.member.name).pretrained), singles[0])
        self._set_weights(singles, [single is safest for single in singles])
        if say and self._world.rank == 0:
            logger.warning(
                "There is too little data to compare models on, so the safest is taken: %s.",
                safest.member.name,
            )

    @staticmethod
    def _set_weights(singles: list[Single], weights: Any) -> None:
        for single, weight in zip(singles, weights, strict=True):
            single.member = replace(single.member, weight=float(weight))
