"""The GPU engine beside a plain cuDNN loop.

A step is the batch, the forward and backward passes and a fused Adam update, in fp32, at 136 columns and
batch 1,024, with 60 rows in and 30 out. The table is resident on the device for both. The plain loop keeps
PyTorch's defaults, which let cuDNN use TF32. Each side's best time for 32 steps counts. Gradients are
compared with the reference engine's in fp64, from a replayed graph, with TF32 off. With two devices, whole
runs on simulated grid data show what overlapping the reduction gains.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.harness import Figure, Unavailable, best_seconds
from benchmarks.training import jobs
from benchmarks.training.steps import Workload
from instep._data import simulate_grid

STEPS = 32
# The model, its kernels, and the least gain that is wanted.
CASES = [
    ("lstm", "triton", 2),
    ("lstm", "cudnn", None),
    ("cnn", "triton", None),
    ("stacked-lstm", "triton", None),
]


def run():
    if not torch.cuda.is_available():
        raise Unavailable("there is no CUDA device")
    for model, switch, least in CASES:
        workload = Workload(model, 136, 1024, "cuda:0", gpu_engine=switch)
        kernels = "Triton" if getattr(workload.network(), "recurrence", None) else "cuDNN"
        yield speed(workload, f"`{model}` with {kernels}", least)
        yield agreement(workload, f"`{model}` with {kernels}")
    if torch.cuda.device_count() > 1:
        yield overlap()


def speed(workload, name, least):
    steps = {"fast": workload.engine_step(), "plain": workload.plain_step()}
    seconds = best_seconds({side: many(step) for side, step in steps.items()}, repeats=4)
    fast, plain = (STEPS * workload.batch_size / seconds[side] for side in steps)
    return Figure(
        f"{name}, on {torch.cuda.get_device_name()}",
        f"{fast / plain:.2f} times: {fast:,.0f} windows/s beside {plain:,.0f}",
        f"at least {least} times" if least else "",
        fast / plain >= least if least else None,
    )


def many(step):
    def steps():
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()

    return steps


def agreement(workload, name):
    fast, reference = workload.network(), workload.network(engine="reference", precision="fp64")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for batch in workload.batches[:4]:
            fast.backward(batch, 1.0)
        reference.backward(batch, 1.0)
    error = float((fast.gradient - reference.gradient).norm() / reference.gradient.norm())
    return Figure(f"{name}: relative error of the gradient", f"{error:.1e}", "under 1e-4", error < 1e-4)


def overlap():
    rates = {}
    with TemporaryDirectory() as scratch:
        data = Path(scratch, "grid")
        simulate_grid(data, 8, rows=1113)
        job = jobs.Workload(data, "6,1,1", Path(scratch))
        for switch in "01":
            overlap = {"overlap": True} if switch == "1" else {}
            result = job.ours(
                device="cuda", gpu_engine="triton", ranks=2, batch_size=1024, epochs=20, **overlap
            )
            rates[switch] = result["speed"]["windows_per_second"]
    return Figure(
        "`lstm` on 2 devices, with the reduction overlapped",
        f"{rates['1'] / rates['0']:.2f} times: {rates['1']:,.0f} windows/s beside {rates['0']:,.0f}",
    )
