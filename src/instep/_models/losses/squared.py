"""Squared error, whose best forecast is the mean."""

import torch


def errors(forecast: torch.Tensor, truth: torch.Tensor, levels: tuple[float, ...] = ()) -> torch.Tensor:
    return (forecast - truth).square()
