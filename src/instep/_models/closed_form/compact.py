"""A batch cut loose from the table that it points into, which may be huge or on another device."""

import torch

from instep._models.contract import Batch, Windows


def compact_windows(windows: Windows, dtype: torch.dtype) -> Windows:
    """The same windows on the CPU, over only the rows that they use. Shared rows stay shared."""
    starts = windows.starts.cpu()
    own_rows = starts.diff(append=starts[-1:] + windows.length).clamp_(max=windows.length)
    new_starts = own_rows.cumsum(0) - own_rows
    used = torch.arange(int(own_rows.sum())) + (starts - new_starts).repeat_interleave(own_rows)
    return Windows(windows.rows[used].to("cpu", dtype), new_starts, windows.length)


def compact_batch(batch: Batch, dtype: torch.dtype) -> Batch:
    scored = None
    if batch.scored is not None:
        places = Windows(batch.scored, batch.targets.starts, batch.targets.length)
        scored = compact_windows(places, torch.bool).rows
    return Batch(compact_windows(batch.inputs, dtype), compact_windows(batch.targets, dtype), scored)
