"""A user's model that is slow on rank 1, in the phase that SLOW_PHASE names."""

import os
import time

import torch

import instep


def delay(phase, share):
    """By a share of the start-up so far, so that it stands out on a busy machine too."""
    world = instep.init()
    if os.environ["SLOW_PHASE"] == phase and world.rank == 1:
        time.sleep(share * max(1.5, world.account()["seconds"]["startup"]))


class Model(torch.nn.Linear):
    def forward(self, windows):
        if torch.is_grad_enabled():
            delay("compute", 1 / 8)
        return super().forward(windows.transpose(1, 2)).transpose(1, 2)


def make(lookback, horizon):
    delay("startup", 1)
    return Model(lookback, horizon)
