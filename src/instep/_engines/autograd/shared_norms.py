"""Batch normalisation by the statistics of the global batch, of which each rank holds a slice."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from instep._ranks.world import World

_plain = functional.batch_norm


class SharedNorms:
    """With no `world` the slice is the whole batch. One that is not `counted` only keeps in step."""

    def __init__(self, world: World | None, counted: bool = True) -> None:
        self._world, self._counted = world, counted
        self.used = False

    @contextmanager
    def in_place_of_torchs(self) -> Iterator[None]:
        """Every kind of BatchNorm ends in this one function, also when a checkpointed block runs again."""
        functional.batch_norm = self._batch_norm
        try:
            yield
        finally:
            functional.batch_norm = _plain

    def total(self, own: Tensor) -> Tensor:
        own = own if self._counted else torch.zeros_like(own)
        return self._world.allreduce(own, name="batch statistics") if self._world else own.clone()

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        self.used |= training
        own_count = input.numel() // input.shape[1]
        if not training or (self._world is None and own_count > 1):
            return _plain(input, running_mean, running_var, weight, bias, training, momentum, eps)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        own = torch.var_mean(values, [0, *range(2, input.ndim)], correction=0)
        own_variance, own_mean = (each.double() for each in own)
        terms = torch.stack([torch.ones_like(own_mean), own_mean, own_variance + own_mean**2])
        count, total, squares = _Total.apply(terms * own_count, self)
        mean = total / count
        variance = (squares / count - mean**2).clamp_min(0)
        if running_mean is not None and running_var is not None:
            with torch.no_grad():  # One value has no variance, so it leaves the running statistics alone.
                share = (momentum * (count > 1)).to(running_mean)
                running_mean.lerp_(mean.to(running_mean), share)
                running_var.lerp_((variance * count / (count - 1).clamp_min(1)).to(running_var), share)
        shape = [-1] + [1] * (input.ndim - 2)
        scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
        output = (values - mean.to(values.dtype).view(shape)) * scale.to(values.dtype).view(shape)
        return (output if bias is None else output + bias.view(shape)).to(input.dtype)


class _Total(torch.autograd.Function):
    """Every rank's loss depends on the total, so its gradient is a total too."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, norms: SharedNorms) -> Tensor:
        ctx.norms = norms
        return norms.total(own)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.norms.total(gradient), None
