"""Horovod's functions for Keras: TensorFlow's, with arguments in another order."""

from typing import Any

from instep.compat.horovod import tensorflow as hvd
from instep.compat.horovod._compression import Compression
from instep.compat.horovod._operations import ReduceOp
from instep.compat.horovod._session import ProcessSet, global_process_set
from instep.compat.horovod._settings import Reduction
from instep.compat.horovod.tensorflow._optimizer import distributed_class, keras


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = ReduceOp.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """A new optimizer with `optimizer`'s settings, which reduces gradients before it applies them."""
    how = Reduction(compression, op, gradient_predivide_factor, sparse_as_dense, process_set)
    kind = distributed_class(optimizer, how, backward_passes_per_step, average_aggregated_gradients)
    return kind.from_config(optimizer.get_config())


def load_model(
    filepath: Any,
    custom_optimizers: Any = None,
    custom_objects: Any = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """A saved model, whose optimizer keeps its state and is distributed."""
    known = {kind.__name__: kind for kind in custom_optimizers or []} | (custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=known)
    if (optimizer := getattr(model, "optimizer", None)) is not None:
        how = Reduction(compression, ReduceOp.Average, 1.0, False, global_process_set)
        object.__setattr__(optimizer, "__class__", distributed_class(optimizer, how))
    return model


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: ReduceOp | None = None,
    compression: Any = Compression.none,
) -> Any:
    return hvd.allreduce(value, average, "", "", compression, op, prescale_factor, postscale_factor, name)


def allgather(value: Any, name: str | None = None) -> Any:
    return hvd.allgather(value, name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return hvd.broadcast(value, root_rank, name)


def reducescatter(value: Any, name: str | None = None, op: ReduceOp = ReduceOp.Average) -> Any:
    return hvd.reducescatter(value, op=op, name=name)
