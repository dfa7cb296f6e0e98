"""Where this rank stands, and what carries its traffic."""

import torch
import torch.distributed as dist

from instep.compat.horovod._session import session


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
