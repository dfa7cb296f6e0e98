"""Users' own models, for `--model module:factory`."""

import os
import signal
import time
from pathlib import Path

import torch

import instep


class Dense(torch.nn.Module):
    def __init__(self, lookback, horizon, dropout=0.0, before_step=None):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(lookback, horizon))
        self.before_step = before_step

    def forward(self, windows):
        if self.training and self.before_step:
            self.before_step()
        return self.layers(windows.transpose(1, 2)).transpose(1, 2)


def with_dropout(lookback, horizon):
    return Dense(lookback, horizon, dropout=0.3)


def with_a_fault(lookback, horizon):
    """With dropout. While the file FAULT_FILE holds "RANK STEP ACTION", that rank acts once at that step.

    A rank that waits does so until the file holds "go". Asked to stop, it makes FAULT_FILE.stopping.
    """

    def before_step():
        world, order = instep.init(), Path(os.environ.get("FAULT_FILE", "absent"))
        words = order.read_text().split() if order.exists() else []
        if words[:2] != [str(world.rank), str(world.step)]:
            return
        order.write_text("reached")
        if words[2] == "wait":
            while order.read_text() != "go":
                if world.stop_requested:
                    order.with_suffix(".stopping").touch()
                time.sleep(0.02)
        else:
            os.kill(os.getpid(), signal.Signals[words[2]])

    return Dense(lookback, horizon, dropout=0.3, before_step=before_step)


def with_batch_statistics(lookback, horizon):
    return torch.nn.Sequential(torch.nn.BatchNorm1d(lookback), Dense(lookback, horizon, dropout=0.3))


class Informed(torch.nn.Module):
    def __init__(self, lookback, horizon, past, known, static):
        super().__init__()
        self.history = torch.nn.Linear(lookback * (1 + past) + static, horizon)
        self.effects = torch.nn.Linear(known, 1)
        for weights in self.parameters():  # So that a short run's error is not the luck of a draw.
            torch.nn.init.zeros_(weights)

    def forward(self, windows, past, known, static):
        facts = torch.cat([windows.flatten(1), past.flatten(1), static], 1)
        return self.history(facts)[..., None] + self.effects(known[:, windows.shape[1] :])
