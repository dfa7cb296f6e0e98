"""Start a function or a command on several ranks."""

import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Self

from instep._base.errors import InputError, RankError
from instep._ranks.launch.attempt import Attempt, HostAgentLost
from instep._ranks.launch.forked import pack
from instep._ranks.launch.here import interrupting_on_sigterm
from instep._ranks.launch.hosts import SSH, Host, deal, remote_command
from instep._ranks.launch.output import Echo, Output
from instep._ranks.watchdog import failure
from instep._ranks.watchdog.link import Link, python_command
from instep._ranks.world.devices import check_names
from instep._ranks.world.environment import stall_timeout_from

logger = logging.getLogger(__name__)

# What a remote rank inherits. The rest of the environment describes this host.
_FORWARDED = (
    "PATH",
    "PYTHON",
    "LD_LIBRARY_PATH",
    "VIRTUAL_ENV",
    "OMP_",
    "GLOO_",
    "NCCL_",
    "TORCH_",
    "TF_",
    "KERAS_",
)


class Ranks:
    """`size` ranks, ready to run. `preload` is imported at once, so the caller can work in the meantime.

    Ranks are forked from the process that did the importing, so `preload` must not start threads or a GPU.
    """

    def __init__(
        self,
        size: int | None,
        *,
        preload: Sequence[str] = ("torch",),
        threads: int | None = None,
        backend: str = "auto",
        device: str = "cpu",
        stall_timeout: float | None = None,
        hosts: str | Sequence[str] | None = None,
        remote_shell: str | None = None,
        max_restarts: int = 0,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._hosts = deal(size, hosts)
        self.size = sum(len(host.ranks) for host in self._hosts)
        check_names(backend, device)
        if backend == "mpi" and self.size > 1:
            raise InputError(
                f"The mpi backend needs ranks that MPI started. Run `mpiexec -n {self.size} instep ...` "
                "without --ranks, or choose --backend gloo."
            )
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise InputError(f"threads is {threads!r}. Give a whole number from 1.")
        if max_restarts < 0:
            raise InputError(f"max_restarts is {max_restarts}. Give a whole number from 0.")
        self._stall_timeout, self._max_restarts = stall_timeout_from(stall_timeout), max_restarts
        self._preload, self._threads, self._remote_shell = list(preload), threads, remote_shell
        self._environment = {
            **{name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)},
            "INSTEP_BACKEND": backend,
            "INSTEP_DEVICE": device,
            "INSTEP_STALL_TIMEOUT": str(self._stall_timeout),
            # A script's own init_process_group then uses our store, as it would torchrun's.
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            **(environment or {}),
        }
        if len(self._hosts) == 1:
            self._environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        self._agents: dict[Link, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self._began: float | None = time.perf_counter()
        with ExitStack() as undo:
            undo.enter_context(interrupting_on_sigterm())
            undo.callback(self._dismiss_agents)
            for host in self._hosts:
                self._start_agent(host)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def run(
        self,
        function: Callable[..., Any],
        /,
        *args: Any,
        folder: str | os.PathLike[str],
        echo: Echo | None = None,
    ) -> list[Any]:
        """`function(*args)` on every rank, and its results by rank. `echo` is given what the ranks print."""
        try:
            job = pack(function, args)
        except Exception as error:
            raise InputError(
                f"The function or its arguments cannot be sent to the ranks: {error}. "
                "Open files, locks and connections inside the function."
            ) from error
        results = self._run(job, None, Path(folder), echo, {})
        return [pickle.loads(results[rank]) if rank in results else None for rank in range(self.size)]

    def check_command(self, command: Sequence[str]) -> None:
        if self._hosts[0].is_local and not shutil.which(command[0]):
            hint = (
                f"Did you mean: python {command[0]}"
                if command[0].endswith(".py")
                else "Check its name and PATH."
            )
            raise InputError(f"{command[0]} is not a program that can be run. {hint}")

    def run_command(
        self,
        command: Sequence[str],
        *,
        folder: Path,
        echo: Echo | None = None,
        environment: Mapping[str, str] = {},
    ) -> None:
        self._run(b"", list(command), folder, echo, environment)

    def _run(
        self,
        job: bytes,
        command: list[str] | None,
        folder: Path,
        echo: Echo | None,
        environment: Mapping[str, str],
    ) -> dict[int, bytearray]:
        output, restarts = Output(folder / "logs", self.size, echo), 0
        while True:
            (folder / failure.FILE).unlink(missing_ok=True)
            began, self._began = self._began or time.perf_counter(), None
            variables = {**environment, "TORCHELASTIC_RESTART_COUNT": str(restarts)}
            ranks_of = {link: host.ranks for link, host in zip(self._agents, self._hosts, strict=True)}
            attempt = Attempt(ranks_of, self._stall_timeout, folder, output)
            try:
                return attempt.run(job, began, variables, command=command, directory=str(Path.cwd()))
            except HostAgentLost as lost:
                raise self._explain_loss(lost.args[0]) from None
            except RankError as error:
                if (restarts := restarts + 1) > self._max_restarts:
                    raise
                logger.warning("%s\nRestarting (%d of %d).", error, restarts, self._max_restarts)
                with suppress(OSError):
                    failure.set_aside(folder)
                if error.failure["cause"] == "host":
                    self._dismiss_agents()
                    for host in self._hosts:
                        self._start_agent(host)

    def _start_agent(self, host: Host) -> None:
        command = python_command("instep._ranks.launch.host_agent")
        local = host.is_local and not (self._remote_shell and host.name != "localhost")
        if not local:
            command = remote_command(self._remote_shell or SSH, host.name, command)
        (their_input, to_agent), (from_agent, their_output) = os.pipe(), os.pipe()
        link = Link(from_agent, to_agent, "" if local and len(self._hosts) == 1 else host.name)
        errors = tempfile.TemporaryFile()  # noqa: SIM115  It is closed with the host agent.
        outer_job = ("INSTEP_RANK", "INSTEP_TRACE", "INSTEP_THREADS")
        environment = {name: value for name, value in os.environ.items() if name not in outer_job}
        try:
            process = subprocess.Popen(
                command,
                stdin=their_input,
                stdout=their_output,
                stderr=errors,
                env=environment,
                process_group=0,
            )
        except OSError as error:
            link.close()
            errors.close()
            raise InputError(f"{command[0]} cannot be run to reach {host.name}: {error.strerror}.") from error
        finally:
            os.close(their_input)
            os.close(their_output)
        self._agents[link] = process, errors
        link.send(
            "prepare",
            ranks=host.ranks,
            size=self.size,
            threads=self._threads,
            preload=self._preload,
            path=[str(Path(entry).absolute()) for entry in sys.path],
            environment=self._environment,
        )

    def _explain_loss(self, link: Link) -> InputError | RankError:
        process, errors = self._agents[link]
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
        errors.seek(0)
        said = " ".join(errors.read().decode(errors="replace").strip().splitlines()[-3:])
        said = said or f"exit status {process.returncode}"
        if not link.name:
            return RankError(f"the process that starts the ranks ended early: {said}")
        return InputError(
            f"No rank can be started on {link.name}: {said}\nThe host must be reachable without a password, "
            f"and have {sys.executable} with instep installed."
        )

    def _dismiss_agents(self) -> None:
        agents, self._agents = self._agents, {}
        for link, (process, errors) in agents.items():
            link.close()
            errors.close()
            if not link.name:  # It has no ranks now, and may be deep in an import.
                process.kill()
        deadline = time.monotonic() + 1.0
        for process, _ in agents.values():
            try:
                process.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def launch(
    fn: Callable[..., Any],
    ranks: int = 2,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    stall_timeout: float | None = None,
    threads: int | None = None,
    backend: str = "auto",
    device: str = "cpu",
    hosts: str | Sequence[str] | None = None,
    remote_shell: str | None = None,
    max_restarts: int = 0,
) -> list[Any]:
    """Run `fn(*args, **kwargs)` in `ranks` new processes, and return its results by rank.

    `fn` calls `instep.init()`. It may be a closure or come from a notebook. What rank 0 prints is shown, and
    every rank's output is kept in `out`/logs; without `out`, in a temporary folder that stays only after a
    failure. The first failure is raised as RankError, or as InputError if that is what the rank raised.
    """
    if not callable(fn):
        raise InputError(
            f"launch takes a function, and was given {type(fn).__name__}. Pass it without calling it."
        )
    team = Ranks(
        ranks,
        threads=threads,
        backend=backend,
        device=device,
        stall_timeout=stall_timeout,
        hosts=hosts,
        remote_shell=remote_shell,
        max_restarts=max_restarts,
    )
    folder = Path(out) if out else Path(tempfile.mkdtemp(prefix="instep-logs-"))
    try:
        with team:
            return team.run(_call, fn, tuple(args), dict(kwargs or {}), folder=folder, echo=_show_rank_0)
    finally:
        if not out and not (folder / failure.FILE).exists():
            shutil.rmtree(folder, ignore_errors=True)


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _show_rank_0(rank: int, stream: int, line: str) -> None:
    if rank == 0 and stream == 1:
        sys.stdout.write(line)
