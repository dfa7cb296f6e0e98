"""Several forecasts as one."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from instep._models.arrays import Tensor, ascending, like

_DISAGREEMENT = 0.7  # the share of the variance between members that their own spreads leave out


def point(forecast: Tensor) -> Tensor:
    """The median of quantiles, or the forecast itself."""
    return forecast[..., int(forecast.shape[3]) // 2] if forecast.ndim == 4 else forecast


def level_shares(levels: Sequence[float], asked: Sequence[float]) -> np.ndarray:
    """(levels, asked): from quantiles less their median to others, on the line through normal scores."""
    own, scores = (np.array([NormalDist().inv_cdf(level) for level in some]) for some in (levels, asked))
    within = np.clip(scores, own[0], own[-1])
    shares = np.array([np.interp(within, own, one) for one in np.eye(len(own))])
    return shares * np.divide(scores, within, out=np.zeros(len(asked)), where=within != 0)


def blended(forecasts: Sequence[Tensor], weights: Sequence[float], levels: Sequence[float]) -> Tensor:
    """The weighted mean of the points, with the mean spread of any quantiles, which never cross.

    The spread is wider where the members disagree.
    """
    forecasts = [ascending(own) if own.ndim == 4 else own for own in forecasts]
    if len(forecasts) == 1:
        return forecasts[0]
    if any(own.ndim == 4 and weight for own, weight in zip(forecasts, weights, strict=True)):
        forecasts = [own if weight else point(own) for own, weight in zip(forecasts, weights, strict=True)]
    middle = _mean([(point(own), weight) for own, weight in zip(forecasts, weights, strict=True)])
    spreads = [
        (own - point(own)[..., None], weight + 1e-3)
        for own, weight in zip(forecasts, weights, strict=True)
        if own.ndim == 4
    ]
    if not spreads:
        return middle
    scores = np.array([NormalDist().inv_cdf(level) for level in levels])
    variance = _mean(
        [((point(own) - middle) ** 2, weight) for own, weight in zip(forecasts, weights, strict=True)]
    )
    squares = _mean(spreads) ** 2 + _DISAGREEMENT * variance[..., None] * like(scores**2, middle)
    return middle[..., None] + like(np.sign(scores), middle) * squares**0.5


def _mean(weighted: list[tuple[Tensor, float]]) -> Tensor:
    total = sum(weight for _, weight in weighted)
    first, *rest = (values * (weight / total) for values, weight in weighted)
    return sum(rest, first)
