"""The names that Horovod's modules for all frameworks have in common."""

import torch
import torch.distributed as dist

from instep._base.errors import RankError
from instep.compat.horovod._compression import Compression
from instep.compat.horovod._objects import allgather_object, broadcast_object
from instep.compat.horovod._operations import Barrier, Join, ReduceOp
from instep.compat.horovod._session import (
    ProcessSet,
    add_process_set,
    channel_of,
    global_process_set,
    init,
    is_initialized,
    remove_process_set,
    session,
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


def rank() -> int:
    return session().world.rank


def size() -> int:
    return session().world.size


def local_rank() -> int:
    return session().world.local_rank


def local_size() -> int:
    return session().world.local_size


def cross_rank() -> int:
    """This rank's place among those that have its local rank, one on each host."""
    return session().across_hosts[0]


def cross_size() -> int:
    return session().across_hosts[1]


def is_homogeneous() -> bool:
    """Whether every host has the same number of ranks."""
    return len({count for _, count in session().places}) == 1


def gloo_built() -> bool:
    return dist.is_gloo_available()


def gloo_enabled() -> bool:
    return True


def nccl_built() -> bool:
    return dist.is_nccl_available()


def cuda_built() -> bool:
    return torch.version.cuda is not None


def rocm_built() -> bool:
    return torch.version.hip is not None


def mpi_built() -> bool:
    """False: MPI may start the ranks, but torch.distributed carries these operations."""
    return False


mpi_enabled = mpi_threads_supported = ddl_built = ccl_built = mpi_built
