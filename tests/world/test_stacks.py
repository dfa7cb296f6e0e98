"""The stacks that another process is asked for."""

import signal
import subprocess
import sys
import threading

import psutil
import pytest

from instep._ranks.watchdog import stacks
from instep._ranks.watchdog.places import frames_in
from tests.launch.processes import eventually

STOPS_AGAIN_AND_AGAIN = """
import os, pathlib, signal, sys, threading, time
from instep._ranks.watchdog.client import offer_stacks
offer_stacks(pathlib.Path(sys.argv[1]), 0)
for _ in range(8):
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
def stop():
    signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
while sys.stdin.readline():
    stop()
"""


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(stacks, "_SECONDS_TO_ANSWER", 60)


def test_a_stopped_process_shows_where_it_was_stopped_and_not_where_it_ran_on_to(tmp_path):
    path, places = tmp_path / "stack-0", []
    command = [sys.executable, "-c", STOPS_AGAIN_AND_AGAIN, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as process:
        try:
            for _ in range(30):
                process.stdin.write(b"\n")
                assert eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
                stacks.ask(process.pid, path)
                process.send_signal(signal.SIGCONT)
                places.append([function for _, _, function in frames_in(stacks.collect({0: path}, [0])[0])])
        finally:
            process.kill()
    assert places == [["<module>", "stop"]] * 30


@pytest.mark.parametrize("written", [0, 45, 60])
def test_a_dump_that_pauses_before_the_main_threads_frames_is_waited_for(tmp_path, written):
    path = tmp_path / "stack-0"
    helper = 'Thread 0x2 (most recent call first):\n  File "beat.py", line 3 in beat\n\n'
    main = 'Current thread 0x1 (most recent call first):\n  File "job.py", line 7 in train\n'
    path.write_text(helper + main[:written])
    threading.Timer(0.2, path.write_text, [helper + main]).start()
    assert frames_in(stacks.collect({0: path}, [0])[0]) == [("job.py", 7, "train")]
