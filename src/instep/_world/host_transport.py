"""Ranks that share a host: they synchronise and reduce in shared memory, and leave the rest to gloo or NCCL.

A job that only needs barriers and small values, as the storage benchmark does, thus never loads torch.
"""

import os
import select
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from instep._world.board import ARRIVED
from instep._world.presence import Presence
from instep._world.transport import Transport
from instep._world.values import is_tensor

if TYPE_CHECKING:
    from instep._world.shared_reduction import SharedReduction

_GLANCE_MILLISECONDS = 100


class HostTransport:
    """`connect` makes the transport for tensors. All ranks call it together, when the first one is sent."""

    def __init__(self, presence: Presence, connect: Callable[[], Transport], *, share: bool) -> None:
        self._presence, self._connect = presence, connect
        self._tensors: Transport | None = None
        self.shares_memory = share
        self._reduction: SharedReduction | None = None
        self._arrivals = presence.board.column(ARRIVED)
        self._bells: dict[int, Any] = {}
        self._sleep = select.poll()
        self._own_bell = self._bell(presence.rank)
        self._sleep.register(self._own_bell, select.POLLIN)

    def barrier(self) -> None:
        """Each rank counts its arrivals on the board. The last to arrive wakes the rest through their pipes.

        The counts alone decide, so a spare or a lost ring can cost time but never lets a rank through early.
        """
        presence, arrivals = self._presence, self._arrivals
        count = presence.record[ARRIVED] = presence.record[ARRIVED] + 1
        self._own_bell.read(
            4096
        )  # Old rings. As a system call, it also orders the store above before the loads.
        if min(arrivals) >= count:
            for rank in presence.board.ranks:
                if rank != presence.rank:
                    (self._bells.get(rank) or self._bell(rank)).write(b"\0")
            return
        while True:
            self._sleep.poll(_GLANCE_MILLISECONDS)
            if min(arrivals) >= count:
                return
            self._own_bell.read(4096)
            if min(arrivals) >= count:  # The ring just taken may have been the one for this barrier.
                return
            presence.check()

    def gather_bytes(self, own: bytes) -> list[bytes]:
        # Two files in turn are enough: a rank cannot pass the next barrier until all have read this round's.
        board, turn = self._presence.board, int(self._presence.record[ARRIVED]) % 2
        (board.folder / f"value-{turn}-{self._presence.rank}").write_bytes(own)
        self.barrier()
        return [(board.folder / f"value-{turn}-{rank}").read_bytes() for rank in board.ranks]

    def allreduce(self, buffer: Any, op: str) -> None:
        if self.shares_memory and not self._reduction:
            self._share_memory()
        if self._reduction and not getattr(buffer, "is_cuda", False):
            self._reduction.allreduce(buffer.numpy() if is_tensor(buffer) else buffer, op)
        else:
            self.for_tensors().allreduce(buffer, op)

    def broadcast(self, buffer: Any, root: int) -> None:
        self.for_tensors().broadcast(buffer, root)

    def allgather(self, rows: Any, own: Any) -> None:
        self.for_tensors().allgather(rows, own)

    def for_tensors(self) -> Transport:
        if self._tensors is None:
            self.barrier()  # Connecting cannot be interrupted, so it starts only once nobody is missing.
            self._tensors = self._connect()
        return self._tensors

    def _share_memory(self) -> None:
        from instep._world.shared_reduction import SharedReduction

        board, reduction = self._presence.board, None
        with suppress(OSError, AttributeError):  # No room, or a system that cannot reserve it.
            path = board.folder / "reduction"
            reduction = SharedReduction(path, self._presence.rank, len(board.ranks), self.barrier)
        self.shares_memory = all(self.gather_bytes(b"yes" if reduction else b""))
        self._reduction = reduction if self.shares_memory else None

    def _bell(self, rank: int) -> Any:
        path = self._presence.board.folder / f"bell-{rank}"
        with suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        self._bells[rank] = os.fdopen(os.open(path, os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0)
        return self._bells[rank]

    def close(self) -> None:
        for bell in self._bells.values():
            bell.close()
        self._tensors = self._reduction = None
