"""The process that keeps one host's ranks: it starts them, passes on their output, and ends them.

It imports the heavy packages once, and forks the ranks from itself, so that they start in milliseconds and
share those pages. It takes orders on stdin, and when that closes, for whatever reason, it kills every rank.
"""

import atexit
import gc
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from instep._base.errors import InputError
from instep._base.host.signals import adopt_orphans, on_parent_death
from instep._ranks.launch.forked import RESULT_STREAM, run_function
from instep._ranks.watchdog.client import exit_now
from instep._ranks.watchdog.link import Link, Message, readable
from instep._ranks.watchdog.reporter import Reporter, report_interval
from instep._ranks.watchdog.status_page import StatusPage, scratch_root
from instep._ranks.world import rendezvous, store_gate
from instep._ranks.world.threads import check_thread_limit, thread_budget, thread_variables

_IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGQUIT)


class HostAgent:
    def __init__(self, link: Link) -> None:
        self._link, self._parent = link, os.getppid()
        self._pending: list[Message] = []
        self._state: Path | None = None
        self._listener: socket.socket | None = None
        self._wake, wake_writer = os.pipe()
        os.set_blocking(wake_writer, False)
        signal.set_wakeup_fd(wake_writer, warn_on_full_buffer=False)
        # A scheduler signals every process of a job, and this one must stay for the ranks' last words.
        for number in (*_IGNORED, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        adopt_orphans()
        self._outputs: dict[int, tuple[int, int]] = {}

    def serve(self) -> None:
        while self._wanted():
            if not self._pending and readable([self._link], 1.0):
                self._pending += self._link.receive()
            while self._pending:
                message = self._pending.pop(0)
                try:
                    if message["kind"] == "prepare":
                        self._prepare(message)
                    elif message["kind"] == "listen":
                        self._listen(message["name"], message["secret"])
                    elif message["kind"] == "start":
                        self._keep(message)
                except InputError as error:
                    self._link.send("refused", text=str(error))

    def remove_state(self) -> None:
        if self._state:
            shutil.rmtree(self._state, ignore_errors=True)

    def _wanted(self) -> bool:
        return self._link.open and os.getppid() == self._parent

    def _prepare(self, order: Message) -> None:
        self._state = Path(tempfile.gettempdir(), order["state"])
        os.environ.update(order["environment"], INSTEP_STATE_FOLDER=str(self._state))
        sys.path[:] = order["path"]
        threads = order["threads"] or thread_budget(order["local_size"])
        os.environ.update(thread_variables(threads), INSTEP_THREADS=str(threads))
        tensorflow = bool({"tensorflow", "keras"} & set(order["preload"]))
        check_thread_limit(order["local_size"], threads, tensorflow=tensorflow)
        # Imports make little garbage. Frozen objects are never scanned, so their pages stay shared.
        gc.disable()
        self._preload(order["preload"])
        gc.freeze()
        gc.enable()

    def _preload(self, modules: list[str]) -> None:
        """This may take many seconds, and must not outlast a launcher that is killed meanwhile."""
        before = signal.signal(signal.SIGALRM, lambda *_: self._link.peer_has_gone() and exit_now(0))
        signal.siginterrupt(signal.SIGALRM, False)
        signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
        for module in modules:
            with suppress(Exception):  # The rank that needs it will raise this, in the right place.
                import_module(module)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)

    def _listen(self, name: str, secret: str | None) -> None:
        """Hold a port for torch.distributed's store, which is served only if a rank ever connects.

        Only a job over several hosts has a secret.
        """
        address = rendezvous.own_address(name) if secret else rendezvous.LOOPBACK
        listener = socket.create_server((address, 0), backlog=4096)
        self._link.send("listening", address=address, port=listener.getsockname()[1])
        if secret:
            with listener:
                self._fork(partial(_guard_store, listener, secret))
        else:
            self._listener = listener

    def _vouch_for_ranks(self, variables: dict[str, str], secret: str) -> None:
        gate = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])
        # A command may have no use for the store. One that has will say that it cannot reach it.
        with suppress(OSError), store_gate.enrol(gate, secret, 15) as line:
            self._fork(partial(_vouch, line))

    def _keep(self, order: Message) -> None:
        try:
            os.chdir(order["directory"])
        except OSError as error:
            raise InputError(
                f"{order['directory']} cannot be entered on {socket.gethostname()}: {error.strerror}. "
                "Start the job from a folder that every host has."
            ) from error
        self._ranks, self._size = order["ranks"], order["size"]
        if not order["restarted"]:
            self.remove_state()
        if self._state:
            rendezvous.private_folder(self._state)
        folder = Path(tempfile.mkdtemp(prefix="instep-", dir=scratch_root()))
        self._outputs = {}
        self._pids: dict[int, int] = {}
        try:
            page = StatusPage(folder, self._ranks)
            started = time.perf_counter() - order["age"]
            shared = order["environment"] | {
                "INSTEP_STATUS_FOLDER": str(folder),
                "INSTEP_STARTED": repr(started),
            }
            if order["secret"]:
                self._vouch_for_ranks(shared, order["secret"])
            for rank in self._ranks:
                self._start_rank(rank, shared, order, folder)
            pids = list(self._pids.values())
            self._link.send("started", pids=pids, status_folder=str(folder))
            self._watch(Reporter(page, self._pids, self._link))
        finally:
            self._end_all()
            shutil.rmtree(folder, ignore_errors=True)
            self._link.send("ended")

    def _start_rank(self, rank: int, shared: dict[str, str], order: Message, folder: Path) -> None:
        place = {"INSTEP_RANK": rank, "RANK": rank, "INSTEP_SIZE": self._size, "WORLD_SIZE": self._size}
        place |= {"LOCAL_RANK": self._ranks.index(rank), "LOCAL_WORLD_SIZE": len(self._ranks)}
        also_named = (pair.split("=") for pair in os.environ.get("INSTEP_ALSO_NAMED", "").split())
        place |= {other: place[name] for other, name in also_named}
        pipes = {stream: os.pipe() for stream in (1, 2, RESULT_STREAM)}

        def become_rank() -> None:
            for stream in (1, 2):
                os.dup2(pipes[stream][1], stream)
            os.environ.update(shared | {name: str(value) for name, value in place.items()})
            if order["command"]:
                _execute(order["command"])
            for descriptor in (*self._outputs, *pipes[1], *pipes[2], pipes[RESULT_STREAM][0]):
                os.close(descriptor)
            if self._listener:
                self._listener.close()
            run_function(order["data"], folder, rank, pipes[RESULT_STREAM][1])

        self._pids[rank] = self._fork(become_rank)
        for stream, (reader, writer) in pipes.items():
            os.close(writer)
            self._outputs[reader] = rank, stream

    def _fork(self, life: Callable[[], object]) -> int:
        agent = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            raise InputError(
                f"A rank cannot start: {error.strerror}. Check `ulimit -u`, or start fewer."
            ) from error
        if pid:
            with suppress(OSError):  # Both sides do this, as either may run first.
                os.setpgid(pid, pid)
            return pid
        try:
            os.setpgid(0, 0)
            on_parent_death(signal.SIGKILL)
            if os.getppid() == agent:
                self._link.close()
                signal.set_wakeup_fd(-1)
                for number in (*_IGNORED, signal.SIGCHLD):
                    signal.signal(
                        number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                    )
                atexit._clear()
                life()
        finally:
            exit_now(1)

    def _watch(self, reporter: Reporter) -> None:
        next_report, timeout = 0.0, float(os.environ["INSTEP_STALL_TIMEOUT"])
        while self._wanted():
            listeners = [self._listener] if self._listener else []
            for source in readable(
                [self._link, self._wake, *listeners, *self._outputs], next_report - time.monotonic()
            ):
                if source is self._link:
                    self._pending += self._link.receive()
                elif self._listener and source is self._listener:
                    self._fork(partial(_serve_store, self._listener))
                    self._listener.close()
                    self._listener = None
                elif source == self._wake:
                    os.read(self._wake, 4096)
                    self._reap(reporter)
                    next_report = 0.0
                else:
                    self._forward(source)
            while self._pending:
                message = self._pending.pop(0)
                if message["kind"] == "end":
                    return
                if message["kind"] == "signal":
                    self._signal([r for r in self._pids if r not in reporter.ended], message["number"])
                reporter.obey(message)
            if time.monotonic() >= next_report:
                next_report = time.monotonic() + report_interval(self._size, reporter.report(), timeout)

    def _reap(self, reporter: Reporter) -> None:
        ranks = {pid: rank for rank, pid in self._pids.items()}
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if (rank := ranks.get(reaped[0])) is not None:
                    reporter.note_exit(rank, os.waitstatus_to_exitcode(reaped[1]))

    def _forward(self, reader: int) -> None:
        rank, stream = self._outputs[reader]
        if data := os.read(reader, 1 << 16):
            self._link.send("output", data, rank=rank, stream=stream)
        else:
            del self._outputs[reader]
            os.close(reader)

    def _signal(self, ranks: list[int], number: int) -> None:
        for rank in ranks:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pids[rank], number)

    def _end_all(self) -> None:
        """As the subreaper, this process inherits whatever the ranks started, even in other sessions."""
        import psutil

        self._signal(list(self._pids), signal.SIGKILL)
        deadline = time.monotonic() + 3.0  # A process that waits on a dead file server cannot be killed.
        with suppress(ChildProcessError):
            while time.monotonic() < deadline:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    for child in psutil.Process().children(recursive=True):
                        with suppress(psutil.Error):
                            child.kill()
                    time.sleep(0.01)
        while time.monotonic() < deadline + 1 and (ready := readable(list(self._outputs), 0)):
            for reader in ready:
                self._forward(reader)
        for reader in self._outputs:
            os.close(reader)
        if self._listener:
            self._listener.close()
            self._listener = None


def _execute(command: list[str]) -> NoReturn:
    hook = str(Path(__file__).with_name("hook"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [hook, os.environ.get("PYTHONPATH")]))
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        os.write(2, f"{command[0]} cannot be run: {error.strerror}\n".encode())
        exit_now(127)


def _stay_through_signals() -> None:
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)


def _serve_store(listener: socket.socket) -> None:
    _stay_through_signals()
    store = rendezvous.serve_store(listener)
    while store:
        signal.pause()


def _guard_store(listener: socket.socket, secret: str) -> None:
    _stay_through_signals()
    stores = []

    def serve() -> int:
        stores.append(rendezvous.serve_store(socket.create_server((rendezvous.LOOPBACK, 0), backlog=4096)))
        return stores[0].port

    store_gate.guard(listener, secret, serve)


def _vouch(line: socket.socket) -> None:
    import psutil

    _stay_through_signals()
    store_gate.vouch(line, partial(psutil.Process(os.getppid()).children, recursive=True))


def main() -> None:
    link = Link(os.dup(0), os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    stdout: Any = sys.stdout
    stdout.reconfigure(line_buffering=True)
    agent = HostAgent(link)
    try:
        agent.serve()
    finally:
        agent.remove_state()
    exit_now(0)
