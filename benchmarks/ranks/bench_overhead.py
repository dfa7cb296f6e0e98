"""What keeping ranks in step costs.

Two ranks of one thread each. A reduction is timed after 2 ms of work, as in a training step, beside
`torch.distributed.all_reduce` on gloo, taking turns; 1.27 MB is the gradient of the LSTM on 136 columns.

The watchdog's cost is too small to show as a difference between two runs, so its parts are measured and
added. One is the processor time of the launcher, its host agent and the heartbeats while the ranks sleep, all
charged to the step. The other is the time that a step's collective and phases take when no bytes are sent.

Over a plain DistributedDataParallel script with a step of about 10 ms, the first part is taken while the
ranks train, as a share of the ranks' cores. The second is the processor time from the last gradient to the
end of the backward pass, with the watchdog's kernels in place and taken away, in turns; medians count.
"Kernels alone" is how NCCL is watched, and gloo on a torch before 2.13. Over half of its time is
torch's own, for calling any kernel that is written in Python.
"""

import os
import statistics
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import instep
from benchmarks.harness import Figure
from instep._data import simulate_grid
from instep._ranks.launch import Ranks
from instep._ranks.watchdog.torch_distributed.in_rank.call_log import CallLog
from instep._ranks.watchdog.torch_distributed.in_rank.recorder import Recorder

GRADIENT = 316_912
BATCHES = (1024, 256)


def run() -> Iterator[Figure]:
    preload = ["torch", "instep._forecast.fit.job", "instep._forecast.fit.rank", __name__]
    with TemporaryDirectory() as scratch, Ranks(2, preload=preload, threads=1) as ranks:
        data = Path(scratch, "grid")
        simulate_grid(data, 8, rows=1113)  # 1,024 windows in each
        for what, (ours, theirs) in ranks.run(latencies, folder=scratch)[0].items():
            measured = f"{ours * 1e6:.0f} µs against {theirs * 1e6:.0f}: **{theirs / ours:.1f}x**"
            yield Figure(f"{what}, beside torch.distributed's", measured)
        background, bookkeeping = ranks.run(watchdog_costs, os.getpid(), folder=scratch)[0]
        yield from ddp_figures(ranks, scratch)
        for batch in BATCHES:
            plain = min(ranks.run(step_seconds, data, batch, mkdtemp(dir=scratch), folder=scratch)[0])
            watchdog = background + bookkeeping / plain
            parts = f"{background:.2%} and {bookkeeping * 1e6:.0f} µs of a {plain * 1e3:.1f} ms step"
            yield Figure(
                f"The watchdog, batch {batch:,}", f"{watchdog:.2%} ({parts})", "under 1%", watchdog < 0.01
            )


def latencies() -> dict[str, tuple[float, float]]:
    import torch
    import torch.distributed as dist

    world, small, large = instep.init(), torch.zeros(1000), torch.zeros(GRADIENT)
    dist.init_process_group("gloo")
    pairs = {
        "A barrier": (world.barrier, dist.barrier),
        "A sum of 4 kB": (lambda: world.allreduce_(small), lambda: dist.all_reduce(small)),
        "A sum of 1.27 MB": (lambda: world.allreduce_(large), lambda: dist.all_reduce(large)),
    }
    means = {}
    for what, pair in pairs.items():
        seconds = [0.0, 0.0]
        for turn in range(400):
            world.barrier()
            began = time.perf_counter() + 0.002
            while time.perf_counter() < began:
                pass
            pair[turn % 2]()
            seconds[turn % 2] += (time.perf_counter() - began) / 200
        means[what] = tuple(seconds)
    return means


