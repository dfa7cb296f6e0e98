"""`horovod.torch`, on instep's ranks."""

from functools import partial as _partial

from instep.compat.horovod import _basics, _unsupported
from instep.compat.horovod._basics import *  # noqa: F403
from instep.compat.horovod._compression import Compressor
from instep.compat.horovod.torch import elastic
from instep.compat.horovod.torch._batch_norm import SyncBatchNorm
from instep.compat.horovod.torch._differentiable import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)
from instep.compat.horovod.torch._handles import (
    allgather_async,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    alltoall_async,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allgather_async,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter_async,
    poll,
    reducescatter_async,
    sparse_allreduce_async,
    synchronize,
)
from instep.compat.horovod.torch._optimizer import DistributedOptimizer
from instep.compat.horovod.torch._state import broadcast_optimizer_state, broadcast_parameters

__all__ = [
    "Compressor",
    "DistributedOptimizer",
    "SyncBatchNorm",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "elastic",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "poll",
    "reducescatter",
    "reducescatter_async",
    "sparse_allreduce_async",
    "synchronize",
]
__all__ += _basics.__all__
__getattr__ = _partial(_unsupported.missing, __name__)
