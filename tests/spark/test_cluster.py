"""Executors that are processes of their own."""

import logging
import os
import signal
import time

import numpy as np
import psutil
import pytest
import torch

import instep.spark
from instep import RankError
from tests.spark.samples import frame_of, regression

pytestmark = pytest.mark.slow


@pytest.fixture
def spark(sessions):
    return sessions.get("local-cluster[2,1,1024]")


def test_run_gives_each_ranks_result_and_what_it_prints(spark, capsys):
    def add(first, *, second):
        world = instep.init()
        print("here is", world.rank, end="")
        return world.allreduce(first + second * world.rank), os.environ["GREETING"], os.getppid()

    results = instep.spark.run(add, (1,), {"second": 10}, num_proc=2, env={"GREETING": "hello"})
    assert [result[:2] for result in results] == [(12, "hello")] * 2
    assert results[0][2] != results[1][2]
    assert sorted(capsys.readouterr().out.splitlines()) == ["[0] here is 0", "[1] here is 1"]


def test_a_fit_reports_as_it_goes_and_resumes_after_a_worker_dies(spark, tmp_path, caplog):
    x, y = regression()
    rows, net, heard = frame_of(spark, x=x, y=y), torch.nn.Linear(3, 1).double(), tmp_path / "heard"

    def die_once_the_driver_has_heard(entry):
        if entry["epoch"] == 2 and not (tmp_path / "died").exists():
            deadline = time.monotonic() + 50
            while not heard.exists():
                assert time.monotonic() < deadline, "the driver has heard nothing"
                time.sleep(0.05)
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def listen(record):
        if record.getMessage().startswith("epoch 2/4: train_loss"):
            heard.touch()
        return True

    estimator = instep.spark.TorchEstimator(
        num_proc=2,
        model=net,
        optimizer=torch.optim.Adam(net.parameters(), lr=0.1),
        loss=torch.nn.MSELoss(),
        feature_cols=["x"],
        label_cols=["y"],
        global_batch_size=16,
        epochs=4,
    )
    unbroken = estimator.fit(rows)
    estimator.setParams(store=tmp_path / "store", callbacks=[die_once_the_driver_has_heard])
    with caplog.at_level(logging.INFO, "instep"), caplog.filtering(listen):
        resumed = estimator.fit(rows)
    assert "Resuming from the store, as rank 0" in caplog.text
    assert sum(rank["rows"] for rank in resumed.getRanks()) == 2 * len(x)
    assert resumed.getHistory() == unbroken.getHistory()
    assert torch.equal(resumed.getModel().weight, unbroken.getModel().weight)
    predicted = np.array(resumed.transform(rows).select("y__output", "y").collect())
    assert np.abs(np.diff(predicted)).mean() < np.abs(y).mean() / 2


def test_a_stalled_rank_is_named_with_its_stack_and_ended(spark, tmp_path):
    def held_up():
        world = instep.init()
        (tmp_path / str(os.getpid())).touch()
        world.barrier(name="started")
        if world.rank == 1:
            instep.init(stall_timeout=2)
            time.sleep(200)
        instep.init(stall_timeout=2).barrier(name="together")

    with pytest.raises(RankError, match=r'(?s)rank 1 .* has not reached "together".* in held_up') as caught:
        instep.spark.run(held_up, num_proc=2)
    assert "`stall_timeout`" in str(caught.value)
    stalled = [path.name for path in tmp_path.iterdir() if f"pid {path.name})" in str(caught.value)]
    deadline = time.monotonic() + 30
    while psutil.pid_exists(int(stalled[0])):
        assert time.monotonic() < deadline
        time.sleep(0.1)
