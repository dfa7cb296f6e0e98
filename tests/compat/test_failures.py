"""Ranks that do not issue the same operations end with the watchdog's message."""

import ctypes
import re
import time

import pytest
import torch

import instep
import instep.compat.horovod.torch as hvd
from instep import InputError, RankError
from instep._ranks.launch import Ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks():
    with Ranks(3, preload=["torch._dynamo", __name__], stall_timeout=120) as team:
        yield team


def job(fault):
    hvd.init()
    pair = hvd.add_process_set([0, 1])
    return fault(hvd.rank(), torch.ones(3), pair)


def impatient():
    instep.init(stall_timeout=2)


def other_shape(rank, x, pair):
    hvd.allreduce(x[: 2 if rank == 1 else 3], name="loss")


def other_kind(rank, x, pair):
    hvd.broadcast(x, 0) if rank == 1 else hvd.allreduce(x)


def other_name(rank, x, pair):
    hvd.allreduce(x, name="accuracy" if rank == 1 else "loss")


def asleep(rank, x, pair):
    impatient()
    time.sleep(600) if rank == 1 else hvd.allreduce(x, name="loss")


def frozen_while_others_poll(rank, x, pair):
    impatient()
    if rank == 1:
        ctypes.PyDLL(None).sleep(600)
    handle = hvd.allreduce_async(x, name="loss")
    while not hvd.poll(handle):
        time.sleep(0.01)


def asleep_in_a_set(rank, x, pair):
    impatient()
    time.sleep(600) if rank else hvd.allreduce(x, name="loss", process_set=pair)


def fewer_batches(rank, x, pair):
    model = torch.nn.Linear(3, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    for _ in range(2 if rank == 1 else 3):
        model(x).backward()
        optimizer.step()


FAULTS = {
    other_shape: (
        "mismatch",
        r'rank 1: "loss", allreduce \(Average\) of float32\[2\].*at test_failures.py:\d+ in other_shape',
    ),
    other_kind: ("mismatch", r'rank 1: "unnamed 0", broadcast from rank 0'),
    other_name: (
        "mismatch",
        r'ranks 0 and 2: "loss".*rank 1: "accuracy".*at test_failures.py:\d+ in other_name',
    ),
    asleep: ("busy", r'has not reached "loss" after 2 s. Ranks 0 and 2 are waiting.*in asleep'),
    frozen_while_others_poll: ("frozen", r'has not reached "loss".*holds the GIL'),
    asleep_in_a_set: ("busy", r'has not reached "loss" after 2 s. Rank 0 is waiting'),
    fewer_batches: (
        "exited",
        r'exited while rank [02] waits in "gradients, bucket 0".*uneven numbers of batches',
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_message_names_the_rank_and_the_operation(fault, ranks, tmp_path):
    with pytest.raises(RankError) as raised:
        ranks.run(job, fault, folder=tmp_path)
    cause, words = FAULTS[fault]
    assert re.search(words, str(raised.value), re.DOTALL), str(raised.value)
    assert (raised.value.failure["cause"], raised.value.failure["ranks"]) == (cause, [1])


def test_a_broadcast_cannot_go_on_without_a_rank(ranks, tmp_path):
    def early_join(rank, x, pair):
        hvd.join() if rank == 1 else hvd.broadcast(x, 0, "weights")

    with pytest.raises(InputError, match=r'"weights", broadcast .* rank 1 had called join'):
        ranks.run(job, early_join, folder=tmp_path)


def test_slow_work_and_a_leftover_operation_are_no_failure(ranks, tmp_path):
    def slow(rank, x, pair):
        impatient()
        for _ in range(40 * (rank == 1)):
            time.sleep(0.1)
            instep.init().beat()
        last = hvd.join()
        if rank == 0:
            hvd.allreduce_async(x, name="never waited for")
        hvd.shutdown()
        return last

    assert ranks.run(job, slow, folder=tmp_path) == [1, 1, 1]
