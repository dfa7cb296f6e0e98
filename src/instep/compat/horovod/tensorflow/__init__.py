"""`horovod.tensorflow`, on instep's ranks."""

from functools import partial as _partial

from instep.compat.horovod import _basics, _unsupported
from instep.compat.horovod._basics import *  # noqa: F403
from instep.compat.horovod._compression import Compressor
from instep.compat.horovod.tensorflow import elastic
from instep.compat.horovod.tensorflow._batch_norm import SyncBatchNormalization
from instep.compat.horovod.tensorflow._collectives import (  # type: ignore[assignment]
    allgather,
    allreduce,
    alltoall,
    broadcast,
    broadcast_,
    broadcast_variables,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    join,
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    reducescatter,
    size_op,
)
from instep.compat.horovod.tensorflow._gradients import DistributedGradientTape
from instep.compat.horovod.tensorflow._optimizer import DistributedOptimizer

__all__ = [
    "Compressor",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "SyncBatchNormalization",
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_variables",
    "elastic",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]
__all__ += [name for name in _basics.__all__ if name != "join"]
__getattr__ = _partial(_unsupported.missing, __name__)
