"""The forecast of a bank of structural models, from their matrices."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from instep._models.arrays import (
    Tensor,
    cast,
    flatten,
    is_traced,
    joined,
    library,
    like,
    permute,
    product,
    softmax,
    take,
)
from instep._models.contract import ModelSpec
from instep._models.formulas.formula import Formula, check_fit
from instep._models.smoothing.effects import Effects

_MOST_ROWS = 400
_RECENT_SEASONS = 16  # of a week, before the rows of earlier years count only as weekly means
_TAME = 2.0  # standard deviations by which a row may differ from what the others say of it


class Opinions(NamedTuple):
    """Of each model, about each column of each window."""

    medians: Tensor  # (models, windows x columns, horizon)
    spreads: Tensor
    likelihood: Tensor  # (models, windows x columns): its logarithm
    count: Tensor  # (windows x columns,): the rows that it rests on


class Bank(Formula):
    stored = ("prior", "worth", "logged", "whiten", "log_spreads", "extend", "variances")
    dtype = "float32"

    prior: Tensor  # (models,)
    worth: Tensor  # (): no model is exactly right, so a window counts as at most this many rows
    logged: Tensor  # (models,): 1 for a model of the logarithms
    whiten: Tensor  # (models, rows, rows)
    log_spreads: Tensor  # (models, rows)
    extend: Tensor  # (models, rows, horizon)
    variances: Tensor  # (models, 1, horizon)
    pooling: Tensor  # from the rows that are not taken singly to their means
    left_out: Tensor  # (rows, rows): from a window to how each row differs from what the others say
    left_out_spreads: Tensor  # (rows,)
    recency: Tensor  # (rows,)
    scores: Tensor  # (quantiles,), of the normal distribution

    def __init__(self, spec: ModelSpec, stored: Mapping[str, np.ndarray]) -> None:
        super().__init__(spec)
        places = places_of_rows(spec)
        age = np.arange(places[-1] + 1)
        pooling = places[::-1, None] == age
        self.used, self.single = len(places), int((places == np.arange(len(places))).sum())
        self.single -= self.single < self.used  # The first pool begins where a single row would.
        likeliest = stored["whiten"][stored["prior"].argmax()]
        pooling = pooling / pooling.sum(0)
        self.effects = Effects(spec, pooling @ likeliest[:, 1:]) if spec.known else None
        precision = likeliest @ likeliest.T
        derived = {
            "pooling": pooling[: self.used - self.single, self.single :],
            "left_out": precision / precision.diagonal(),
            "left_out_spreads": precision.diagonal() ** -0.5,
            "recency": (age > 0) * (0.15 + np.exp(-age / max(2 * spec.season, 16))),
            "scores": [NormalDist().inv_cdf(level) for level in spec.quantiles],
        }
        for name, value in {**stored, **derived}.items():
            setattr(self, name, np.asarray(value, np.float32))

    @classmethod
    def restored(cls, spec: ModelSpec, state: Mapping[str, np.ndarray]) -> "Bank":
        models, rows = np.size(state.get("prior", ())), int(places_of_rows(spec)[-1]) + 1
        each = {"whiten": (rows, rows), "log_spreads": (rows,), "extend": (rows, spec.horizon)}
        each |= {"variances": (1, spec.horizon), "prior": (), "logged": ()}
        check_fit(spec, {name: (models, *shape) for name, shape in each.items()} | {"worth": ()}, state)
        return cls(spec, state)

    def forward(self, windows: Tensor, observed: Tensor, known: Tensor, zero: Tensor) -> Tensor:
        medians, spreads, likelihood, count = self.each(windows, observed, known, zero, tamed=True)
        xp, weights = library(windows), believed(self.prior, likelihood, count, self.worth)
        median = (weights * medians).sum(0)
        spread = xp.sqrt((weights * (xp.square(spreads) + xp.square(medians - median))).sum(0))
        quantiles = median[..., None] + spread[..., None] * self.scores
        return quantiles.reshape(-1, int(windows.shape[2]), *quantiles.shape[1:]).swapaxes(1, 2)

    def each(
        self,
        windows: Tensor,
        observed: Tensor,
        known: Tensor,
        zero: Tensor,
        *,
        tamed: bool,
    ) -> Opinions:
        xp = library(windows)
        x, seen = (own[:, -self.used :].swapaxes(1, 2) for own in (windows, observed))
        seen, ahead = self._newest_first(like(seen, windows)), 0.0
        if self.effects is not None:
            before, ahead = self.effects(x, seen[..., 1:], known)
            x, ahead = x - before, flatten(ahead, 0, 1)
        x, seen = flatten(self._newest_first(x), 0, 1), flatten(seen, 0, 1)
        # Rows before a series begins say nothing. A filled row within it still moves the forecast.
        begun = like(xp.flip(xp.flip(seen, (1,)).cumsum(1), (1,)) > 0, x)
        if tamed:  # so that one storm or outage does not move the level
            misses = product(x, self.left_out)
            usual = (abs(misses) / self.left_out_spreads * seen).sum(1, keepdims=True) / (
                seen.sum(1, keepdims=True) + 1e-6
            )
            reach = _TAME * 1.25 * usual * self.left_out_spreads
            x = x - (misses - xp.minimum(xp.maximum(misses, -reach), reach)) * seen
        level = -zero.flatten()[:, None]
        positive = (level > 0) & (xp.amin(x, 1, keepdims=True) > -0.98 * level)
        level = xp.where(positive, level, 1).clip(max=1000)
        logs = xp.log(xp.where(positive, 1 + x / level, 1))
        logged = (self.logged > 0)[:, None, None]
        z = product(take(xp.stack([x, level * logs]), cast(self.logged, xp.int64), 0), self.whiten)
        z *= begun
        seen = seen * (self.recency > 0)  # the first surprise is the level itself
        count, lately = seen.sum(1), seen * self.recency
        sums = xp.stack([seen, lately], 1) @ permute(xp.square(z), 1, 2, 0)
        squares, recent_squares = (sums[:, kind].T + 0.5 / (1 + count) ** 2 for kind in range(2))
        jacobian = xp.where(positive[:, 0], -(logs * seen).sum(1), -1e4)
        likelihood = -0.5 * count * xp.log(squares / (count + 0.1)) - self.log_spreads @ seen.T
        median, variance = z @ self.extend, recent_squares / (lately.sum(1) + 0.1)
        unseen = (1 - begun) @ xp.square(self.extend) if is_traced(x) or not begun.all() else 0
        spread = xp.sqrt(variance[..., None] * (self.variances + unseen))
        growth = xp.exp((median / level).clip(-4, 2))
        return Opinions(
            xp.where(logged, level * (growth - 1), median) + ahead,
            xp.where(logged, growth, 1) * spread,
            likelihood + logged[:, 0] * jacobian,
            count,
        )

    def _newest_first(self, x: Tensor) -> Tensor:
        """Along the last of three axes, with the old rows pooled."""
        recent = library(x).flip(x[..., -self.single :], (2,))
        return joined(recent, x[..., : -self.single] @ self.pooling) if self.single < self.used else recent


def believed(prior: Tensor, likelihood: Tensor, count: Tensor, worth: Tensor) -> Tensor:
    """(models, windows x columns, 1): each window's weights for the models."""
    return softmax(likelihood * (worth / (count + worth)) + library(prior).log(prior)[:, None])[..., None]


def by_week(spec: ModelSpec) -> bool:
    """A year changes smoothly from week to week. A week of hours has a shape for each of its days."""
    return len(spec.seasons) > 1 and spec.seasons[1] > 20 * spec.seasons[0]


def places_of_rows(spec: ModelSpec) -> np.ndarray:
    """Of the rows that count, newest first. In a year of days, the old ones share a place by week."""
    age = np.arange(spec.lookback)
    recent = _RECENT_SEASONS * spec.season if by_week(spec) else _MOST_ROWS
    places = np.where(age < recent, age, recent + (age - recent) // spec.season)
    return places[places < _MOST_ROWS]
