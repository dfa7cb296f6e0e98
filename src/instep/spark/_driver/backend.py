"""How ranks are started on Spark, and `run`, which starts any function so."""

import pickle
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TextIO

import cloudpickle

from instep._base.errors import InputError, suggest
from instep._ranks.world import World
from instep.spark._driver.cluster import classic_session, rank_count
from instep.spark._driver.stage import run_stage
from instep.spark._executor.task import Task, Work
from instep.spark._settings import optional_count

# Horovod's options for its own launcher, which Spark's barrier tasks replace.
_UNUSED = (
    "executable",
    "extra_mpi_args",
    "nics",
    "prefix_output_with_timestamp",
    "start_timeout",
    "stderr",
    "use_gloo",
    "use_mpi",
)


class SparkBackend:
    """Starts ranks as the tasks of a barrier stage.

    Args:
        num_proc: How many. The default is Spark's default parallelism, or its task slots if they are fewer.
        env: Environment variables for the ranks.
        stdout: Where what the ranks print is written.
        verbose: 0 keeps instep's log lines quiet.
        stall_timeout: Seconds for which one rank may keep the others waiting without progress (60).
        **unused: Horovod's options for MPI, gloo and its launcher, which change nothing.
    """

    def __init__(
        self,
        num_proc: int | None = None,
        env: Mapping[str, str] | None = None,
        *,
        stdout: TextIO | None = None,
        verbose: int = 1,
        stall_timeout: float | None = None,
        **unused: Any,
    ) -> None:
        for name in unused.keys() - _UNUSED:
            known = ["num_proc", "env", "stdout", "verbose", "stall_timeout", *_UNUSED]
            raise InputError(f"There is no option {name!r}. {suggest(name, known)}")
        self._num_proc = optional_count("num_proc", num_proc)
        self._env = {name: str(value) for name, value in (env or {}).items()}
        self._stdout, self._verbose, self._stall_timeout = stdout, verbose, stall_timeout

    def __getstate__(self) -> dict[str, Any]:
        """An open stream cannot be saved with an estimator."""
        return self.__dict__ | {"_stdout": None}

    def num_processes(self) -> int:
        """How many ranks will start."""
        return rank_count(classic_session(), self._num_proc)

    def run(
        self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> list[Any]:
        """Call `fn` on every rank, and return the results by rank."""
        try:
            call = _Call(cloudpickle.dumps((fn, tuple(args), dict(kwargs or {}))))
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(f"The function or its arguments cannot be sent to executors: {error}") from error
        size = self.num_processes()
        return self._start(call, classic_session().range(size, numPartitions=size), size)

    def _start(
        self,
        work: Work,
        frame: Any,
        size: int,
        *,
        logs: str | None = None,
        use_gpu: bool = False,
        verbose: int = 1,
        stall_timeout: float | None = None,
    ) -> list[Any]:
        timeout = self._stall_timeout if stall_timeout is None else stall_timeout
        task = Task(work, size, secrets.token_hex(8), logs, use_gpu, timeout, self._env)
        return run_stage(frame, task, bool(verbose and self._verbose), self._stdout)


def run(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    **options: Any,
) -> list[Any]:
    """Call `fn(*args, **kwargs)` on `num_proc` ranks, and return the results by rank.

    Inside, `instep.init()` and Horovod's `init()` give the ranks' world. `options` are `SparkBackend`'s.
    """
    return SparkBackend(num_proc, **options).run(fn, args, kwargs)


@dataclass(frozen=True)
class _Call:
    pickled: bytes  # Opened by a rank, so that a package which an executor lacks is that rank's error.

    def read(self, batches: Iterator[Any], undo: ExitStack) -> None:
        """A call takes no rows."""

    def do(self, world: World, rows: None) -> Any:
        fn, args, kwargs = pickle.loads(self.pickled)
        return fn(*args, **kwargs)
