"""The dense layer that turns a window's features into its forecast."""

import math

import torch

from instep._models.contract import ModelSpec

ANCHORED_GAIN = 0.1


def forecast_shape(spec: ModelSpec) -> tuple[int, ...]:
    """Of one window's forecast."""
    return (spec.horizon, spec.columns, len(spec.quantiles))[: 3 if spec.quantiles else 2]


def dense_head(features: int, spec: ModelSpec) -> torch.nn.Linear:
    """With the anchor, a small head makes the untrained model close to "repeat the last row"."""
    head = torch.nn.Linear(features, math.prod(forecast_shape(spec)))
    if spec.anchor:
        head.weight.data.mul_(ANCHORED_GAIN)
        head.bias.data.zero_()
    return head
