"""Start a function or a command on several ranks."""

import logging
import os
import pickle
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any, Self

from instep._base.errors import InputError, RankError
from instep._base.spelling import setting
from instep._ranks.launch.agent_process import AgentProcess
from instep._ranks.launch.attempt import Attempt, HostAgentLost
from instep._ranks.launch.forked import pack
from instep._ranks.launch.here import interrupting_on_sigterm
from instep._ranks.launch.hosts import Host, deal
from instep._ranks.launch.output import Echo, Output
from instep._ranks.watchdog import failure
from instep._ranks.watchdog.torch_distributed import in_rank
from instep._ranks.world.devices import check_request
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
    # Where S3 is and how to reach it. Each host uses its own credentials.
    "AWS_ENDPOINT_URL",
    "AWS_REGION",
    "AWS_DEFAULT_",
    "AWS_PROFILE",
    "AWS_CONFIG_FILE",
    "AWS_CA_BUNDLE",
    "AWS_MAX_ATTEMPTS",
    "AWS_RETRY_MODE",
    "AWS_EC2_METADATA_DISABLED",
)


class Ranks:
    """`size` ranks, ready to run. `preload` is imported at once, so the caller can work in the meantime.

    Ranks are forked from the process that did the importing, so `preload` must not start threads or a GPU.

    After a failure the job starts again, `max_restarts` times as it was. Then, with `min_ranks`, it starts
    without the ranks at fault for as long as that many remain, and `size` falls. A rank finds the number of
    earlier starts in INSTEP_RESTART_COUNT, and in INSTEP_STATE_FOLDER a host's folder that outlasts them.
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
        min_ranks: int | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._hosts = deal(size, hosts)
        self.size = sum(len(host.ranks) for host in self._hosts)
        check_request(backend, device, threads)
        if backend == "mpi" and self.size > 1:
            raise InputError(
                f"The mpi backend needs ranks that MPI started. Run `mpiexec -n {self.size} instep ...` "
                f"without {setting('ranks')}, or choose {setting('backend', 'gloo')}."
            )
        if max_restarts < 0:
            raise InputError(f"max_restarts is {max_restarts}. Give a whole number from 0.")
        if min_ranks is not None and (not isinstance(min_ranks, int) or not 1 <= min_ranks <= self.size):
            raise InputError(
                f"min_ranks is {min_ranks!r}. Give a whole number from 1 to the number of ranks, {self.size}."
            )
        self._min_ranks = min_ranks
        self._stall_timeout, self._max_restarts = stall_timeout_from(stall_timeout), max_restarts
        self._preload, self._threads, self._remote_shell = list(preload), threads, remote_shell
        self._environment = {
            **{name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)},
            "INSTEP_BACKEND": backend,
            "INSTEP_DEVICE": device,
            "INSTEP_STALL_TIMEOUT": str(self._stall_timeout),
            # A script's own init_process_group then uses our store, as it would torchrun's.
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RUN_ID": "instep",  # Lightning then takes its ranks from these variables.
            **(environment or {}),
        }
        if len(self._hosts) == 1:
            self._environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        self._agents: list[AgentProcess] = []
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self._began: float | None = time.perf_counter()
        with ExitStack() as undo:
            undo.enter_context(interrupting_on_sigterm())
            self._agents = []
            undo.callback(AgentProcess.dismiss, self._agents)
            for host in self._hosts:
                self._agents.append(self._start_agent(host))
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
        output, attempts, restarts = Output(folder / "logs", self.size, echo), 0, 0
        while True:
            (folder / failure.FILE).unlink(missing_ok=True)
            began, self._began = self._began or time.perf_counter(), None
            counts = dict.fromkeys(("INSTEP_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"), str(attempts))
            ranks_of = {agent.link: agent.host.ranks for agent in self._agents}
            attempt = Attempt(ranks_of, self._stall_timeout, folder, output)
            order = {"command": command, "directory": str(Path.cwd()), "restarted": attempts > 0}
            try:
                return attempt.run(job, began, {**environment, **counts}, **order)
            except HostAgentLost as loss:
                (agent,) = (agent for agent in self._agents if agent.link is loss.args[0])
                if not self._go_on_without(agent.host.ranks, problem := agent.explain_loss()):
                    raise problem from None
            except RankError as error:
                if restarts < self._max_restarts:
                    restarts += 1
                    logger.warning("%s\nRestarting (%d of %d).", error, restarts, self._max_restarts)
                elif not self._go_on_without(self._lost_ranks(error.failure), error):
                    raise
                with suppress(OSError):
                    failure.set_aside(folder)
            attempts += attempt.ordered_start
            for index, agent in enumerate(self._agents):
                if not agent.link.open or agent.link in attempt.unanswered:
                    AgentProcess.dismiss([self._agents.pop(index)])
                    self._agents.insert(index, self._start_agent(agent.host))

    def _lost_ranks(self, report: Mapping[str, Any]) -> list[int]:
        if report["cause"] == "host":
            hosts = [agent.host for agent in self._agents if set(agent.host.ranks) & set(report["ranks"])]
            return [rank for host in hosts for rank in host.ranks]
        # Ranks that disagree, or that end at different steps, would do so again with fewer.
        return [] if report["cause"] in ("mismatch", "exited") else report["ranks"]

    def _go_on_without(self, lost: Sequence[int], cause: Exception) -> bool:
        """Number the other ranks afresh, on the hosts that they have, if enough of them remain."""
        remaining = self.size - len(lost)
        if not lost or self._min_ranks is None:
            return False
        if remaining < self._min_ranks:
            logger.warning("The job needs at least %d ranks, and %d remain.", self._min_ranks, remaining)
            return False
        logger.warning("%s\nGoing on with %d of %d ranks.", cause, remaining, self.size)
        numbers = count()
        for agent in self._agents:
            ranks = [next(numbers) for rank in agent.host.ranks if rank not in lost]
            agent.host = agent.host._replace(ranks=ranks)
        AgentProcess.dismiss(agent for agent in self._agents if not agent.host.ranks)
        self._agents[:] = [agent for agent in self._agents if agent.host.ranks]
        self._hosts, self.size = [agent.host for agent in self._agents], remaining
        return True

    def _start_agent(self, host: Host) -> AgentProcess:
        state = f"instep-state-{secrets.token_hex(8)}"
        agent = AgentProcess(host, self._remote_shell, state, alone=len(self._hosts) == 1)
        agent.link.send(
            "prepare",
            local_size=len(host.ranks),
            state=state,
            threads=self._threads,
            preload=self._preload,
            path=[str(Path(entry).absolute()) for entry in sys.path],
            environment=self._environment,
        )
        return agent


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
    min_ranks: int | None = None,
) -> list[Any]:
    """Run `fn(*args, **kwargs)` in `ranks` new processes, and return its results by rank.

    `fn` calls `instep.init()`. It may be a closure or come from a notebook. What rank 0 prints is shown, and
    every rank's output is kept in `out`/logs; without `out`, in a temporary folder that stays only after a
    failure. The first failure is raised as RankError, or as InputError if that is what the rank raised.
    With `min_ranks`, `fn` starts again without ranks that are lost, and there are then fewer results.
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
        min_ranks=min_ranks,
    )
    folder = Path(out) if out else Path(tempfile.mkdtemp(prefix="instep-logs-"))
    try:
        with team:
            return team.run(
                call_watched, fn, tuple(args), dict(kwargs or {}), folder=folder, echo=_show_rank_0
            )
    finally:
        if not out and not (folder / failure.FILE).exists():
            shutil.rmtree(folder, ignore_errors=True)


def call_watched(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A user's function may use torch.distributed. instep's own jobs do not, and are spared a thread."""
    folder, rank, size = (os.environ[f"INSTEP_{name}"] for name in ("STATUS_FOLDER", "RANK", "SIZE"))
    last_words = in_rank.install(folder, int(rank), int(size))
    try:
        return function(*args, **kwargs)
    except Exception:
        last_words()
        raise


def _show_rank_0(rank: int, stream: int, line: str) -> None:
    if rank == 0 and stream == 1:
        sys.stdout.write(line)
