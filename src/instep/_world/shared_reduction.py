"""Reduce in memory that the ranks of a host share, in place of gloo's round trips through loopback TCP.

It must equal gloo's allreduce, which `backend="gloo"` selects, to rounding. Terms are combined in rank order,
so every rank gets the same bits, and so does every run.
"""

import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_COMBINE = {"sum": np.add, "min": np.minimum, "max": np.maximum, "product": np.multiply}
_LARGEST_SLOT, _ALL_SLOTS = 2 << 20, 8 << 20
_WORTH_DIVIDING = (
    128 << 10
)  # Below this many bytes from all ranks, a second barrier costs more than it saves.


class SharedReduction:
    """Each rank has two slots, used in turn, so that it may fill one while others still read the other."""

    def __init__(self, path: Path, rank: int, size: int, barrier: Callable[[], None]) -> None:
        self._rank, self._size, self._barrier, self._turn = rank, size, barrier, 0
        slot = max(4096, min(_LARGEST_SLOT, _ALL_SLOTS // size) // 4096 * 4096)
        length = (2 * size + 1) * slot
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            # Fails now if /dev/shm is full. Touching a page that was only promised would be a SIGBUS later.
            os.posix_fallocate(descriptor, 0, length)
            self._slots = np.frombuffer(mmap.mmap(descriptor, length), np.uint8).reshape(-1, slot)
        finally:
            os.close(descriptor)

    def allreduce(self, array: Any, op: str) -> None:
        flat, slots = array.reshape(-1), self._slots.view(array.dtype)
        rank, size, room = self._rank, self._size, slots.shape[1]
        for start in range(0, max(len(flat), 1), room):
            piece, self._turn = flat[start : start + room], size - self._turn
            terms = slots[self._turn : self._turn + size, : len(piece)]
            terms[rank] = piece
            self._barrier()
            if size == 2 or terms.nbytes < _WORTH_DIVIDING:
                _combine(terms, op, piece)
            else:  # Each rank combines its own stretch, and then all copy the whole.
                result = slots[-1, : len(piece)]
                own = slice(len(piece) * rank // size, len(piece) * (rank + 1) // size)
                _combine(terms[:, own], op, result[own])
                self._barrier()
                piece[:] = result


def _combine(terms: Any, op: str, out: Any) -> None:
    with np.errstate(all="ignore"):  # An overflowed gradient is the caller's to notice.
        _COMBINE[op](terms[0], terms[1], out=out)
        for term in terms[2:]:
            _COMBINE[op](out, term, out=out)
