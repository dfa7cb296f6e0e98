"""Each way that a rank can go wrong, under instep's own launcher."""

import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import instep
from instep._ranks.launch import Ranks
from tests.forecast.signals import SMALL, waves
from tests.launch import faulty
from tests.launch.processes import eventually

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks():
    with Ranks(3, preload=["torch", __name__]) as three:
        yield three


def fail(ranks, folder, function, *args):
    with pytest.raises(instep.RankError) as caught:
        ranks.run(function, *args, folder=folder)
    failure = json.loads((folder / "failure.json").read_text())
    assert failure == caught.value.failure and failure["message"] == str(caught.value)
    assert str(folder / "logs") in failure["message"]
    assert not any(psutil.Process(agent.process.pid).children() for agent in ranks._agents)
    return failure


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("raise", "error", ["at step 3, raised ValueError: no such label", "in go_wrong"]),
        ("status", "error", ["exited with status 1", "out of cheese"]),
        ("SIGKILL", "killed", ["killed by SIGKILL"]),
        ("SIGTERM", "killed", ["killed by SIGTERM"]),
        ("crash", "killed", ["killed by SIGSEGV", "in go_wrong"]),
        ("exit", "stall", ["rank 1 exited while rank", 'in "gradients", at step 3']),
        ("name", "mismatch", ['rank 1: "loss"', 'ranks 0 and 2: "gradients"', "in go_wrong"]),
        ("shape", "mismatch", ["float64[400]", "float64[4]"]),
        ("dtype", "mismatch", ["float32[4]", "float64[4]"]),
        ("barrier", "mismatch", ['"gradients", barrier']),
        ("sleep", "stall", ['has not reached "gradients", step 3, after 1 s', "in go_wrong"]),
        pytest.param("spin", "stall", ["in go_wrong"], marks=slow),
        pytest.param("gil", "stall", ["holds the GIL", "in go_wrong"], marks=slow),
        pytest.param("SIGSTOP", "stall", ["stopped by SIGSTOP"], marks=slow),
    ],
)
def test_the_rank_and_the_cause_are_named(ranks, tmp_path, fault, kind, words):
    failure = fail(ranks, tmp_path, faulty.job, fault)
    assert (failure["kind"], failure["ranks"]) == (kind, [1])
    assert all(word in failure["message"] for word in words), failure["message"]
    assert "rank 1 of 3" in (tmp_path / "logs/rank-1.log").read_text()
    if "in go_wrong" in words:
        assert "faulty.py" in failure["stacks"]["1"]


def test_bad_input_on_a_rank_stays_bad_input(ranks, tmp_path):
    with pytest.raises(instep.InputError, match=r"^a\.csv has no rows\.$"):
        ranks.run(faulty.job, "refuse", folder=tmp_path)


def train_unlike_the_others(what, out):
    odd = os.environ["RANK"] == "2"
    settings = SMALL | {"model": "linear", "seed": int(odd and what == "settings")}
    instep.train(waves(600 - (odd and what == "data")), out=out, **settings)


@slow
@pytest.mark.parametrize(
    ("what", "words"), [("settings", "`seed` is 0 on ranks 0 and 1, 1 on rank 2"), ("data", "599 on rank 2")]
)
def test_ranks_that_train_on_different_things_are_told_which_differ(ranks, tmp_path, what, words):
    with pytest.raises(instep.InputError, match=words):
        ranks.run(train_unlike_the_others, what, tmp_path / "run", folder=tmp_path)


def meet_a_stray():
    world = instep.init()
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    for address in listening:  # Such as a browser that was given the wrong port.
        with socket.create_connection(address) as stray:
            stray.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
    time.sleep(0.1)
    return {address.ip for address in listening}, world.allreduce(1)


def test_ranks_listen_on_loopback_alone_and_ignore_a_stray_connection(ranks, tmp_path):
    assert ranks.run(meet_a_stray, folder=tmp_path) == [({"127.0.0.1"}, 3)] * 3


def never_arrive():
    if os.environ["RANK"] == "2":
        time.sleep(600)
    instep.init(stall_timeout=2)


@slow
def test_a_rank_that_never_starts(ranks, tmp_path):
    failure = fail(ranks, tmp_path, never_arrive)
    assert (failure["ranks"], failure["collective"]) == ([2], "init")
    assert "in never_arrive" in failure["message"]


def crawl():
    world = instep.init()
    world.barrier()
    instep.init(stall_timeout=3)
    for sign in (world.beat, lambda: Path(os.devnull).write_bytes(bytes(2 << 20))):
        for _ in range(40 * (world.rank == 5)):
            time.sleep(0.1)
            sign()
        world.barrier()
    return world.rank


@slow
def test_no_false_alarm_for_a_slow_rank_among_eight(tmp_path):
    with Ranks(8, preload=["torch", __name__]) as eight:
        assert eight.run(crawl, folder=tmp_path) == list(range(8))


def abandon_children(record):
    world = instep.init()
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    pids = world.gather_values(child.pid)
    if world.rank == 0:
        record.write_text(json.dumps([os.environ["INSTEP_STATUS_FOLDER"], pids]))
        raise RuntimeError


def test_what_the_ranks_started_is_ended_too(ranks, tmp_path):
    fail(ranks, tmp_path, abandon_children, tmp_path / "record")
    page, pids = json.loads((tmp_path / "record").read_text())
    assert not any(map(psutil.pid_exists, pids)) and not Path(page).exists()


def fail_twice():
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if instep.init().rank == 1 and restarts < 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return instep.init().gather_values(restarts)


@slow
def test_restarts(tmp_path, caplog):
    with Ranks(2, preload=["torch", __name__], max_restarts=2) as ranks:
        assert ranks.run(fail_twice, folder=tmp_path) == [[2, 2]] * 2
        assert "Restarting (2 of 2)" in caplog.text and not (tmp_path / "failure.json").exists()
        assert json.loads((tmp_path / "logs/failure-1.json").read_text())["ranks"] == [1]
        assert fail(ranks, tmp_path, faulty.job, "raise")["ranks"] == [1]


def outgrow(group):
    if instep.init().rank == 1:
        (group / "cgroup.procs").write_text(str(os.getpid()))
        bytearray(b"x") * (400 << 20)
    instep.init().barrier()


@slow
def test_the_out_of_memory_killer_is_named(ranks, tmp_path):
    own = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    controller, limit = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    group = Path(f"/sys/fs/cgroup/{controller}{own[controller]}/instep-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("this user may not make a control group")
    try:
        if not (group / limit).exists() or psutil.swap_memory().total:
            pytest.skip("memory cannot be limited here")
        (group / limit).write_text(str(30 << 20))
        failure = fail(ranks, tmp_path, outgrow, group)
    finally:
        eventually(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()
    assert (failure["cause"], failure["ranks"]) == ("out-of-memory", [1])
