"""Calling compiled kernels from Python, on torch's threads."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch
from torch.autograd import _profiler_enabled

from instep._base.host.openmp import torch_parallel
from instep._jit.calls import Entry, Filled, queue_of
from instep._jit.compiler import Kernel
from instep._jit.target import Target


class Compiled(Entry):
    """Runs a kernel once for each job, each on its own thread. Jobs must not write to the same memory."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        self._name = f"instep::{kernel.__name__}"

    def __call__(self, jobs: Sequence[Filled]) -> None:
        """A profiler sees the kernel as one operator."""
        with torch.autograd.profiler.record_function(self._name) if _profiler_enabled() else nullcontext():
            self._start(jobs)

    def _start(self, jobs: Sequence[Filled]) -> None:
        queue = queue_of(jobs)
        if len(jobs) == 1:
            self.run(queue)
        # torch's team spins after each operation, so threads of our own would fight it for the cores.
        elif parallel := torch_parallel():
            parallel(self.run, queue, max(len(jobs), torch.get_num_threads()), 0)
        else:
            with ThreadPoolExecutor(len(jobs)) as pool:
                list(pool.map(self.run, [queue] * len(jobs)))
