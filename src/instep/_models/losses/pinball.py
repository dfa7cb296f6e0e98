"""Pinball loss, whose best forecast is each quantile. Doubled, so that the median's is its absolute error."""

import torch


def errors(forecast: torch.Tensor, truth: torch.Tensor, levels: tuple[float, ...] = ()) -> torch.Tensor:
    if not levels:
        return (forecast - truth).abs()
    miss = truth[..., None] - forecast
    return (miss.abs() + miss * (2 * miss.new_tensor(levels) - 1)).mean(-1)
