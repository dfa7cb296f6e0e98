"""Share a host's cores among its ranks, and hold every library's thread pool to that share."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from instep._base.errors import InputError
from instep._base.host.machine import affinity, cgroup_folders, cpu_quota
from instep._base.host.openmp import yielding_when_crowded
from instep._base.spelling import setting
from instep._base.workers import workers
from instep._ranks.world.environment import VARIABLES, placement

_POOLS = ("OMP", "MKL", "OPENBLAS", "NUMEXPR")


def job_cores() -> int:
    """The cores that all of a job's ranks on this host may use between them."""
    shared = affinity(0)
    with suppress(InputError):  # Half a launcher matters only to those who join its job.
        if (launcher := placement().launcher) not in (None, "instep"):
            # Open MPI and Slurm bind each rank to its share, which must not be divided a second time.
            shared = shared | affinity(launcher_pid(launcher))
    return min(len(shared), cpu_quota())


def thread_budget(local_size: int = 1) -> int:
    """Threads for each of `local_size` ranks on this host. OMP_NUM_THREADS can lower the number."""
    budget = max(1, min(len(affinity(0)), job_cores() // local_size))
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(budget, int(asked)) if asked.isdigit() and int(asked) else budget


def launcher_pid(launcher: str) -> int:
    """The nearest ancestor that is not a wrapper script around this rank."""
    import psutil

    name = VARIABLES[launcher][0]
    for ancestor in psutil.Process().parents():
        try:
            if ancestor.environ().get(name) != os.environ[name] or ancestor.name().startswith("hydra_"):
                return ancestor.pid
        except psutil.Error:
            return ancestor.pid
    return os.getppid()


def thread_variables(threads: int) -> dict[str, str]:
    """What libraries read as they load. Arrow reads OpenMP's variable."""
    variables = {f"{pool}_NUM_THREADS": str(threads) for pool in _POOLS}
    variables |= {"TF_NUM_INTRAOP_THREADS": str(threads), "TF_NUM_INTEROP_THREADS": "1"}
    if "numba" not in sys.modules:  # numba raises if this changes once its pool has started.
        variables["NUMBA_NUM_THREADS"] = str(threads)
    return variables


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Limit the libraries that are loaded and those that will be. The former get their limits back."""
    with ExitStack() as undo:
        already_set = os.environ.get("INSTEP_THREADS") == os.environ.get("OMP_NUM_THREADS") == str(threads)
        for name, value in thread_variables(threads).items():
            if name in os.environ:
                undo.callback(os.environ.__setitem__, name, os.environ[name])
            elif name != "NUMBA_NUM_THREADS":
                undo.callback(os.environ.pop, name, None)
            os.environ[name] = value
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if arrow := sys.modules.get("pyarrow"):
            undo.callback(arrow.set_cpu_count, arrow.cpu_count())
            arrow.set_cpu_count(threads)
        if "numpy" in sys.modules and not already_set:
            from threadpoolctl import threadpool_limits

            undo.enter_context(threadpool_limits(threads))
        if threads > 1 and spare_threads()[0] > 4 * len(affinity(0)) + 64:
            undo.enter_context(yielding_when_crowded())
        yield


@contextmanager
def only_torch_threads() -> Iterator[None]:
    """For work that goes back and forth: NumPy's and SciPy's idle threads would spin on torch's cores."""
    from threadpoolctl import ThreadpoolController

    with ThreadpoolController().select(threading_layer="pthreads").limit(limits=1):
        yield


@contextmanager
def threads_as_workers() -> Iterator[None]:
    """torch's threads become workers, and each operation stays on the thread that calls it."""
    from threadpoolctl import threadpool_limits

    torch = sys.modules["torch"]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, "blas"), workers(threads):
            yield
    finally:
        torch.set_num_threads(threads)


def spare_threads() -> tuple[float, str]:
    """How many more threads may start, and the limit that says so."""
    limits = [(math.inf, "no limit")]
    for folder in cgroup_folders("pids"):
        with suppress(OSError, ValueError):
            most = int((folder / "pids.max").read_text())
            limits.append((most - int((folder / "pids.current").read_text()), f"{folder}/pids.max is {most}"))
    most = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if most != resource.RLIM_INFINITY and os.getuid() != 0:
        # Counting a user's threads reads all of /proc, which is only worth it under a tight limit.
        limits.append((most - (_threads_of_user() if most < 16384 else 0), f"`ulimit -u` is {most}"))
    return min(limits)


def check_thread_limit(ranks: int, threads: int, *, tensorflow: bool = False) -> None:
    """Refuse a job that would run out of threads, which libraries report obscurely or by aborting."""
    # The main thread, the heartbeat and gloo's three; OpenMP's, BLAS's and the workers; TensorFlow's own.
    each = 5 + 3 * (threads - 1) + (8 + 2 * threads) * tensorflow
    spare, limit = spare_threads()
    if ranks * each > spare:
        fewer = (
            f"lower {setting('ranks')} or {setting('threads')}"
            if ranks > 1
            else f"lower {setting('threads')}"
        )
        raise InputError(
            f"{ranks} ranks here need about {ranks * each} threads, and only {max(spare, 0):.0f} more "
            f"may start, because {limit}. Raise that limit, or {fewer}."
        )


def _threads_of_user() -> int:
    import psutil

    processes = [process.info for process in psutil.process_iter(["uids", "num_threads"])]
    return sum(p["num_threads"] or 0 for p in processes if p["uids"] and p["uids"].real == os.getuid())
