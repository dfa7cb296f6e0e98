import json
import logging
import os
import sys
import threading

import pytest

import instep
from instep._ranks.launch import Ranks, run_here
from instep._ranks.launch.hosts import deal, read_hostfile, remote_command
from instep._ranks.world import current, progress


@pytest.mark.slow
def test_a_closure_runs_on_every_rank(tmp_path, capsys):
    offset = 10

    def job(scale, *, padding):
        import numpy as np
        import torch

        world = instep.init()
        print(f"hello from {world.rank}", end="")
        total = world.allreduce(scale * world.rank + offset)
        return total, torch.get_num_threads(), torch.rand(1).item(), np.random.rand(), bytes(padding)

    first, second = instep.launch(job, 2, args=[3], kwargs={"padding": 3_000_000}, out=tmp_path, threads=1)
    assert first[:2] == second[:2] == (23, 1) and len(second[4]) == 3_000_000
    assert first[2] != second[2] and first[3] != second[3]
    assert capsys.readouterr().out == "hello from 0\n"
    assert (tmp_path / "logs/rank-1.log").read_text() == "hello from 1\n"


def test_one_rank_speaks_and_every_rank_keeps_a_log(tmp_path, caplog):
    def job():
        logging.getLogger("instep.job").info("100%% from rank %s", os.environ["RANK"])
        progress(4, 4, "finished")
        os.write(2, b"from C \xff\n")

    caplog.set_level(logging.DEBUG, "instep")
    with Ranks(2, preload=[]) as ranks:
        ranks.run(job, folder=tmp_path)
    assert caplog.messages[0] == "100% from rank 0"
    assert [record.progress for record in caplog.records[1:]] == [[4, 4, "finished"]]
    log = (tmp_path / "logs/rank-1.log").read_text()
    assert "INFO 100% from rank 1" in log and "from C" in log and "finished" not in log


def test_a_function_from_a_notebook_keeps_its_place_in_messages(tmp_path):
    cell = {"__name__": "__main__"}
    exec(compile("def job():\n    1 / 0", "cell-7.py", "exec"), cell)
    with Ranks(1, preload=[]) as ranks, pytest.raises(instep.RankError, match=r"cell-7\.py:2 in job"):
        ranks.run(cell["job"], folder=tmp_path)


def test_what_cannot_travel_is_explained(tmp_path):
    with Ranks(1, preload=[]) as ranks:
        with pytest.raises(instep.InputError, match="cannot be sent to the ranks"):
            ranks.run(print, threading.Lock(), folder=tmp_path)
        with pytest.raises(instep.InputError, match="result cannot be sent back"):
            ranks.run(lambda: threading.Lock(), folder=tmp_path)


@pytest.mark.slow
def test_a_thread_may_launch_ranks_that_use_a_process_pool(tmp_path):
    def job():
        import multiprocessing

        with multiprocessing.get_context("fork").Pool(1) as pool:
            return instep.init().gather_values(pool.apply(abs, [-2]))

    def in_thread():
        with Ranks(2) as ranks:
            results.extend(ranks.run(job, folder=tmp_path))

    results, thread = [], threading.Thread(target=in_thread)
    thread.start()
    thread.join()
    assert results == [[2, 2]] * 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ranks": 0}, "number of ranks"),
        ({"ranks": "2"}, "number of ranks"),
        ({"threads": 0}, "threads"),
        ({"backend": "glo"}, "Did you mean 'gloo'"),
        ({"backend": "mpi"}, "mpiexec -n 2"),
        ({"device": "tpu"}, "no device"),
        ({"hosts": "a:1"}, "2 ranks do not fit"),
        ({"hosts": "-oProxyCommand=x"}, "not a host"),
        ({"hosts": "a:0"}, "not a host"),
    ],
)
def test_bad_settings(options, words):
    with pytest.raises(instep.InputError, match=words):
        instep.launch(print, **options)


def test_run_here_logs_and_explains(tmp_path, capsys):
    def job():
        print("working")
        instep.init().step = 7
        raise KeyError("x")

    before = current()
    with pytest.raises(instep.RankError, match="at step 7, raised KeyError") as caught:
        run_here(job, folder=tmp_path)
    assert isinstance(caught.value.__cause__, KeyError) and current() is before
    assert json.loads((tmp_path / "failure.json").read_text())["ranks"] == [0]
    log = (tmp_path / "logs/rank-0.log").read_text()
    assert "working" in log and "KeyError" in log and capsys.readouterr().out == "working\n"
    assert run_here(lambda: instep.init().size, folder=tmp_path) == 1
    assert not (tmp_path / "failure.json").exists()


@pytest.mark.parametrize(
    ("size", "hosts", "expected"),
    [
        (5, "a,b", {"a": [0, 1, 2], "b": [3, 4]}),
        (1, "a,b", {"a": [0]}),
        (None, "a:2, b", {"a": [0, 1], "b": [2]}),
        (3, ["a:2", "me@b:2"], {"a": [0, 1], "me@b": [2]}),
        (None, "a,b,a", {"a": [0, 1], "b": [2]}),
    ],
)
def test_ranks_are_dealt_to_hosts(size, hosts, expected):
    assert dict(deal(size, hosts)) == expected


def test_a_host_file_as_people_save_it(tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbf# rack 1\r\na slots=2  # fast\r\n\r\nb:2\r\nc\r\nc")
    assert dict(deal(None, read_hostfile(tmp_path / "hosts"))) == {"a": [0, 1], "b": [2, 3], "c": [4, 5]}


def test_a_remote_command_is_quoted_once():
    command = [sys.executable, "a b; c"]
    assert remote_command("ssh -p 22", "n", command) == ["ssh", "-p", "22", "n", f"{sys.executable} 'a b; c'"]
    assert remote_command("docker exec -i {host}", "n", command) == ["docker", "exec", "-i", "n", *command]


def test_a_host_whose_login_hangs_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("instep._ranks.launch.attempt._SECONDS_TO_IMPORT", 0)
    shell = "sh -c 'exec sleep 60' {host}"
    with pytest.raises(instep.RankError, match="no rank has started on mute") as caught:
        instep.launch(print, hosts="mute:2", remote_shell=shell, stall_timeout=0.2, out=tmp_path)
    assert caught.value.failure["ranks"] == [0, 1]
