"""A user's model that is slow on rank 1, where the variable SLOW_PHASE says."""

import os
import time

import torch

import instep


def delay(phase, seconds):
    if os.environ["SLOW_PHASE"] == phase and instep.init().rank == 1:
        time.sleep(seconds)


class Model(torch.nn.Linear):
    def forward(self, windows):
        if torch.is_grad_enabled():
            delay("compute", 0.25)
        return super().forward(windows.transpose(1, 2)).transpose(1, 2)


def make(lookback, horizon, columns):
    delay("startup", 3.0)
    return Model(lookback, horizon)
