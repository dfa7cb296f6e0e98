"""Where this process stands in its job, read from the variables that each launcher sets."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from instep._base.errors import InputError, listing

DEFAULT_STALL_TIMEOUT = 60.0

# Rank, size, local rank and local size. One launcher may start another (torchrun under srun, mpiexec in a
# Slurm job), so those that are usually innermost come first.
VARIABLES = {
    "instep": ("INSTEP_RANK", "INSTEP_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "openmpi": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "mvapich": tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # These give no size, so the user does.
    "pmi-port": ("PMI_ID", "WORLD_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "pals": ("PALS_RANKID", "WORLD_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    "pmix": ("PMIX_RANK", "WORLD_SIZE", "", ""),
    # A batch script, which is one process, has SLURM_NTASKS too. Only srun sets the step's variables.
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
}
MPI_LAUNCHERS = ("openmpi", "mvapich", "mpich", "pmi-port", "pals", "pmix")
_OTHER_RANKS = ("ALPS_APP_PE", "FLUX_TASK_RANK", "JSM_NAMESPACE_RANK", "MPIRUN_RANK", "MPI_RANKID")
_SET_BY_SRUN_TOO = ("PMI_RANK", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")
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
        if launcher == "slurm" and _mpi_ranks(environ):  # Its step is only that of MPI's daemons.
            break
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
    _refuse_half_a_job(environ)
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
    if launcher != "slurm":
        return _is_sruns(VARIABLES[launcher][0], environ)
    return not 0 <= _number(environ, "SLURM_STEP_ID") < _FIRST_SPECIAL_SLURM_STEP or _in_pty_shell(environ)


def _is_sruns(name: str, environ: Mapping[str, str]) -> bool:
    """`srun --mpi=...` sets an MPI launcher's rank beside its own, but not Hydra's local ranks."""
    if name not in _SET_BY_SRUN_TOO or "SLURM_STEP_NUM_TASKS" not in environ or "MPI_LOCALNRANKS" in environ:
        return False
    tasks = environ["SLURM_STEP_NUM_TASKS"]
    return (environ[name], environ.get("PMI_SIZE", tasks)) == (environ.get("SLURM_PROCID"), tasks)


def _in_pty_shell(environ: Mapping[str, str]) -> bool:
    """`srun --pty -n 4 bash` makes the shell task 0 of 4, and the other three end at once.

    The variable is also there in `srun --pty python train.py`, and in any srun that such a shell starts.
    """
    if "SLURM_PTY_PORT" not in environ or _number(environ, "SLURM_PROCID"):
        return False
    import psutil

    with suppress(psutil.Error):
        task = psutil.Process()
        for parent in task.parents():
            if parent.name().startswith("slurmstepd"):
                words = task.cmdline()[1:]
                return bool(task.terminal()) and ("-i" in words or all(w.startswith("-") for w in words))
            task = parent
    return True  # As under tmux, which leaves the shell that started it.


def _mpi_ranks(environ: Mapping[str, str]) -> list[str]:
    names = [*(VARIABLES[launcher][0] for launcher in MPI_LAUNCHERS), *_OTHER_RANKS]
    return [name for name in names if name in environ and not _is_sruns(name, environ)]


def _refuse_half_a_job(environ: Mapping[str, str]) -> None:
    """Or each of N processes would do the whole job alone."""
    least = {"RANK": 1, "WORLD_SIZE": 2} | ({} if "SLURM_STEP_NUM_TASKS" in environ else {"SLURM_PROCID": 1})
    seen = _mpi_ranks(environ)
    seen += [name for name, n in least.items() if environ.get(name, "").isdigit() and int(environ[name]) >= n]
    if seen:
        sized_by_hand = any(names[0] in seen and names[1] == "WORLD_SIZE" for names in VARIABLES.values())
        raise InputError(
            f"The environment has {listing(f'{name}={environ[name]}' for name in seen)}, as one of "
            "several processes would, but not both a rank and a size. "
            + (
                "Set WORLD_SIZE to the number of processes."
                if sized_by_hand
                else "Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT on each."
            )
            + f" To run alone, unset {' and '.join(seen)}."
        )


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
