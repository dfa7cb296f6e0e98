"""The GPU engine beside a plain cuDNN loop.

A step is the batch, the forward and backward passes and a fused Adam update, in fp32, at 136 columns and
batch 1,024, with 60 rows in and 30 out. The table is resident on the device for both. The plain loop keeps
PyTorch's defaults, which let cuDNN use TF32. Each side's best time for 32 steps counts. Gradients are
compared with the reference engine's in fp64, from a replayed graph, with TF32 off.
"""

import os

import torch

from benchmarks.harness import Figure, Unavailable, best_seconds
from benchmarks.steps import Workload

STEPS = 32


def run():
    if not torch.cuda.is_available():
        raise Unavailable("there is no CUDA device")
    os.environ["INSTEP_GPU_ENGINE"] = "1"
    for model, least in [("lstm", 2), ("cnn", None), ("stacked-lstm", None)]:
        workload = Workload(model, 136, 1024, "cuda:0")
        yield speed(workload, least)
        yield agreement(workload)


def speed(workload, least):
    steps = {"fast": workload.engine_step(), "plain": workload.plain_step()}
    seconds = best_seconds({name: many(step) for name, step in steps.items()}, repeats=4)
    fast, plain = (STEPS * workload.batch_size / seconds[name] for name in steps)
    return Figure(
        f"`{workload.spec.name}` on {torch.cuda.get_device_name()}",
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


def agreement(workload):
    fast, reference = workload.network(), workload.network(engine="reference", precision="fp64")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for batch in workload.batches[:4]:
            fast.backward(batch, 1.0)
        reference.backward(batch, 1.0)
    error = float((fast.gradient - reference.gradient).norm() / reference.gradient.norm())
    return Figure(
        f"`{workload.spec.name}`: relative error of the gradient", f"{error:.1e}", "under 1e-4", error < 1e-4
    )
