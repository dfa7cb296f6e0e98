"""Several forecasts as one."""

from collections.abc import Sequence

import torch


def point(forecast: torch.Tensor) -> torch.Tensor:
    """The median of quantiles, or the forecast itself."""
    return forecast[..., int(forecast.shape[3]) // 2] if forecast.dim() == 4 else forecast


def blended(forecasts: Sequence[torch.Tensor], weights: Sequence[float]) -> torch.Tensor:
    """The weighted mean of the points, with the mean spread of any quantiles, which never cross."""
    forecasts = [own.sort(-1).values if own.dim() == 4 else own for own in forecasts]
    if len(forecasts) == 1:
        return forecasts[0]
    middle = _mean([(point(own), weight) for own, weight in zip(forecasts, weights, strict=True)])
    spreads = [
        (own - point(own)[..., None], weight + 1e-3)
        for own, weight in zip(forecasts, weights, strict=True)
        if own.dim() == 4
    ]
    return middle[..., None] + _mean(spreads) if spreads else middle


def _mean(weighted: list[tuple[torch.Tensor, float]]) -> torch.Tensor:
    total = sum(weight for _, weight in weighted)
    first, *rest = (values * (weight / total) for values, weight in weighted)
    return sum(rest, first)
