"""Batches on a CUDA device: one pinned buffer and one copy each, sent while the batch before is in use."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 256


def pack(batch: tuple[Any, ...], *, pin: bool) -> tuple[torch.Tensor, list[int | None]]:
    """All numeric arrays in one buffer, and where each starts. Each copy to the device costs a launch."""
    starts: list[int | None] = []
    size = 0
    for array in batch:
        numeric = array.dtype.kind in "biuf"
        starts.append(size if numeric else None)
        size += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT * numeric
    buffer = torch.empty(max(size, _ALIGNMENT), dtype=torch.uint8, pin_memory=pin)
    view = buffer.numpy()
    for array, start in zip(batch, starts, strict=True):
        if start is not None:
            view[start : start + array.nbytes].view(array.dtype)[:] = array.ravel()
    return buffer, starts


def unpack(buffer: torch.Tensor, starts: list[int | None], batch: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        array
        if start is None
        else buffer[start : start + array.nbytes]
        .view(getattr(torch, np.dtype(array.dtype).name))
        .view(array.shape)
        for array, start in zip(batch, starts, strict=True)
    )


def prefetched(batches: Iterator[tuple[Any, ...]], device: torch.device) -> Iterator[tuple[Any, ...]]:
    copies = torch.cuda.Stream(device)
    sent: deque[tuple[torch.Tensor, tuple[Any, ...], torch.cuda.Event]] = deque()

    def receive() -> tuple[Any, ...]:
        buffer, tensors, arrived = sent.popleft()
        compute = torch.cuda.current_stream(device)
        compute.wait_event(arrived)
        buffer.record_stream(compute)  # or the allocator could reuse it while the user's kernels read it
        return tensors

    for batch in batches:
        # torch's pinned allocator recycles a buffer only when its copy has finished.
        pinned, starts = pack(batch, pin=True)
        with torch.cuda.stream(copies):
            buffer = pinned.to(device, non_blocking=True)
        sent.append((buffer, unpack(buffer, starts, batch), copies.record_event()))
        if len(sent) > 1:
            yield receive()
    if sent:
        yield receive()
