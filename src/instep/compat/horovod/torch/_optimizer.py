"""An optimizer of the user's own class, whose step uses every rank's gradients."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from instep._base.errors import InputError, listing
from instep.compat.horovod._compression import Compression
from instep.compat.horovod._operations import ReduceOp
from instep.compat.horovod._packing import buckets
from instep.compat.horovod._session import ProcessSet, global_process_set, session
from instep.compat.horovod._settings import Reduction, check_passes
from instep.compat.horovod.torch._differentiable import allreduce, grouped_allreduce
from instep.compat.horovod.torch._gradients import GradientBuckets


class Distributed(torch.optim.Optimizer):
    """Mixed in ahead of the optimizer's class."""

    plain_class: type[torch.optim.Optimizer]
    _reduction: Reduction
    _gradients: GradientBuckets
    _label: str
    _parameter_names: dict[Tensor, str]  # Under Horovod's name for it, which libraries read.
    _skipping = _synchronized = False

    @property
    def backward_passes_per_step(self) -> int:
        return self._gradients.passes

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._gradients.passes = check_passes(passes)

    def synchronize(self) -> None:
        """Finish reducing the gradients, so that they can be read or clipped before `step`."""
        self._watch()  # Parameters may have been added or unfrozen.
        self._gradients.synchronize()
        self._synchronized = True

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """For a `step` that follows `synchronize`."""
        self._skipping = True
        try:
            yield
        finally:
            self._skipping = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is None and not self._skipping:
            if self._synchronized and not self._gradients.dirty and self._reduction.op != ReduceOp.Adasum:
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() after synchronize(), "
                    "so the gradients are reduced again.",
                    stacklevel=2,
                )
            self.synchronize()
        arguments = (
            [] if closure is None else [closure if self._skipping else lambda: self._evaluate(closure)]
        )
        adaptive = self._reduction.op == ReduceOp.Adasum and self._reduction.has_peers
        before = [(p, p.detach().clone()) for p in self._parameters() if p.requires_grad] if adaptive else []
        loss = self.plain_class.step(self, *arguments)
        self._combine_updates(before)
        self._synchronized = False
        return loss

    step.hooked = True  # type: ignore[attr-defined]  # torch would run the step's hooks twice.

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._gradients.dirty:
            raise InputError(
                "zero_grad() was called between backward() and step(), as the gradients were reduced. "
                "Call step() or synchronize() first."
            )
        self.plain_class.zero_grad(self, *args, **kwargs)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._gradients.reset()
        self._synchronized = False
        load_in_place(self, state_dict, self.plain_class)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is a plain optimizer."""
        return object.__new__, (self.plain_class,), self.__getstate__()

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _watch(self) -> None:
        if self._reduction.op != ReduceOp.Adasum and self._reduction.has_peers:
            self._gradients.watch(self._parameters())

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self._synchronized = False
        loss = closure()
        if not self._synchronized:
            self.synchronize()
        how = self._reduction
        if isinstance(self, torch.optim.LBFGS) and how.has_peers:  # All ranks must search the same line.
            return allreduce(torch.as_tensor(loss).detach(), op=how.op, process_set=how.process_set)
        return loss

    @torch.no_grad()
    def _combine_updates(self, before: list[tuple[Tensor, Tensor]]) -> None:
        """Adasum joins the steps that each rank took alone, not their gradients."""
        how = self._reduction
        for number, bucket in enumerate(buckets(before, lambda pair: pair[1].nbytes)):
            updates = grouped_allreduce(
                [parameter - start for parameter, start in bucket],
                name=f"{self._label}, bucket {number}",
                compression=how.compression,
                op=how.op,
                process_set=how.process_set,
            )
            for (parameter, start), update in zip(bucket, updates, strict=True):
                parameter.copy_(start.add_(update))


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: ReduceOp = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """An optimizer that shares `optimizer`'s settings and state, and reduces gradients during backward.

    `groups` and `num_groups` have no effect: gradients always travel in fixed buckets.
    """
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, Distributed):
        raise InputError(f"This {type(optimizer).__name__} is not a plain torch optimizer. Wrap one, once.")
    reduction = Reduction(compression, op, gradient_predivide_factor, sparse_as_dense, process_set)
    plain = type(optimizer)
    wrapped: Distributed = object.__new__(type(plain.__name__, (Distributed, plain), {"plain_class": plain}))
    # A scheduler leaves a `step` on the instance, which would hide ours.
    vars(wrapped).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    names = wrapped._parameter_names = _names(named_parameters, wrapped._parameters())
    number = session().number(f"optimizer of set {process_set.process_set_id}")
    wrapped._reduction, wrapped._label = reduction, "gradients" + f" of optimizer {number}" * bool(number)
    wrapped._gradients = GradientBuckets(
        wrapped._label, names, reduction, check_passes(backward_passes_per_step)
    )
    wrapped._watch()
    return wrapped


def load_in_place(optimizer: torch.optim.Optimizer, state: dict[str, Any], plain: Any) -> None:
    """Keep the groups' dictionaries: a scheduler made before the optimizer was wrapped writes to them."""
    groups = optimizer.param_groups
    plain.load_state_dict(optimizer, state)
    for kept, loaded in zip(groups, optimizer.param_groups, strict=True):
        kept.update(loaded)
    optimizer.param_groups = groups


def _names(named_parameters: Iterable[Any] | None, parameters: list[Tensor]) -> dict[Tensor, str]:
    if named_parameters is None:
        return {parameter: f"parameter {place}" for place, parameter in enumerate(parameters)}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise InputError("named_parameters must hold (name, parameter) pairs. Pass model.named_parameters().")
    if twice := [name for name, times in Counter(name for name, _ in pairs).items() if times > 1]:
        raise InputError(f"named_parameters has these names twice: {listing(twice)}. Make them unique.")
    names = {parameter: name for name, parameter in pairs}
    if unnamed := [list(parameter.shape) for parameter in parameters if parameter not in names]:
        raise InputError(
            f"named_parameters lacks some of the optimizer's parameters, with shapes {listing(unnamed)}. "
            "Name them all, or leave named_parameters out."
        )
    return names
