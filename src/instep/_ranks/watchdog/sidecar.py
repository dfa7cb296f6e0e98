"""The watchdog as a small process on each host, for ranks that torchrun, MPI, Slurm or Spark started.

The sidecar on rank 0's host is also the supervisor, and the others connect to it.
"""

import hmac
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from instep._base.errors import RankError
from instep._base.spelling import as_flags
from instep._ranks.watchdog import failure
from instep._ranks.watchdog.judge import Verdict
from instep._ranks.watchdog.link import Link, python_command, readable
from instep._ranks.watchdog.status_page import ALARM, FINISHED, StatusPage
from instep._ranks.watchdog.supervisor import Supervisor

_SECONDS_TO_LEAVE = 2.5


@dataclass(frozen=True)
class SidecarSettings:
    status_folder: str
    pids: list[tuple[int, int]]
    size: int
    token: str  # Proves that a connection comes from this job.
    stall_timeout: float
    folder: str | None
    announce: bool  # Print the failure, as no driver will.
    head: tuple[str, int] | None  # The supervisor's address, unless this host has it.
    flags: bool  # How its messages spell a setting.


def check_reachable(head: tuple[str, int], rank: int, stall_timeout: float) -> None:
    try:
        socket.create_connection(head, timeout=min(stall_timeout, 60)).close()
    except OSError as error:
        raise RankError(
            f"rank {rank} ({socket.gethostname()}) cannot reach rank 0 at {head[0]}:{head[1]}: {error}. "
            "Check the firewall, or set GLOO_SOCKET_IFNAME to an interface that all hosts share."
        ) from error


def start(settings: SidecarSettings, listener: socket.socket | None) -> None:
    """Returns once the sidecar is watching. Its own process group keeps it from dying with this rank."""
    descriptors = [listener.fileno()] if listener else []
    command = [*python_command(__name__), *map(str, descriptors)]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, pass_fds=descriptors, process_group=0)
    assert process.stdin and process.stdout
    with process.stdin, process.stdout:
        process.stdin.write(json.dumps(vars(settings)).encode() + b"\n")
        process.stdin.flush()
        if not process.stdout.readline():
            warnings.warn(
                "instep's watchdog did not start, so a stalled rank will go unnoticed.", stacklevel=1
            )
    if listener:
        listener.close()
    threading.Thread(target=process.wait, name="instep-sidecar", daemon=True).start()


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)  # It ends when its ranks have.
    settings = SidecarSettings(**json.loads(sys.stdin.readline()))
    with as_flags(settings.flags):
        _watch(settings)


def _watch(settings: SidecarSettings) -> None:
    from instep._ranks.watchdog.exits import Exits

    exits = Exits(dict(settings.pids))
    supervisor = None
    try:
        if settings.head:
            near = socket.create_connection((settings.head[0], settings.head[1]))
            near.sendall(settings.token.encode())
        else:
            near, far = socket.socketpair()
            listener = socket.socket(fileno=int(sys.argv[1])) if sys.argv[1:] else None
            supervisor = threading.Thread(target=_supervise, args=(settings, _link(far), listener))
            supervisor.start()
        os.write(1, b"watching\n")
        _report(settings, _link(near), exits)
    finally:
        shutil.rmtree(settings.status_folder, ignore_errors=True)
    if supervisor:
        supervisor.join()


def _link(connection: socket.socket) -> Link:
    connection.setblocking(True)
    descriptor = connection.detach()
    return Link(descriptor, descriptor)


def _supervise(settings: SidecarSettings, own: Link, listener: socket.socket | None) -> None:
    supervisor = Supervisor([own], settings.size, settings.stall_timeout)
    if listener:
        threading.Thread(
            target=_admit, args=(listener, settings.token, supervisor.links), daemon=True
        ).start()
    next_ping = 0.0
    while any(link.open for link in supervisor.links):
        supervisor.listen(0.5)
        if verdict := supervisor.verdict():
            report = supervisor.explain(verdict, None)
            _announce(settings, report["message"])
            supervisor.tell("failure", failure=report | {"shown": settings.announce})
            return
        for notice in supervisor.take_notices():
            _announce(settings, notice)
        if all(status.gone for status in supervisor.statuses):
            supervisor.tell("done")
            return
        if time.monotonic() > next_ping:
            next_ping = time.monotonic() + 1.0
            supervisor.tell("ping")


def _admit(listener: socket.socket, token: str, links: list[Link]) -> None:
    def vet(connection: socket.socket) -> None:
        with connection, suppress(OSError):
            connection.settimeout(30)
            with connection.makefile("rb", buffering=0) as stream:
                offered = b"".join(stream.read(1) or b"" for _ in token)
            if hmac.compare_digest(offered, token.encode()):
                links.append(_link(connection))

    while True:
        threading.Thread(target=vet, args=(listener.accept()[0],), daemon=True).start()


def _report(settings: SidecarSettings, link: Link, exits: Any) -> None:
    from instep._ranks.watchdog.reporter import Reporter, report_interval

    pids = dict(settings.pids)
    reporter = Reporter(StatusPage(Path(settings.status_folder), list(pids)), pids, link)
    silence, report = 0.0, None
    while report is None:
        for rank, code in exits.take():
            reporter.note_exit(rank, code)
        statuses = reporter.report()
        interval = report_interval(settings.size, statuses, settings.stall_timeout)
        silence += interval
        if link in readable([link, *exits.sources()], interval):
            silence = 0.0
            for message in link.receive():
                if message["kind"] == "done":
                    return
                report = message.get("failure", report)
                reporter.obey(message)
        patience = max(max(status.stall_timeout for status in statuses) or settings.stall_timeout, 5.0)
        if report is None and (not link.open or silence > patience):
            if all(status.gone for status in statuses):
                return
            headline = f"the host of rank 0 no longer answers {socket.gethostname()}."
            verdict = Verdict(
                "stall", "host", [0], headline, advice="Check that it is up, and the network to it."
            )
            report = failure.describe(verdict, {}, reporter.page.read("logs")) | {"shown": settings.announce}
            _announce(settings, report["message"])

    page = reporter.page
    logs = page.read("logs")
    failure.save(report, Path(logs).parent if logs else settings.folder)
    page.write("verdict", report)
    for rank in pids:
        page.record(rank)[ALARM] = 2 if report["cause"] == "input" else 3
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    while staying := [r for r in pids if r not in reporter.ended and not page.record(r)[FINISHED]]:
        if time.monotonic() > deadline:
            for rank in staying:
                with suppress(ProcessLookupError):
                    os.kill(pids[rank], signal.SIGKILL)
            return
        readable(exits.sources(), 0.02)
        for rank, code in exits.take():
            reporter.note_exit(rank, code)


def _announce(settings: SidecarSettings, message: str) -> None:
    if settings.announce:
        with suppress(OSError):
            os.write(2, f"instep: {message}\n".encode(errors="replace"))
