"""Reduce the head's gradient while the rest of the backward pass is still running."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, runtime_checkable

import torch

from instep._ranks.world import World
from instep._training.learner import Learner
from instep._training.sums import BatchSum, FloatSum


@runtime_checkable
class HeadFirst(Protocol):
    """A network that calls `after_head` once a step, when its work on `gradient[head_start:]` is queued."""

    head_start: int
    after_head: Callable[[], None] | None


class OverlappedSum(FloatSum):
    """Two reductions a step. The first is on a thread of its own, and on a GPU on a stream of its own."""

    def __init__(self, learner: Learner, world: World, seed: int, network: HeadFirst) -> None:
        super().__init__(learner, world, seed)
        gradient = learner.gradient
        self._body, self._head = gradient[: network.head_start], gradient[network.head_start :]
        self._buffer = gradient.new_zeros(len(self._body) + learner.tallies + 1)
        self._stream = torch.cuda.Stream(gradient.device) if gradient.is_cuda else None
        self._thread = ThreadPoolExecutor(1, "instep-overlap")
        self._sent: Future[None] = Future()
        network.after_head = self._send_head

    def __call__(self, epoch: int, batch: range, scale: float) -> BatchSum:
        world, learner, size = self._world, self._learner, len(self._body)
        tallies = self._compute(epoch, batch, world.rank, world.size, scale)
        with world.phase("communicate"):
            if tallies is None:
                tallies = [0.0] * learner.tallies
                learner.gradient.zero_()
                self._send_head()
            self._buffer[:size].copy_(self._body)
            self._buffer[size:].copy_(torch.tensor([*tallies, world.stop_requested], dtype=torch.float64))
            self._sent.result()
            world.allreduce_(self._buffer, name="gradients")
            self._body.copy_(self._buffer[:size])
            *totals, stops = self._buffer[size:].tolist()
        self.samples += round(tallies[1])
        return BatchSum(learner.gradient, 1 / scale, totals, stops > 0)

    def _send_head(self) -> None:
        ready = self._stream and torch.cuda.current_stream(self._head.device).record_event()
        self._sent = self._thread.submit(self._reduce_head, ready)

    def _reduce_head(self, ready: Any) -> None:
        if self._stream is None:
            self._world.allreduce_(self._head, name="head gradients")
            return
        with torch.cuda.device(self._head.device), torch.cuda.stream(self._stream):
            self._stream.wait_event(ready)
            self._world.allreduce_(self._head, name="head gradients")
        self._stream.synchronize()
