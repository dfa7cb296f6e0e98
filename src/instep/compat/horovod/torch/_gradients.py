"""Reduce gradients in buckets, each as soon as the backward pass has filled it."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from instep._base.errors import InputError
from instep.compat.horovod._operations import Allreduce, digest
from instep.compat.horovod._packing import buckets
from instep.compat.horovod._session import channel_of
from instep.compat.horovod._settings import Reduction
from instep.compat.horovod.torch._handles import sparse_allreduce_async, synchronize


@dataclass
class _Bucket:
    name: str
    contents: str
    parameters: list[Tensor]
    passes: list[int]  # For each parameter, the backward passes since the last step.
    filled: int = 0
    sparse: set[int] = field(default_factory=set)
    finish: Callable[[], None] | None = None


class GradientBuckets:
    """Buckets are fixed, so sums come out the same in every run. They are named, so may fill in any order."""

    def __init__(self, label: str, names: dict[Tensor, str], reduction: Reduction, passes: int) -> None:
        self.passes, self.dirty = passes, False
        self._label, self._names, self._reduction = label, names, reduction
        self._buckets: list[_Bucket] = []
        self._known: set[int] = set()

    def watch(self, parameters: Iterable[Tensor]) -> None:
        """Take in those that are new. The last come first, as they do in a backward pass."""
        new = [p for p in parameters if p.requires_grad and id(p) not in self._known]
        for members in buckets(new[::-1]):
            self._known.update(map(id, members))
            names = [self._names.get(p, f"parameter {len(self._buckets)}.{i}") for i, p in enumerate(members)]
            bucket = _Bucket(
                f"{self._label}, bucket {len(self._buckets)}",
                f" for {names[0]}" + f" to {names[-1]} (names {digest(str(names)):x})" * (len(names) > 1),
                members,
                [0] * len(members),
            )
            self._buckets.append(bucket)
            for place, parameter in enumerate(members):
                # Weakly, so that the hooks end with an optimizer that has been replaced.
                hook = partial(_on_gradient, weakref.ref(self), len(self._buckets) - 1, place)
                weakref.finalize(self, parameter.register_post_accumulate_grad_hook(hook).remove)

    def note(self, number: int, place: int) -> None:
        bucket, self.dirty = self._buckets[number], True
        bucket.passes[place] += 1
        if bucket.passes[place] > self.passes:
            raise InputError(
                f"Gradients were computed more than backward_passes_per_step ({self.passes}) times before "
                "step(). Raise backward_passes_per_step to accumulate them."
            )
        bucket.filled += bucket.passes[place] == self.passes
        if bucket.filled == len(bucket.parameters):
            self._start(bucket)

    def synchronize(self) -> None:
        """A parameter that this rank did not use counts as having a gradient of zero."""
        for bucket in self._buckets:
            if not bucket.finish:
                self._start(bucket)
        self.reset()

    def reset(self) -> None:
        """Wait for what has started, and forget the rest."""
        self.dirty = False
        with ExitStack() as waits:  # For all of them, even if one is refused.
            for bucket in reversed(self._buckets):
                if bucket.finish:
                    waits.callback(bucket.finish)
                bucket.finish, bucket.filled, bucket.passes = None, 0, [0] * len(bucket.passes)

    def _start(self, bucket: _Bucket) -> None:
        how, dense, sparse = self._reduction, [], []
        for place, parameter in enumerate(bucket.parameters):
            if parameter.grad is None:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if place in bucket.sparse else zeros
            if parameter.grad.is_sparse:
                bucket.sparse.add(place)
            if parameter.grad.is_sparse and not how.sparse_as_dense:
                name = f"{bucket.name}, sparse {place}"
                sparse.append(
                    (parameter, sparse_allreduce_async(parameter.grad, name, how.op, how.process_set))
                )
            else:
                gradient = parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad
                dense.append((parameter, gradient, *how.compression.compress(gradient)))
        operation = Allreduce(
            [small for *_, small, _ in dense], bucket.name, how.op, *how.factors, bucket.contents
        )
        channel_of(how.process_set).start(operation)

        def finish() -> None:
            synchronize(operation)
            for parameter, gradient, small, ctx in dense:
                if (whole := how.compression.decompress(small, ctx)) is not gradient:
                    gradient.detach().copy_(whole)
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = gradient.to_sparse(parameter.grad.sparse_dim())
            for parameter, gathered in sparse:
                parameter.grad = gathered()

        bucket.finish = finish


def _on_gradient(owner: "weakref.ref[GradientBuckets]", number: int, place: int, _: Tensor) -> None:
    if gradients := owner():
        gradients.note(number, place)
