"""Exponential smoothing for all series at once: a bank of structural models, weighed by each window itself.

A model is a Gaussian process: noise, a wandering level, a damped trend and slowly changing seasons, on the
values or on their logarithms. With its rows ordered newest first and the horizon last, the Cholesky factor of
its covariance turns a window into independent surprises z, and the forecast is linear in z:

    covariance = [[A, 0], [B, C]] [[A, 0], [B, C]]'      z = inverse(A) window      forecast = B z

A shorter history is just fewer z, so one set of matrices serves series of any length. The z also give each
model's likelihood for the window, which weighs the forecasts. Training only chooses which models to keep.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from scipy.optimize import nnls

from instep._base.errors import InputError
from instep._models.contract import Batch, ModelSpec
from instep._models.solver import SolvedModel, as_array

_MOST_ROWS = 400
_RECENT_SEASONS = 16  # of a week, before the rows of earlier years count only as weekly means
_PRODUCTS = 1 << 21  # for each window: decides how many models are kept
_PRODUCTS_TO_CHOOSE = 1 << 24
_EVIDENCE = 24.0  # no model is exactly right, so a window counts as at most this many rows
_TAME = 2.0  # standard deviations by which a row may differ from what the others say of it
# The range of each parameter, on a logarithmic scale. Variances are those of one step or one season.
_RANGES = {
    "noise": (0.02, 1.0),
    "transient": (0.01, 10.0),
    "transient_rows": (1.0, 24.0),
    "level": (1e-4, 1.0),
    "slope": (1e-7, 0.1),
    "slope_rows": (3.0, 100.0),
    "drift": (1e-6, 0.3),
    "season": (0.03, 100.0),
    "season_change": (3e-4, 0.5),
    "sharpness": (0.3, 6.0),
    "long_season": (0.01, 30.0),
    "long_season_change": (1e-3, 0.5),
    "long_sharpness": (0.5, 30.0),
}


class Bank(torch.nn.Module):
    settings: torch.Tensor  # (models, parameters + 1), each from 0 to 1. The last says whether to take logs
    prior: torch.Tensor  # (models,)
    pooling: torch.Tensor  # (lookback, rows)
    whiten: torch.Tensor  # (models, rows, rows)
    log_spreads: torch.Tensor  # (rows, models)
    extend: torch.Tensor  # (models, rows, horizon)
    variances: torch.Tensor  # (models, 1, horizon)
    left_out: torch.Tensor  # (rows, rows): from a window to how each row differs from what the others say
    left_out_spreads: torch.Tensor  # (rows,)
    recency: torch.Tensor  # (rows,)
    scores: torch.Tensor  # (quantiles,), of the normal distribution

    def __init__(self, spec: ModelSpec, settings: torch.Tensor, prior: torch.Tensor) -> None:
        super().__init__()
        self.spec, pooling = spec, _pooling(spec)
        self.register_buffer("settings", settings)
        self.register_buffer("prior", prior)
        factors = [_factors(spec, pooling, one) for one in settings.double()]
        whiten, spreads, extend, variances = (torch.stack(kind) for kind in zip(*factors, strict=True))
        likeliest = whiten[prior.argmax()]
        precision = likeliest.T @ likeliest
        age = torch.arange(pooling.shape[1])
        derived = {
            "pooling": pooling,
            "whiten": whiten.transpose(1, 2),
            "log_spreads": spreads.log().T,
            "extend": extend.transpose(1, 2),
            "variances": variances[:, None],
            "left_out": precision / precision.diagonal(),
            "left_out_spreads": precision.diagonal().rsqrt(),
            "recency": (age > 0) * (0.15 + (-age / max(2 * spec.season, 16)).exp()),
            "scores": torch.special.ndtri(torch.tensor(spec.quantiles)),
        }
        for name, value in derived.items():
            self.register_buffer(name, value.float().contiguous(), persistent=False)

    def forward(self, windows: torch.Tensor, observed: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
        medians, spreads, evidence = self.each(windows, observed, zero, tamed=True)
        weights = (evidence + self.prior.log()[:, None]).softmax(0)[..., None]
        median = (weights * medians).sum(0)
        spread = (weights * (spreads.square() + (medians - median).square())).sum(0).sqrt()
        quantiles = median[..., None] + spread[..., None] * self.scores
        return quantiles.reshape(-1, int(windows.shape[2]), *quantiles.shape[1:]).transpose(1, 2)

    def each(
        self, windows: torch.Tensor, observed: torch.Tensor, zero: torch.Tensor, *, tamed: bool
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each model's median and spread, as (models, windows x columns, horizon), and its log likelihood."""
        x, seen = (
            v.transpose(1, 2).flatten(0, 1) @ self.pooling for v in (windows, observed.to(windows.dtype))
        )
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
        logged = (self.settings[:, -1] > 0.5)[:, None, None]
        z = torch.where(logged, level * logs, x) @ self.whiten * begun
        seen = seen * (self.recency > 0)  # the first surprise is the level itself
        count, squares, lately = seen.sum(1), z.square(), seen * self.recency
        least = 0.5 / (1 + count) ** 2
        variance = ((squares * seen).sum(2) + least) / (count + 0.1)
        jacobian = torch.where(positive[:, 0], -(logs * seen).sum(1), -1e4)
        likelihood = -0.5 * count * variance.log() - (seen @ self.log_spreads).T + logged[:, 0] * jacobian
        variance = ((squares * lately).sum(2) + least) / (lately.sum(1) + 0.1)
        median = z @ self.extend
        spread = (variance[..., None] * (self.variances + (1 - begun) @ self.extend.square())).sqrt()
        growth = (median / level).clamp(-4, 2).exp()
        evidence = likelihood * (_EVIDENCE / (count + _EVIDENCE))
        return (
            torch.where(logged, level * (growth - 1), median),
            torch.where(logged, growth, 1) * spread,
            evidence,
        )


