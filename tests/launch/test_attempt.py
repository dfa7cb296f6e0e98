"""The launcher's side, with a host agent whose every word the test chooses."""

import socket
import threading

import pytest

from instep import RankError
from instep._ranks.launch.attempt import Attempt
from instep._ranks.launch.output import Output
from instep._ranks.watchdog.link import Link


@pytest.mark.timeout(30)
def test_an_agent_that_dies_before_its_first_report_is_a_failure_and_no_hang(tmp_path):
    near, far = (Link(end, end, "beta") for end in map(socket.socket.detach, socket.socketpair()))

    def answer(question, kind, **fields):
        while not any(message["kind"] == question for message in far.receive()):
            pass
        far.send(kind, **fields)

    def agent():
        answer("listen", "listening", address="127.0.0.1", port=0)
        answer("start", "started", pids=[], status_folder=str(tmp_path / "status"))
        far.close()

    threading.Thread(target=agent, daemon=True).start()
    with pytest.raises(RankError, match="the host beta, with ranks 0 and 1, was lost"):
        Attempt({near: [0, 1]}, 60, tmp_path, Output(tmp_path / "logs", 2, None)).run(b"", 0.0, {})
    near.close()
