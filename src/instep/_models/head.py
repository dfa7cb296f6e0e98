"""The dense layer that turns a window's features into its forecast."""

import torch

from instep._models.contract import ModelSpec

ANCHORED_GAIN = 0.1


def dense_head(features: int, spec: ModelSpec) -> torch.nn.Linear:
    """With the anchor, a small head makes the untrained model close to "repeat the last row"."""
    head = torch.nn.Linear(features, spec.horizon * spec.columns)
    if spec.anchor:
        head.weight.data.mul_(ANCHORED_GAIN)
        head.bias.data.zero_()
    return head
