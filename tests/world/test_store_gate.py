import socket
import subprocess
import sys
from datetime import timedelta

import pytest

from instep._ranks.world import rendezvous, store_gate

# What a store's client says first: that it is one, and a ping, which a store would echo.
PING = """
import socket, struct, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2])), timeout=30) as line:
    line.sendall(struct.pack("<BIBI", 0, 0x3C85F7CE, 13, 7))
    try:
        print(line.recv(4) == struct.pack("<I", 7))
    except ConnectionError:
        print(False)
"""


def answers(port):
    command = [sys.executable, "-c", PING, "127.0.0.1", str(port)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout == "True\n"


def test_only_a_process_with_the_secret_reaches_the_store():
    listener = socket.create_server(("127.0.0.1", 0))
    gate = listener.getsockname()
    store = rendezvous.serve_guarded_store(listener, "open sesame")
    client = rendezvous.reach_store(*gate, "open sesame", timedelta(seconds=60))
    client.set("large", b"x" * 1_000_000)
    assert store.get("large") == client.get("large") == b"x" * 1_000_000

    assert answers(store.port) and not answers(gate[1])
    with store_gate.vouching(gate, "open sesame"):
        assert not answers(gate[1])  # It is on the host of a rank, but is no rank.
    with pytest.raises(store_gate.SecretRefused):
        rendezvous.reach_store(*gate, "open barley", timedelta(seconds=60))

    del client, store
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(gate)
