"""Calling a compiled kernel from Python. The call releases the GIL."""

import ctypes
import inspect
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from instep._jit.compiler import Kernel, load
from instep._jit.flow import Record
from instep._jit.target import Target


class Filled:
    """A record in memory. It keeps alive the arrays and records that its fields point to.

    A field takes an int, a float, an array, a tensor, another `Filled` or a list of them. One left out is 0.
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
                value = np.array([record.address for record in value], np.int64)
            self.fields[name] = value
            self._words[self._places[name]] = _word(value)


def _word(value: Any) -> int:
    if hasattr(value, "data_ptr"):
        return value.data_ptr()
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    if isinstance(value, Filled):
        return value.address
    if isinstance(value, float):
        return struct.unpack("q", struct.pack("d", value))[0]
    return value or 0


class Entry:
    """`run(queue_of(jobs))` runs the kernel once for each job. Several threads may share one queue."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._engine = load(kernel, target)  # It owns the code.
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._engine.get_function_address("run"))


def queue_of(jobs: Sequence[Filled]) -> Any:
    return (ctypes.c_int64 * (2 + len(jobs)))(0, len(jobs), *(job.address for job in jobs))
