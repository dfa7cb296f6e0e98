"""The names that Horovod's modules for all frameworks have in common."""

from instep._base.errors import RankError
from instep.compat.horovod._compression import Compression
from instep.compat.horovod._objects import allgather_object, broadcast_object
from instep.compat.horovod._operations import Barrier, Join, ReduceOp
from instep.compat.horovod._queries import (
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    is_homogeneous,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rank,
    rocm_built,
    size,
)
from instep.compat.horovod._session import (
    ProcessSet,
    add_process_set,
    channel_of,
    global_process_set,
    init,
    is_initialized,
    remove_process_set,
    shutdown,
    start_timeline,
    stop_timeline,
)

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather_object",
    "barrier",
    "broadcast_object",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]

Average, Sum, Adasum, Min, Max, Product = ReduceOp
HorovodInternalError = RankError


def barrier(process_set: ProcessSet = global_process_set) -> None:
    channel_of(process_set).run(Barrier("barrier", "barrier"))


def join(device: int = -1) -> int:
    """Say that this rank has no more data, and stand in for it until all have. Returns the last to join."""
    return channel_of(global_process_set).run(Join())
