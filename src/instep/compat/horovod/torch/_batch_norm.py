"""Batch normalization over the batches of all ranks."""

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm  # Horovod's own base, by which torch knows a norm.

from instep._base.errors import InputError
from instep.compat.horovod._basics import size
from instep.compat.horovod._session import global_process_set
from instep.compat.horovod.torch._differentiable import gather


class SyncBatchNorm(_BatchNorm):
    """As BatchNorm on the ranks' batches joined together, on any device. A rank's batch may be empty."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Tensor) -> Tensor:
        if (not self.training and self.track_running_stats) or size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _moments(values)
        if self.training and self.track_running_stats:
            self._track(count, mean, variance)
        scale = torch.rsqrt(variance + self.eps) * (self.weight if self.affine else 1)
        shape = [-1] + [1] * (input.ndim - 2)
        output = (values - mean.to(values.dtype).view(shape)) * scale.to(values.dtype).view(shape)
        return (output + self.bias.view(shape) if self.affine else output).to(input.dtype)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise InputError(
                f"SyncBatchNorm takes [batch, {self.num_features}, ...], not {list(input.shape)}."
            )

    @torch.no_grad()
    def _track(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None and self.running_mean is not None
        assert self.running_var is not None
        self.num_batches_tracked += 1
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean), share)
        self.running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(self.running_var), share)


def _moments(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of each channel. Sums of squares would lose a small variance."""
    axes, own_count = [0, *range(2, values.ndim)], values.numel() // values.shape[1]
    own = torch.var_mean(values, axes, correction=0) if own_count else (values.sum(axes),) * 2
    row = torch.stack([*own, torch.zeros_like(own[0])]).double()
    row[2] = own_count
    (rows,) = gather([row[None]], "SyncBatchNorm", global_process_set, summed=True)
    if rows.requires_grad:  # allgather averages its gradient, and each rank's share counts in full here.
        rows.register_hook(lambda gradient: gradient * size())
    variances, means, counts = rows.unbind(1)
    count = counts.detach().sum(0)
    shares = counts.detach() / count.clamp(min=1)
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean) ** 2)).sum(0)
