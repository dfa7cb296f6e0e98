"""One training step of a model, on an engine and as a plain PyTorch loop, over the same batches."""

from itertools import cycle
from time import process_time

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.harness import best_seconds
from instep._base.order.batches import Order
from instep._engines.build import build, plain_module
from instep._models.catalog import auto_run_length
from instep._models.contract import Batch, ModelSpec, Windows

ROWS = 128 * 1400  # as in ProxyTSPRD's grid set, so that runs seldom overlap by chance
LOOKBACK, HORIZON = 60, 30


def set_threads(threads):
    torch.set_num_threads(threads)
    threadpool_limits(threads)


def gemm_rate(clock=process_time):
    """Operations a second. Which library makes the most of a core depends on who made the CPU."""
    a, out = torch.randn(1024, 1024), torch.empty(1024, 1024)
    blocked = a.to_mkldnn() if torch.backends.mkldnn.is_available() else a
    products = {
        "oneDNN": lambda: torch.nn.functional.linear(blocked, blocked),
        "torch": lambda: torch.mm(a, a, out=out),
        "NumPy": lambda: np.matmul(a.numpy(), a.numpy(), out=out.numpy()),
    }
    return 2 * 1024**3 / min(best_seconds(products, 8, clock).values())


class Workload:
    def __init__(self, model, columns, batch_size, device="cpu", gpu_engine="reference"):
        self.spec = ModelSpec(model, columns, LOOKBACK, HORIZON)
        self.batch_size, self.device, self.gpu_engine = batch_size, device, gpu_engine
        self.run_length = auto_run_length(model, columns, batch_size)
        rows = torch.randn(ROWS, columns, generator=torch.Generator().manual_seed(0)).to(device)
        order = Order(ROWS - LOOKBACK - HORIZON, batch_size, run_length=self.run_length)
        steps = (torch.from_numpy(np.sort(order.samples(0, order.batch(step)))) for step in range(16))
        self.batches = [
            Batch(Windows(rows, starts, LOOKBACK), Windows(rows, starts + LOOKBACK, HORIZON))
            for starts in steps
        ]

    def network(self, **settings):
        return build(self.spec, device=self.device, gpu_engine=self.gpu_engine, **settings)

    def engine_step(self, **settings):
        network, batches = self.network(**settings), cycle(self.batches)
        network.weights.grad = network.gradient
        optimizer = torch.optim.Adam([network.weights], fused=True)

        def step():
            network.backward(next(batches), 1 / self.batch_size)
            optimizer.step()

        return step

    def plain_step(self):
        """It has no anchor to compute, and never waits for the loss."""
        module = plain_module(self.spec).to(self.device)
        optimizer = torch.optim.Adam(module.parameters(), fused=True)
        rows = self.batches[0].inputs.rows
        batches = cycle([batch.inputs.starts.to(self.device) for batch in self.batches])

        def step():
            starts = next(batches)
            inputs = Windows(rows, starts, LOOKBACK).copied_out()
            targets = Windows(rows, starts + LOOKBACK, HORIZON).copied_out()
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(module(inputs), targets).backward()
            optimizer.step()

        return step
