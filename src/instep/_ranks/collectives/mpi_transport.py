"""Collectives through the site's MPI."""

from typing import Any

from instep._base.errors import InputError
from instep._base.extras import require
from instep._base.spelling import setting


def mpi_world(rank: int, size: int, purpose: str) -> Any:
    """MPI's world, once it is known to be the same as the launcher's."""
    try:
        world = require("mpi4py.MPI", extra="mpi", purpose=purpose).COMM_WORLD
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"{purpose} needs an MPI library, and mpi4py found none ({str(error).splitlines()[0]}). "
            "Load your site's MPI module, or: pip install mpich"
        ) from error
    if (world.rank, world.size) != (rank, size):
        raise InputError(
            f"{purpose} needs ranks that MPI started, but MPI sees {world.size} of the {size}. "
            "Use the mpiexec of the library that mpi4py loads (python -m mpi4py --mpi-lib-version), "
            f"or `srun --mpi=pmi2`, or choose {setting('backend', 'gloo')}."
        )
    return world


class MpiTransport:
    def __init__(self, rank: int, size: int) -> None:
        self._world = mpi_world(rank, size, "The mpi backend").Dup()
        from mpi4py import MPI

        self._in_place = MPI.IN_PLACE
        self._ops = {"sum": MPI.SUM, "min": MPI.MIN, "max": MPI.MAX, "product": MPI.PROD}

    def allreduce(self, buffer: Any, op: str) -> None:
        array = _on_host(buffer)
        self._world.Allreduce(self._in_place, array, self._ops[op])
        _copy_back(array, buffer)

    def broadcast(self, buffer: Any, root: int) -> None:
        array = _on_host(buffer)
        self._world.Bcast(array, root)
        _copy_back(array, buffer)

    def allgather(self, rows: Any, own: Any) -> None:
        array = _on_host(rows)
        self._world.Allgather(_on_host(own), array)
        _copy_back(array, rows)

    def barrier(self) -> None:
        self._world.Barrier()

    def gather_bytes(self, own: bytes) -> list[bytes]:
        return self._world.allgather(own)

    def abort(self) -> None:
        """MPI cannot cut a collective short, so a rank that waits in one is ended instead."""

    def close(self) -> None:
        """Freeing a communicator is collective, and a rank may be leaving alone. MPI frees it at exit."""


def _on_host(buffer: Any) -> Any:
    """A view, except for a tensor on a GPU: not every MPI can read device memory."""
    return buffer.detach().cpu().numpy() if hasattr(buffer, "detach") else buffer


def _copy_back(array: Any, buffer: Any) -> None:
    if getattr(buffer, "is_cuda", False):
        buffer.copy_(buffer.new_tensor(array))
