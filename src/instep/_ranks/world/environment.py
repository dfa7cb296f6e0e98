"""Where this process stands in its job, read from the variables that each launcher sets."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from instep._base.errors import InputError

DEFAULT_STALL_TIMEOUT = 60.0

# Rank, size, local rank and local size. One launcher may start another (torchrun under srun, mpiexec in a
# Slurm job), so those that are usually innermost come first.
VARIABLES = {
    "instep": ("INSTEP_RANK", "INSTEP_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "openmpi": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # A batch script, which is one process, has SLURM_NTASKS too. Only srun sets the step's variables.
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
}
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # The batch script, and the shell that salloc opens.


class Placement(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launcher: str | None = None


def placement(environ: Mapping[str, str] = os.environ) -> Placement:
    """This process's place. `launcher` is a key of VARIABLES, or None when the process is alone."""
    for launcher, (rank_name, size_name, local_rank_name, local_size_name) in VARIABLES.items():
        if rank_name not in environ or size_name not in environ or _only_resembles(launcher, environ):
            continue
        rank, size = _number(environ, rank_name), _number(environ, size_name)
        if not 0 <= rank < size:
            raise InputError(
                f"The environment has {rank_name}={rank} and {size_name}={size}, but ranks run from 0 to "
                "one less than the size. Correct them, or unset them to run alone."
            )
        local_size = (
            _slurm_tasks_here(environ) if launcher == "slurm" else _number(environ, local_size_name, 1)
        )
        return Placement(rank, size, _number(environ, local_rank_name), local_size, launcher)
    return Placement()


def stall_timeout_from(given: float | None) -> float:
    """The caller's stall timeout, or else the launcher's, or else the default."""
    chosen = os.environ.get("INSTEP_STALL_TIMEOUT", DEFAULT_STALL_TIMEOUT) if given is None else given
    try:
        if float(chosen) > 0:
            return float(chosen)
    except (TypeError, ValueError):
        pass
    raise InputError(f"The stall timeout is {chosen!r}. Give seconds above 0, or inf to wait for ever.")


def first_slurm_host(nodelist: str) -> str:
    """The first name in a list such as `rack[2-3]n[07,09],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _only_resembles(launcher: str, environ: Mapping[str, str]) -> bool:
    if launcher == "mpich":  # `srun --mpi=pmi2` sets PMI_RANK, but not the local ranks.
        return "MPI_LOCALNRANKS" not in environ and "SLURM_STEP_NUM_TASKS" in environ
    return launcher == "slurm" and not 0 <= _number(environ, "SLURM_STEP_ID") < _FIRST_SPECIAL_SLURM_STEP


def _slurm_tasks_here(environ: Mapping[str, str]) -> int:
    """Slurm writes 2 tasks on each of three nodes and 1 on a fourth as `2(x3),1`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    node = _number(environ, "SLURM_NODEID")
    for tasks, repeats in groups:
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return 1


def _number(environ: Mapping[str, str], name: str, default: int = 0) -> int:
    try:
        return int(environ.get(name, default))
    except ValueError:
        raise InputError(
            f"The environment has {name}={environ[name]!r}, which is not a whole number. Correct or unset it."
        ) from None
