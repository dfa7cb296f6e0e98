"""The forecast of a bank of structural models, from their matrices."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch

from instep._models.contract import ModelSpec
from instep._models.smoothing.effects import Effects

_MOST_ROWS = 400
_RECENT_SEASONS = 16  # of a week, before the rows of earlier years count only as weekly means
_TAME = 2.0  # standard deviations by which a row may differ from what the others say of it
STORED = ("prior", "worth", "logged", "whiten", "log_spreads", "extend", "variances")


class Opinions(NamedTuple):
    """Of each model, about each column of each window."""

    medians: torch.Tensor  # (models, windows x columns, horizon)
    spreads: torch.Tensor
    likelihood: torch.Tensor  # (models, windows x columns): its logarithm
    count: torch.Tensor  # (windows x columns,): the rows that it rests on


class Bank(torch.nn.Module):
    prior: torch.Tensor  # (models,)
    worth: torch.Tensor  # (): no model is exactly right, so a window counts as at most this many rows
    logged: torch.Tensor  # (models,): 1 for a model of the logarithms
    whiten: torch.Tensor  # (models, rows, rows)
    log_spreads: torch.Tensor  # (models, rows)
    extend: torch.Tensor  # (models, rows, horizon)
    variances: torch.Tensor  # (models, 1, horizon)
    pooling: torch.Tensor  # (lookback, rows)
    left_out: torch.Tensor  # (rows, rows): from a window to how each row differs from what the others say
    left_out_spreads: torch.Tensor  # (rows,)
    recency: torch.Tensor  # (rows,)
    scores: torch.Tensor  # (quantiles,), of the normal distribution

    def __init__(self, spec: ModelSpec, stored: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.spec, places = spec, places_of_rows(spec)
        age = np.arange(places[-1] + 1)
        pooling = np.pad(places[::-1, None] == age, [(spec.lookback - len(places), 0), (0, 0)])
        likeliest = stored["whiten"][stored["prior"].argmax()]
        pooling = pooling / pooling.sum(0)
        self.effects = Effects(spec, pooling @ likeliest[:, 1:]) if spec.known else None
        precision = likeliest @ likeliest.T
        derived = {
            "pooling": pooling,
            "left_out": precision / precision.diagonal(),
            "left_out_spreads": precision.diagonal() ** -0.5,
            "recency": (age > 0) * (0.15 + np.exp(-age / max(2 * spec.season, 16))),
            "scores": [NormalDist().inv_cdf(level) for level in spec.quantiles],
        }
        for name, value in {**stored, **derived}.items():
            self.register_buffer(name, torch.from_numpy(np.asarray(value, np.float32)), name in STORED)

    def forward(
        self, windows: torch.Tensor, observed: torch.Tensor, known: torch.Tensor, zero: torch.Tensor
    ) -> torch.Tensor:
        medians, spreads, likelihood, count = self.each(windows, observed, known, zero, tamed=True)
        weights = believed(self.prior, likelihood, count, self.worth)
        median = (weights * medians).sum(0)
        spread = (weights * (spreads.square() + (medians - median).square())).sum(0).sqrt()
        quantiles = median[..., None] + spread[..., None] * self.scores
        return quantiles.reshape(-1, int(windows.shape[2]), *quantiles.shape[1:]).transpose(1, 2)

    def each(
        self,
        windows: torch.Tensor,
        observed: torch.Tensor,
        known: torch.Tensor,
        zero: torch.Tensor,
        *,
        tamed: bool,
    ) -> Opinions:
        x, seen = windows.transpose(1, 2), observed.to(windows.dtype).transpose(1, 2) @ self.pooling
        ahead = x.new_zeros(1)
        if self.effects is not None:
            before, ahead = self.effects(x, seen[..., 1:], known)
            x, ahead = x - before, ahead.flatten(0, 1)
        x, seen = x.flatten(0, 1) @ self.pooling, seen.flatten(0, 1)
        # Rows before a series begins say nothing. A filled row within it still moves the forecast.
        begun = (seen.flip(1).cumsum(1).flip(1) > 0).to(x.dtype)
        if tamed:  # so that one storm or outage does not move the level
            misses = x @ self.left_out
            usual = (misses.abs() / self.left_out_spreads * seen).sum(1, keepdim=True) / (
                seen.sum(1, keepdim=True) + 1e-6
            )
            reach = _TAME * 1.25 * usual * self.left_out_spreads
            x = x - (misses - torch.minimum(torch.maximum(misses, -reach), reach)) * seen
        level = -zero.flatten()[:, None]
        positive = (level > 0) & (x.amin(1, keepdim=True) > -0.98 * level)
        level = torch.where(positive, level, 1).clamp_max(1000)
        logs = torch.where(positive, 1 + x / level, 1).log()
        logged = (self.logged > 0)[:, None, None]
        z = torch.stack([x, level * logs])[self.logged.long()] @ self.whiten * begun
        seen = seen * (self.recency > 0)  # the first surprise is the level itself
        count, lately = seen.sum(1), seen * self.recency
        sums = torch.stack([seen, lately], 1) @ z.square().permute(1, 2, 0)
        squares, recent_squares = (sums.permute(1, 2, 0) + 0.5 / (1 + count) ** 2).unbind(0)
        jacobian = torch.where(positive[:, 0], -(logs * seen).sum(1), -1e4)
        likelihood = -0.5 * count * (squares / (count + 0.1)).log() - self.log_spreads @ seen.T
        median, variance = z @ self.extend, recent_squares / (lately.sum(1) + 0.1)
        spread = (variance[..., None] * (self.variances + (1 - begun) @ self.extend.square())).sqrt()
        growth = (median / level).clamp(-4, 2).exp()
        return Opinions(
            torch.where(logged, level * (growth - 1), median) + ahead,
            torch.where(logged, growth, 1) * spread,
            likelihood + logged[:, 0] * jacobian,
            count,
        )


def believed(
    prior: torch.Tensor, likelihood: torch.Tensor, count: torch.Tensor, worth: torch.Tensor | float
) -> torch.Tensor:
    """(models, windows x columns, 1): each window's weights for the models."""
    return (likelihood * (worth / (count + worth)) + prior.log()[:, None]).softmax(0)[..., None]


def by_week(spec: ModelSpec) -> bool:
    """A year changes smoothly from week to week. A week of hours has a shape for each of its days."""
    return len(spec.seasons) > 1 and spec.seasons[1] > 20 * spec.seasons[0]


def places_of_rows(spec: ModelSpec) -> np.ndarray:
    """Of the rows that count, newest first. In a year of days, the old ones share a place by week."""
    age = np.arange(spec.lookback)
    recent = _RECENT_SEASONS * spec.season if by_week(spec) else _MOST_ROWS
    places = np.where(age < recent, age, recent + (age - recent) // spec.season)
    return places[places < _MOST_ROWS]
