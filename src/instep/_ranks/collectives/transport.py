"""What a backend must do, and the two that torch.distributed provides."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, Protocol

from instep._ranks.collectives import values

BACKENDS = ("auto", "gloo", "nccl", "mpi")
OPS = ("sum", "mean", "min", "max", "product")

# Deciding that a rank is lost is the watchdog's job: it can tell slow from stuck, and a backend cannot.
NEVER = timedelta(days=20)
_GLANCE = timedelta(seconds=0.2)
_SWAPPED = 16 << 20  # Swapping whole tensors needs a second copy, so larger ones go round the ring.
_MOST_LANDINGS = 256
_TAG, _NEVER_SENT = 0, 1
_abandoned: list[Any] = []


class Transport(Protocol):
    """Each call works in place, on a contiguous NumPy array or tensor, and blocks until it is done."""

    def allreduce(self, buffer: Any, op: str) -> None: ...
    def broadcast(self, buffer: Any, root: int) -> None: ...
    def allgather(self, rows: Any, own: Any) -> None: ...
    def barrier(self) -> None: ...
    def gather_bytes(self, own: bytes) -> list[bytes]: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...


def gather_uneven(transport: Transport, size: int, own: Any) -> list[Any]:
    """Every rank's array or tensor, where the first axis may differ in length."""
    import numpy as np

    lengths = np.zeros((size, 1), np.int64)
    transport.allgather(lengths, np.array([len(own)], np.int64))
    rows = values.zeros_like(own, (size, int(lengths.max()), *own.shape[1:]))
    if rows.nbytes:
        padded = values.zeros_like(own, rows.shape[1:])
        padded[: len(own)] = own
        transport.allgather(values.as_bytes(rows).reshape(size, -1), values.as_bytes(padded))
    return [row[:length] for row, length in zip(rows, lengths[:, 0].tolist(), strict=True)]


