"""Reach a host agent through a program that carries neither stdin nor stdout, as PBS's do not.

A relay stands in for the remote shell. It starts the agent, which connects back to it. The address and a
token lie in a file of the working folder that only this user can read, as a command's words are public.
"""

import hmac
import json
import os
import secrets
import select
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from instep._ranks.watchdog.link import python_command, readable
from instep._ranks.world.rendezvous import own_address


def through_relay(host: str, starter: list[str]) -> list[str]:
    """`starter`, followed by a command's words, runs that command on `host`."""
    return [*python_command(__name__), "relay", host, *starter]


def main() -> None:
    if sys.argv[1] == "relay":
        _relay(sys.argv[2], sys.argv[3:])
    else:
        _call_back(Path(sys.argv[2]))


def _relay(host: str, starter: list[str]) -> None:
    token = secrets.token_hex(16)
    try:
        with (
            socket.create_server((own_address(host), 0)) as listener,
            tempfile.NamedTemporaryFile("w", prefix=".instep-", dir=Path.cwd(), buffering=1) as ticket,
        ):
            ticket.write(json.dumps([*listener.getsockname(), token]) + "\n")
            os.fsync(ticket.fileno())  # Another host reads it, through a network file system.
            command = [*starter, *python_command(__name__), "agent", ticket.name]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
            connection = _admit(listener, token.encode(), process)
    except OSError as error:
        sys.exit(f"{error.filename or starter[0]}: {error.strerror}")
    threading.Thread(target=_pass_on_orders, args=(connection,), daemon=True).start()
    with suppress(OSError):
        while data := connection.recv(1 << 16):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    os._exit(0)


def _admit(listener: socket.socket, token: bytes, process: "subprocess.Popen[bytes]") -> socket.socket:
    launcher = select.poll()
    launcher.register(0, 0)  # Only its end is of interest: its orders stay in the pipe.
    while not launcher.poll(0):
        if readable([listener], 0.1):
            connection = listener.accept()[0]
            with suppress(OSError), connection.makefile("rb") as stream:
                connection.settimeout(10)
                if hmac.compare_digest(stream.read(len(token)), token):
                    connection.settimeout(None)
                    return connection
            connection.close()
        elif process.poll() is not None:
            sys.exit(f"It ended with status {process.returncode}; the job's own output may say why.")
    process.kill()
    sys.exit(1)


def _pass_on_orders(connection: socket.socket) -> None:
    with suppress(OSError):
        while data := os.read(0, 1 << 16):
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)


def _call_back(ticket: Path) -> None:
    from instep._ranks.launch import host_agent

    try:
        address, port, token = json.loads(ticket.read_text())
    except OSError as error:
        sys.exit(
            f"instep: {ticket} cannot be read: {error.strerror}. Start from a folder that all hosts share."
        )
    with socket.create_connection((address, port)) as connection:
        connection.sendall(token.encode())
        for descriptor in (0, 1):
            os.dup2(connection.fileno(), descriptor)
    host_agent.main()