def watchdog_costs(launcher: int) -> tuple[float, float]:
    """The share of a core that it takes, and its seconds in each step."""
    import torch

    world, gradient = instep.init(), torch.zeros(GRADIENT)
    (heartbeat,) = (thread for thread in threading.enumerate() if thread.name == "instep-heartbeat")
    clocks = [time.pthread_getcpuclockid(heartbeat.ident)]
    if world.rank == 0:
        clocks += [~pid << 3 | 2 for pid in (launcher, os.getppid())]  # Linux's clock_getcpuclockid

    time.sleep(0.5)
    before = sum(map(time.clock_gettime, clocks))
    time.sleep(5)
    background = world.allreduce(sum(map(time.clock_gettime, clocks)) - before) / 5
    world.barrier()
    world._calls.transport.allreduce = lambda *_: None
    began = time.perf_counter()
    for step in range(10_000):
        world.step = step
        for name in ("batch", "compute", "communicate", "compute"):
            with world.phase(name):
                pass
        world.allreduce_(gradient, name="gradients")
    bookkeeping = (time.perf_counter() - began) / 10_000
    world.barrier()
    return background, bookkeeping


def ddp_figures(ranks: Ranks, scratch: str) -> Iterator[Figure]:
    for what, kernels_alone in (("plain DDP", False), ("plain DDP, kernels alone", True)):
        step, background, recording = ranks.run(ddp_costs, os.getpid(), kernels_alone, folder=scratch)[0]
        share = background + max(recording, 0) / step
        parts = f"{background:.2%} and {recording * 1e6:.0f} µs of a {step * 1e3:.1f} ms step"
        yield Figure(f"The watchdog, {what}", f"{share:.2%} ({parts})", "under 1%", share < 0.01)


def ddp_costs(launcher: int, kernels_alone: bool) -> tuple[float, float, float]:
    """A step's processor seconds, the share of a rank's core that watching takes, and its time in a step."""
    import torch
    import torch.distributed as dist

    rank = int(os.environ["RANK"])
    recorder = Recorder(CallLog(os.environ["INSTEP_STATUS_FOLDER"], rank), rank, 2, dist.distributed_c10d)
    dist.init_process_group("gloo")
    if kernels_alone:
        recorder._flight = None
    layers = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256))
    model, marks = torch.nn.parallel.DistributedDataParallel(layers), [0.0]
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def last_gradient(_: object) -> None:
        marks[0] = time.thread_time()

    layers[0].weight.register_hook(last_gradient)

    def step(batch: torch.Tensor) -> tuple[float, float]:
        began = time.thread_time()
        model(batch).sum().backward()
        reducing = time.thread_time() - marks[0]
        optimizer.step()
        optimizer.zero_grad()
        return time.thread_time() - began, reducing

    rows = torch.tensor(1000 * 0.01 / min(step(torch.ones(1000, 256))[0] for _ in range(10)))
    dist.broadcast(rows, 0)
    batch = torch.randn(int(rows), 256)
    (heartbeat,) = (thread for thread in threading.enumerate() if thread.name == "instep-torch-heartbeat")
    clocks = [time.pthread_getcpuclockid(heartbeat.ident)]
    clocks += [~pid << 3 | 2 for pid in (launcher, os.getppid()) if rank == 0]
    times = {True: [], False: []}
    began, before = time.perf_counter(), sum(map(time.clock_gettime, clocks))
    for watched in (True, False) * 15:
        recorder._register() if watched else setattr(recorder, "_library", None)
        times[watched] += [step(batch) for _ in range(22)][2:]
    background = torch.tensor((sum(map(time.clock_gettime, clocks)) - before) / (time.perf_counter() - began))
    dist.all_reduce(background)
    (_, on), (whole, off) = (map(statistics.median, zip(*times[key], strict=True)) for key in (True, False))
    return whole, background.item() / 2, on - off


def step_seconds(data: Path, batch: int, out: str) -> list[float]:
    result = instep.train(
        data, split="6,1,1", model="lstm", batch_size=batch, epochs=5, scaling="standard", out=out
    ).result
    return [
        entry["train_seconds"] * batch / result["data"]["windows"]["train"] for entry in result["history"][1:]
    ]
