"""`horovod.keras` and `horovod.tensorflow.keras`, on instep's ranks, for Keras 3."""

from functools import partial as _partial

from instep.compat.horovod import _basics, _unsupported
from instep.compat.horovod._basics import *  # noqa: F403
from instep.compat.horovod.keras import callbacks, elastic
from instep.compat.horovod.keras._functions import (
    DistributedOptimizer,
    allgather,
    allreduce,
    broadcast,
    load_model,
    reducescatter,
)
from instep.compat.horovod.tensorflow._batch_norm import SyncBatchNormalization
from instep.compat.horovod.tensorflow._collectives import broadcast_variables

__all__ = [
    "DistributedOptimizer",
    "SyncBatchNormalization",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_variables",
    "callbacks",
    "elastic",
    "load_model",
    "reducescatter",
]
__all__ += _basics.__all__
__getattr__ = _partial(_unsupported.missing, __name__)