@contextmanager
def _threads_that_never_preempt() -> Iterator[None]:
    """Threads started inside do not take a core from a running thread when they wake.

    gloo's socket thread spins while another thread holds a connection's lock. When every core is busy, it
    would displace that very thread, and spin for a whole time slice.
    """
    with ExitStack() as undo:
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class TorchTransport:
    """gloo for values in host memory, and NCCL, if asked for, for tensors on a GPU.

    The groups are private, so a script remains free to call `init_process_group` itself.

    Barriers, and sums of two ranks, use gloo's send and receive. These run on the calling thread and take
    fewer rounds than gloo's collectives do.
    """

    def __init__(self, store: Any, rank: int, size: int, address: str, nccl: bool) -> None:
        import torch
        import torch.distributed as dist

        self._from_numpy, self._tensor = torch.from_numpy, torch.Tensor
        self._rank, self._size = rank, size
        self._tokens = [torch.zeros(1, dtype=torch.uint8)], [torch.zeros(1, dtype=torch.uint8)]
        self._theirs = torch.empty(0, dtype=torch.uint8)
        self._landings: dict[Any, Any] = {}
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()  # The public constructor cannot be told an address to listen on.
        interfaces = os.environ.get("GLOO_SOCKET_IFNAME") if address != "127.0.0.1" else None
        with _threads_that_never_preempt():
            options._devices = (
                [gloo.create_device(interface=name) for name in interfaces.split(",")]
                if interfaces
                else [gloo.create_device(hostname=address)]
            )
        options._timeout, options._threads = NEVER, 1
        self._gloo = gloo(dist.PrefixStore("gloo", store), rank, size, options)
        self._nccl: Any = None
        self._unfinished = self._aborted = False
        if nccl:
            if address == "127.0.0.1":
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            nccl_options: Any = dist.ProcessGroupNCCL.Options()
            nccl_options._timeout = NEVER
            self._nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, size, nccl_options)
        self._reductions = {op: dist.AllreduceOptions() for op in OPS if op != "mean"}
        for op, reduction in self._reductions.items():
            reduction.reduceOp = getattr(dist.ReduceOp, op.upper())
        self._broadcast_options = dist.BroadcastOptions

    def allreduce(self, buffer: Any, op: str) -> None:
        tensor, group = self._route(buffer)
        if self._size == 2 and op == "sum" and tensor.is_cpu and 0 < tensor.nbytes <= _SWAPPED:
            theirs = self._landings.get((tensor.dtype, tensor.shape))
            theirs = self._landing(tensor) if theirs is None else theirs
            self._swap([tensor], [theirs], 1)
            tensor.add_(theirs)  # a + b is b + a, so both ranks get the same bits.
        else:
            self._finish(group.allreduce([tensor], self._reductions[op]), tensor)

    def broadcast(self, buffer: Any, root: int) -> None:
        tensor, group = self._route(buffer)
        options = self._broadcast_options()
        options.rootRank = root
        self._finish(group.broadcast([tensor], options), tensor)

    def allgather(self, rows: Any, own: Any) -> None:
        tensor, group = self._route(own)
        self._finish(group.allgather([list(self._route(rows)[0])], [tensor]), tensor)

    def alltoall(self, received: Any, sent: Any, from_each: list[int], to_each: list[int]) -> None:
        tensor, group = self._route(sent)
        self._finish(group.alltoall_base(self._route(received)[0], tensor, from_each, to_each), tensor)

    def barrier(self) -> None:
        for round_number in range((self._size - 1).bit_length()):  # Each doubles the ranks heard from.
            self._swap(*self._tokens, 1 << round_number)

    def gather_bytes(self, own: bytes) -> list[bytes]:
        import numpy as np

        return [part.tobytes() for part in gather_uneven(self, self._size, np.frombuffer(own, np.uint8))]

    def abort(self) -> None:
        """Make a wait on another thread raise. When a receive times out, gloo closes every connection."""
        self._aborted = True
        if nccl := self._nccl:
            # Or its kernels spin on the GPU for ever. It may block, and the caller has a process to end.
            threading.Thread(target=getattr(nccl, "abort", None) or nccl._shutdown, daemon=True).start()
        gloo, token = self._gloo, [self._tokens[0][0].clone()]
        for peer in range(self._size) if gloo else ():
            with suppress(RuntimeError):  # A peer that has gone refuses at once, and closes nothing else.
                if peer != self._rank:
                    gloo.recv(token, peer, _NEVER_SENT).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        if self._unfinished:  # Its destructor would wait for that work.
            _abandoned.append((self._gloo, self._nccl))
        self._gloo = self._nccl = None

    def _landing(self, tensor: Any) -> Any:
        """Where the other rank's `tensor` arrives. A view costs more than a small sum, so it is kept."""
        if len(self._theirs) < tensor.nbytes or len(self._landings) == _MOST_LANDINGS:
            self._theirs, self._landings = self._theirs.new_empty(max(len(self._theirs), tensor.nbytes)), {}
        view = self._theirs[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self._landings[tensor.dtype, tensor.shape] = view
        return view

    def _swap(self, own: list[Any], theirs: list[Any], distance: int) -> None:
        """Send to the rank that far ahead, and receive from the one that far behind."""
        receiving = self._gloo.recv(theirs, (self._rank - distance) % self._size, _TAG)
        sending = self._gloo.send(own, (self._rank + distance) % self._size, _TAG)
        receiving.wait()
        sending.wait()

    def _route(self, buffer: Any) -> tuple[Any, Any]:
        tensor = buffer if isinstance(buffer, self._tensor) else self._from_numpy(buffer)
        return tensor, self._nccl if self._nccl and tensor.is_cuda else self._gloo

    def _finish(self, work: Any, tensor: Any) -> None:
        if self._nccl and tensor.is_cuda:
            self._wait_for_device(work, tensor)
        else:
            self._wait(work)

    def _wait_for_device(self, work: Any, tensor: Any) -> None:
        """NCCL's own wait only orders the stream.

        A rank that went on would block outside the collective, where the watchdog cannot tell that it waits.
        """
        import torch

        work.wait()
        done = torch.cuda.current_stream(tensor.device).record_event()
        self._unfinished = True
        while not done.query() and not self._aborted:
            time.sleep(0)  # Lets other threads and signal handlers run.
        if self._aborted:  # An aborted collective ends too, with no result.
            raise RuntimeError("the job has failed")
        self._unfinished = False

    def _wait(self, work: Any) -> None:
        """Wait in short spells, so that signal handlers run."""
        self._unfinished = True
        while self._unfinished:
            try:
                work.wait(_GLANCE)
                self._unfinished = False
            except RuntimeError:
                if work.is_completed():
                    self._unfinished = False
                    work.wait()  # Raises the real error, unless the work ended well just now.
