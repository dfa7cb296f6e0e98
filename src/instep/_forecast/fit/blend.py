"""A run's recipe: those of its members, and the weights between them. A named model is a blend of one."""

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from instep._base.errors import InputError
from instep._forecast.bands import Bands
from instep._forecast.config.settings import Settings
from instep._forecast.evaluate.bands import calibrate, calibration_windows, independent_windows
from instep._forecast.fit.recipes import Descent, Fit, recipe_for
from instep._forecast.fit.weighing import HeldOut
from instep._forecast.forecaster import Forecaster, Single
from instep._forecast.problem.parts import Part, Table
from instep._forecast.problem.problem import Member
from instep._models.blend import blended
from instep._models.catalog import BLENDS, entry
from instep._models.contract import Network
from instep._ranks.world import World
from instep._ranks.world.threads import only_torch_threads, threads_as_workers
from instep._training.loop import Diverged

logger = logging.getLogger(__name__)

_FEWEST_WINDOWS = 3  # that do not overlap much, to weigh members on


class Blend:
    def __init__(
        self, members: list[Member], table: Table, settings: Settings, world: World, checkpoints: Path
    ) -> None:
        self._table, self._world, self._several = table, world, settings.model in BLENDS
        self._last_weighing = "held_out" if settings.refit else "val"
        self._chooses = bool((settings.model_options or {}).get("choose"))
        self.recipes, self.fits, self._figures = {}, dict[str, Fit](), dict[str, dict[str, float]]()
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
        return self._counting([recipe.single for recipe in self.recipes.values()])

    @staticmethod
    def _counting(singles: list[Single]) -> Forecaster:
        """Those that count, and if none of them has quantiles, those that have, for their spread."""
        kept = [single for single in singles if single.member.weight]
        if not any(single.spec.quantiles for single in kept):
            kept += [
                single
                for single in singles
                if single.spec.quantiles and not entry(single.member.name).pretrained
            ]
        return Forecaster(kept)

    def sharing_the_cores(self) -> AbstractContextManager[None]:
        """The default's models are small, so a thread does better with a whole chunk of windows."""
        singles = [recipe.single for recipe in self.recipes.values()]
        if not singles[0].spec.masked:
            return nullcontext()
        small = self._world.device == "cpu" and not any(
            entry(one.member.name).pretrained
            or (isinstance(one.model, Network) and not hasattr(one.model, "prepared"))
            for one in singles
        )
        return threads_as_workers() if small else only_torch_threads()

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
            self._take_the_safest(say=name == self._last_weighing)
            return Bands.as_given(self.forecaster.spec)
        held = HeldOut.of([single.predict for single in light], light[0].spec, part, self._world)
        weights = held.weights(
            [entry(single.member.name).any_series for single in light], choose=self._chooses
        )
        self._set_weights(light, weights)
        self._note(light, held, weights)
        forecasts = blended(held.forecasts, weights.tolist(), Forecaster(light).spec.quantiles)
        bands = calibrate(self._counting(light), part, self._world, forecasts)
        for large in (single for single in singles if all(single is not own for own in light)):
            bands = self._add_large(large, light, bands, calibration_windows(self.part(name)))
        return bands

    def _add_large(self, large: Single, light: list[Single], bands: Bands, part: Part) -> Bands:
        """On the few windows that it can afford. They tell how the bands change, not what they are."""
        others = self._counting(light)
        held = HeldOut.of([others.predict, large.predict], light[0].spec, part, self._world)
        share = held.weights([True] * 2, choose=True)[1] if self._chooses else held.share_of_a_large_model()
        weights = [round(single.member.weight * (1 - share), 3) for single in light]
        self._set_weights([*light, large], [*weights, share])
        self._note([large], held, np.array([1 - share, share]))
        forecasts = blended(held.forecasts, [1 - share, share], large.spec.quantiles)
        if not (others.spec.quantiles and bands.exist):
            return calibrate(self.forecaster, part, self._world, forecasts)
        change = held.misfit(forecasts) / held.misfit(held.forecasts[0])
        return replace(bands, quantiles=bands.quantiles * change)

    def _note(self, singles: list[Single], held: HeldOut, weights: np.ndarray) -> None:
        self._figures |= dict(
            zip([one.member.name for one in singles], held.figures()[-len(singles) :], strict=True)
        )
        self.held_out_mse = float(weights @ held.products @ weights / weights.sum() ** 2)

    @property
    def candidates(self) -> list[dict[str, Any]]:
        return [
            {
                "model": name,
                "weight": recipe.single.member.weight,
                **self._figures[name],
                "seconds": self.fits[name].seconds,
            }
            for name, recipe in self.recipes.items()
            if name in self._figures
        ]

    def refit(self, effort: float = 1) -> None:
        for member in self.forecaster.members:
            recipe = self.recipes[member.name]
            kept = (
                recipe.single.model.state() if len(self.recipes) > 1 and isinstance(recipe, Descent) else {}
            )
            before = {name: own.clone() for name, own in kept.items()}
            try:
                fit = recipe.refit(effort)
            except Diverged as error:
                if len(self.recipes) == 1:
                    raise
                logger.warning("%s has not learnt the newest rows: %s", member.name, error)
                recipe.single.model.load_state(before)
                continue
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
