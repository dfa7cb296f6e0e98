"""Ranks in long-lived workers of another engine, as Spark's are."""

import gc
import json
import multiprocessing
import os
import signal
import threading
import time

import psutil
import pytest

import instep
from instep._ranks.world import current, join


def worker(rank, driver):
    import torch  # noqa: F401  So that no job times the import.

    def exchange(text):
        driver.send(text)
        return driver.recv()

    while True:
        fault, logs = driver.recv()
        try:
            with join(rank=rank, size=2, exchange=exchange, logs=logs):
                print(f"rank {rank} was here")
                if fault == "stall":  # Only now, as a busy machine may be slow to connect.
                    instep.init().barrier()
                    instep.init(stall_timeout=1)
                if rank == 1 and fault == "raise":
                    raise KeyError("label")
                if rank == 1 and fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                if rank == 1 and fault == "stall":
                    time.sleep(100)
                outcome = instep.init().gather_values(rank, name="ranks")
        except instep.RankError as error:
            outcome = error
        gc.collect()
        driver.send((outcome, current(), psutil.Process().num_fds()))


@pytest.fixture
def engine(tmp_path):
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(2)]
    workers = [context.Process(target=worker, args=(rank, pipes[rank][1]), daemon=True) for rank in range(2)]
    for process, (_, theirs) in zip(workers, pipes, strict=True):
        process.start()
        theirs.close()  # So that a worker's death ends a wait for its answer.

    def run(fault, answering=(0, 1)):
        for pipe, _ in pipes:
            pipe.send((fault, tmp_path / "logs"))
        cards = [pipe.recv() for pipe, _ in pipes]
        for pipe, _ in pipes:
            pipe.send(cards)
        return [pipes[rank][0].recv() for rank in answering]

    run.workers = workers
    yield run
    for process in workers:
        process.kill()
        process.join()


@pytest.mark.slow
def test_workers_serve_again_after_a_failure_and_leak_nothing(engine, tmp_path):
    first = engine(None)
    assert [answer[:2] for answer in first] == [([0, 1], None)] * 2
    for error, _, _ in engine("raise"):
        assert (
            "rank 1" in str(error)
            and "KeyError: 'label'" in str(error)
            and str(tmp_path / "logs") in str(error)
        )
        assert 'raise KeyError("label")' in error.failure["stacks"]["1"]
    assert engine(None) == first
    assert "rank 1 was here" in (tmp_path / "logs/rank-1.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "kind"), [("kill", "killed"), ("stall", "stall")])
def test_the_survivor_raises_the_first_failure(engine, tmp_path, fault, kind):
    ((error, _, _),) = engine(fault, answering=[0])
    assert (error.failure["kind"], error.failure["ranks"]) == (kind, [1])
    assert json.loads((tmp_path / "failure.json").read_text()) == error.failure
    engine.workers[1].join(30)
    assert engine.workers[1].exitcode is not None


def test_a_stop_signal_only_sets_a_flag_while_it_is_handled():
    before = signal.getsignal(signal.SIGTERM)
    with join() as world:
        with world.handling_stop():
            assert not world.stop_requested
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
        assert world.stop_requested
    assert signal.getsignal(signal.SIGTERM) == before