class Smoothing(SolvedModel):
    """The sums are how often each model is the likeliest, and the products of the models' errors."""

    dtype = torch.float32
    module: Bank

    def __init__(self, spec: ModelSpec) -> None:
        rows = _pooling(spec).shape[1]
        self._products = rows * (rows + 2 * spec.horizon)
        self._candidates = int(np.clip(_PRODUCTS_TO_CHOOSE // self._products, 64, 256))
        super().__init__(spec, self._bank(spec, 2))

    def zero_sums(self) -> torch.Tensor:
        return torch.zeros(self._candidates * (self._candidates + 1), dtype=torch.float64)

    def sums(self, batch: Batch) -> torch.Tensor:
        if len(self.module.prior) != self._candidates:
            self.module = self._bank(self.spec, self._candidates).to(self.dtype)
        inputs, scored = batch.inputs, batch.scored_cells()
        medians, _, evidence = self.module.each(
            inputs.copied_out().to("cpu", self.dtype),
            inputs.beside["observed"].cpu(),
            inputs.beside["zero"].to("cpu", self.dtype),
            tamed=False,
        )
        errors = medians - batch.targets.copied_out().cpu().transpose(1, 2).flatten(0, 1)
        if scored is not None:
            errors *= scored.cpu().transpose(1, 2).flatten(0, 1)
        # So weighted, squares stand in for absolute errors, and one wild window decides nothing.
        errors = (errors / (errors.abs().median(0).values + 0.1).sqrt()).flatten(1)
        return torch.cat([evidence.softmax(0).sum(1).double(), (errors @ errors.T).flatten()])

    def solve(self, sums: torch.Tensor) -> None:
        count = self._candidates
        likeliest, products = as_array(sums[:count]), as_array(sums[count:]).reshape(count, count)
        prior = (likeliest + 2 / count) / (likeliest.sum() + 2)
        if products.any():
            products = products / products.diagonal().min().clip(1e-12) + 0.01 * np.eye(count)
            root = np.linalg.cholesky(products).T
            best = nnls(root, np.linalg.solve(root.T, np.ones(count)), maxiter=100 * count)[0]
            prior = (prior + best / best.sum()) / 2
        kept = np.sort(np.argsort(-prior, kind="stable")[: max(12, _PRODUCTS // self._products)])
        self.load_state({"settings": _settings(count)[kept], "prior": torch.from_numpy(prior[kept]).float()})

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        if state.keys() != {"settings", "prior"}:
            raise InputError("The stored weights do not fit smoothing. Use the model that they came from.")
        self.module = Bank(self.spec, state["settings"], state["prior"]).to(self.dtype)

    @staticmethod
    def _bank(spec: ModelSpec, count: int) -> Bank:
        return Bank(spec, _settings(count), torch.ones(count))


def _settings(count: int) -> torch.Tensor:
    """Spread evenly over the ranges, the same at any time."""
    return torch.quasirandom.SobolEngine(len(_RANGES) + 1, scramble=True, seed=0).draw(count)


def _by_week(spec: ModelSpec) -> bool:
    """A year changes smoothly from week to week. A week of hours has a shape for each of its days."""
    return len(spec.seasons) > 1 and spec.seasons[1] > 20 * spec.seasons[0]


def _pooling(spec: ModelSpec) -> torch.Tensor:
    """(lookback, rows), newest first. In a year of days, the old ones become weekly means."""
    age = torch.arange(spec.lookback).flip(0)
    recent = _RECENT_SEASONS * spec.season if _by_week(spec) else _MOST_ROWS
    row = torch.where(age < recent, age, recent + (age - recent) // spec.season)
    members = torch.nn.functional.one_hot(row)[:, :_MOST_ROWS].double()
    return members / members.sum(0)


def _factors(spec: ModelSpec, pooling: torch.Tensor, settings: torch.Tensor) -> tuple[torch.Tensor, ...]:
    ranges = zip(_RANGES.items(), settings.tolist(), strict=False)
    own = {name: low * (high / low) ** share for (name, (low, high)), share in ranges}
    pooling, rows = pooling[pooling.any(1)], pooling.shape[1]
    lag = torch.arange(len(pooling) + spec.horizon, dtype=torch.float64)
    # Slow parts matter less from row to row where a season has many rows.
    slow = max(spec.season / 6, 1)
    kernel = own["noise"] * (lag == 0) + own["transient"] * _fading(lag, own["transient_rows"])
    kernel -= own["level"] / slow * lag / 2
    memory = own["slope_rows"] * slow
    kernel -= own["slope"] / slow**3 * memory**3 / 2 * (lag / memory + torch.expm1(-lag / memory))
    for season, kind in zip([s for s in spec.seasons if s <= len(pooling)], ("", "long_"), strict=False):
        sharpness = own[f"{kind}sharpness"] * (
            max(season / 24, 1) ** 0.5 if not kind else 1 if _by_week(spec) else season / spec.season
        )
        shape = (-2 * (sharpness * (math.pi * lag / season).sin()) ** 2).exp()
        size = own[f"{kind}season"] * slow
        kernel += shape * size * (1 + 8 * own[f"{kind}season_change"] * _fading(lag, 8.0 * season))
    times = lag - len(pooling) + 1
    # Row i of the matrix is a stretch of the kernel and its mirror image.
    covariance = torch.cat([kernel.flip(0), kernel[1:]]).unfold(0, len(lag), 1).flip(0)
    covariance += own["drift"] / slow**3 * times[:, None] * times + 100 * (
        kernel[0] - kernel.min()
    )  # the level is unknown
    place = torch.cat([pooling.argmax(1), rows + torch.arange(spec.horizon)])
    share = torch.cat([pooling.amax(1), torch.ones(spec.horizon)])[:, None]
    for _ in range(2):
        covariance = (
            covariance.new_zeros(rows + spec.horizon, covariance.shape[1])
            .index_add_(0, place, covariance * share)
            .T
        )
    root = torch.linalg.cholesky(covariance)
    whiten = torch.linalg.solve_triangular(root[:rows, :rows], torch.eye(rows, dtype=root.dtype), upper=False)
    return whiten, root.diagonal()[:rows], root[rows:, :rows], root[rows:, rows:].square().sum(1)


def _fading(lag: torch.Tensor, rows: float) -> torch.Tensor:
    return (-lag / rows).exp()
