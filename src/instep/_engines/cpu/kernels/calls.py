"""Calling compiled kernels from Python, on torch's threads."""

import ctypes
import inspect
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch.autograd import _profiler_enabled

from instep._jit.compiler import Kernel, load
from instep._jit.flow import Record
from instep._jit.target import Target


class Filled:
    """A record in memory. It keeps alive the tensors and records that its fields point to.

    A field takes an int, a float, a tensor, another `Filled` or a list of them. One left out is 0 or None.
    """

    def __init__(self, kind: type[Record], **fields: Any) -> None:
        self._places = {name: place for place, name in enumerate(inspect.get_annotations(kind))}
        self._words = (ctypes.c_int64 * len(self._places))()
        self.address = ctypes.addressof(self._words)
        self.fields: dict[str, Any] = {}
        self.set(**fields)

    def set(self, **fields: Any) -> None:
        for name, value in fields.items():
            if isinstance(value, list):
                self.fields[f"{name} records"] = value
                value = torch.tensor([record.address for record in value])
            self.fields[name] = value
            self._words[self._places[name]] = _word(value)


def _word(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    if isinstance(value, Filled):
        return value.address
    if isinstance(value, float):
        return struct.unpack("q", struct.pack("d", value))[0]
    return value or 0


class Compiled:
    """Runs a kernel once for each job, each on its own thread. Jobs must not write to the same memory."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        address = load(kernel, target).get_function_address("run")
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        self._name = f"instep::{kernel.__name__}"

    def __call__(self, jobs: Sequence[Filled]) -> None:
        """A profiler sees the kernel as one operator."""
        with torch.autograd.profiler.record_function(self._name) if _profiler_enabled() else nullcontext():
            self._start(jobs)

    def _start(self, jobs: Sequence[Filled]) -> None:
        queue = (ctypes.c_int64 * (2 + len(jobs)))(0, len(jobs), *(job.address for job in jobs))
        if len(jobs) == 1:
            self._run(queue)
        elif parallel := _openmp_parallel():
            parallel(self._run, queue, torch.get_num_threads(), 0)
        else:
            with ThreadPoolExecutor(len(jobs)) as pool:
                list(pool.map(self._run, [queue] * len(jobs)))


@cache
def _openmp_parallel() -> Any:
    """The entry to torch's own OpenMP team, or None.

    That team spins for milliseconds after each torch operation, so threads of our own would fight it for
    the cores. Looking the name up through torch's library finds the runtime that torch is linked to.
    """
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel
