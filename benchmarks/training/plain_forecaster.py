"""The rival: a forecaster as people write it in plain PyTorch, alone or under DDP or Horovod.

    python plain_forecaster.py WINDOWS.npz MODEL EPOCHS BATCH SEED [ddp|horovod]

It has instep's anchor, first weights' scale, optimizer and schedule, so only the way of computing differs.
Its windows are copied out before the clock starts. It imports nothing of instep, and runs on Python 3.9.
"""

import json
import math
import sys
from time import perf_counter

import numpy as np
import torch
from torch import nn

LOOKBACK, HORIZON = 60, 30


class Forecaster(nn.Module):
    def __init__(self, kind, columns):
        super().__init__()
        self.kind = kind
        self.body = nn.LSTM(columns, 64, batch_first=True) if kind == "lstm" else nn.Conv1d(columns, 256, 3)
        self.head = nn.Linear(64 if kind == "lstm" else 256, HORIZON * columns)
        with torch.no_grad():
            self.head.weight *= 0.1
            self.head.bias.zero_()

    def forward(self, windows):
        last = windows[:, -1:]
        if self.kind == "lstm":
            features = self.body(windows - last)[0][:, -1]
        else:
            features = self.body((windows - last).transpose(1, 2)).squeeze(2).relu()
        return self.head(features).view(len(windows), HORIZON, -1) + last


def windows(table, starts, kind):
    first = 0 if kind == "lstm" else LOOKBACK - 3  # the CNN reads three rows, so it is given no more
    inputs = table[starts[:, None] + np.arange(first, LOOKBACK)]
    targets = table[starts[:, None] + np.arange(LOOKBACK, LOOKBACK + HORIZON)]
    return torch.from_numpy(inputs), torch.from_numpy(targets)


def rate_share(step, steps):
    ramp = steps // 20
    if step < ramp:
        return (step + 1) / (ramp + 1)
    return 0.02 + 0.49 * (1 + math.cos(math.pi * (step - ramp) / (steps - ramp)))


def main(path, kind, epochs, batch, seed, strategy=None):
    epochs, batch, stored = int(epochs), int(batch), np.load(path)
    table = stored["table"]
    torch.manual_seed(int(seed))
    model = trained = Forecaster(kind, table.shape[1])
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    rank, size = 0, 1
    if strategy == "ddp":
        torch.distributed.init_process_group("gloo")
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        trained = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif strategy == "horovod":
        import horovod.torch as hvd

        hvd.init()
        rank, size = hvd.rank(), hvd.size()
        optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    starts = stored["train"][: len(stored["train"]) // size * size]
    inputs, targets = windows(table, starts[rank::size], kind)
    val_inputs, val_targets = windows(table, stored["val"], kind)
    steps = epochs * math.ceil(len(starts) / batch)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_share(step, steps))
    history = []
    for _ in range(epochs):
        started = perf_counter()
        for chosen in torch.randperm(len(inputs)).split(batch // size):
            optimizer.zero_grad()
            nn.functional.mse_loss(trained(inputs[chosen]), targets[chosen]).backward()
            optimizer.step()
            schedule.step()
        train_seconds = perf_counter() - started
        with torch.no_grad():
            error = nn.functional.mse_loss(model(val_inputs), val_targets).item()
        history.append(
            {"val_mse": error, "train_seconds": train_seconds, "seconds": perf_counter() - started}
        )
    if rank == 0:
        print(json.dumps(history))


if __name__ == "__main__":
    main(*sys.argv[1:])
