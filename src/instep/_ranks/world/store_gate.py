"""Keep strangers out of torch's store, which has no authentication of its own.

The store listens on loopback, and a gate stands on the network in its place. A client is torch's own, perhaps
in an unedited script, and cannot show a secret. So on its host a voucher that has proved the job's secret is
asked whether the connection comes from a process of the job.
"""

import asyncio
import hmac
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import psutil

from instep._ranks.watchdog.link import python_command

_VOUCHER = b"V"  # A store's client begins with the number of a query, which is small.
_PROOF_BYTES = 32
_PATIENCE = 60.0


class SecretRefused(OSError):
    pass


class _Gate:
    def __init__(self, secret: str, store_port: Callable[[], int]) -> None:
        self._secret, self._store_port = secret, cache(store_port)
        self._starting = asyncio.Lock()
        # By host, each voucher with its open questions, oldest first.
        self._vouchers: dict[str, dict[StreamWriter, list[asyncio.Future[bool]]]] = {}

    async def serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._receive, sock=listener, backlog=4096)
        await server.serve_forever()

    async def _receive(self, reader: StreamReader, writer: StreamWriter) -> None:
        with suppress(OSError, EOFError, TypeError):  # TypeError: it has gone, and has no address.
            host, port = writer.get_extra_info("peername")[:2]
            # All of it, as the store drops a client whose first query comes in pieces.
            first = await asyncio.wait_for(reader.read(1 << 16), _PATIENCE)
            if first == _VOUCHER:
                await self._hear_voucher(host, reader, writer)
            elif first and await self._is_vouched_for(host, port):
                async with self._starting:  # The first call may import torch, and vouchers must not wait.
                    store_port = await asyncio.to_thread(self._store_port)
                from_store, to_store = await asyncio.open_connection("127.0.0.1", store_port)
                to_store.write(first)
                await asyncio.gather(_copy(reader, to_store), _copy(from_store, writer))
        writer.close()

    async def _hear_voucher(self, host: str, reader: StreamReader, writer: StreamWriter) -> None:
        writer.write(challenge := secrets.token_bytes(_PROOF_BYTES))
        proof = await asyncio.wait_for(reader.readexactly(_PROOF_BYTES), _PATIENCE)
        if not hmac.compare_digest(proof, _proof(self._secret, challenge)):
            return
        writer.write(_VOUCHER)
        questions = self._vouchers.setdefault(host, {})[writer] = []
        try:
            while True:
                answer = await reader.readexactly(1)
                questions.pop(0).set_result(answer == b"\1")
        finally:
            for question in self._vouchers[host].pop(writer):
                question.set_result(False)

    async def _is_vouched_for(self, host: str, port: int) -> bool:
        asked = []
        for writer, questions in self._vouchers.get(host, {}).items():
            writer.write(port.to_bytes(2))
            asked.append(asyncio.get_running_loop().create_future())
            questions.append(asked[-1])
        for answer in asyncio.as_completed(asked, timeout=_PATIENCE):
            if await answer:
                return True
        return False


async def _copy(reader: StreamReader, writer: StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()


def _proof(secret: str, challenge: bytes) -> bytes:
    return hmac.digest(os.fsencode(secret), challenge, "sha256")


def guard(listener: socket.socket, secret: str, store_port: Callable[[], int]) -> None:
    """Be the gate, for ever. `store_port` is called for the first client that is let in."""
    asyncio.run(_Gate(secret, store_port).serve(listener))


def start(listener: socket.socket, secret: str, store_port: int) -> Callable[[], None]:
    """Start a gate that ends with this process, or when the result is called.

    It cannot be a thread, since gloo holds the GIL while it waits for the store.
    """
    with listener:
        command, pipe = [*python_command(__name__), str(listener.fileno())], subprocess.PIPE
        gate = subprocess.Popen(command, stdin=pipe, pass_fds=[listener.fileno()], process_group=0, bufsize=0)
    orders, owner = gate.stdin, os.getpid()
    assert orders
    orders.write(json.dumps([secret, store_port]).encode() + b"\n")

    def stop() -> None:
        orders.close()
        if os.getpid() == owner:
            gate.kill()
            gate.wait()

    return stop


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler signals every process; the ranks save first.
    secret, store_port = json.loads(sys.stdin.readline())
    listener = socket.socket(fileno=int(sys.argv[1]))
    threading.Thread(target=guard, args=(listener, secret, lambda: store_port), daemon=True).start()
    sys.stdin.read()
    os._exit(0)


def enrol(gate: tuple[str, int], secret: str, seconds: float) -> socket.socket:
    """A connection on which the gate will ask its questions."""
    line = socket.create_connection(gate, timeout=seconds)
    try:
        line.settimeout(_PATIENCE)
        with line.makefile("rb") as stream:
            line.sendall(_VOUCHER)
            line.sendall(_proof(secret, stream.read(_PROOF_BYTES)))
        if line.recv(1) != _VOUCHER:
            raise SecretRefused("the secret is not the job's")
    except OSError:
        line.close()
        raise
    line.settimeout(None)
    return line


def vouch(line: socket.socket, processes: Callable[[], Iterable[psutil.Process]]) -> None:
    """Answer for these processes until the line is closed."""
    with suppress(OSError):
        gate_port, asked = line.getpeername()[1], b""
        while data := line.recv(4096):
            asked, ours = asked + data, set[int]()
            for process in processes():
                with suppress(psutil.Error):
                    connections = process.net_connections("tcp")
                    ours |= {c.laddr.port for c in connections if c.raddr and c.raddr.port == gate_port}
            whole = len(asked) // 2 * 2
            line.sendall(bytes(int.from_bytes(asked[at : at + 2]) in ours for at in range(0, whole, 2)))
            asked = asked[whole:]


@contextmanager
def vouching(gate: tuple[str, int], secret: str) -> Iterator[None]:
    """While inside, this process may connect to the store."""
    with enrol(gate, secret, _PATIENCE) as line:
        voucher = threading.Thread(target=vouch, args=(line, lambda: [psutil.Process()]), daemon=True)
        voucher.start()
        try:
            yield
        finally:
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)
            voucher.join()
