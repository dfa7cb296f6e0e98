"""The watchdog over scripts that use torch.distributed and know nothing of instep."""

import ctypes
import inspect
import os
import re
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import instep
from instep._ranks.launch import Ranks
from instep._ranks.launch.ranks import call_watched
from tests.launch.processes import INSTEP, Job, lag

pytestmark = pytest.mark.slow

UNEVEN = """import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for _ in range(3 + dist.get_rank()):
    model(torch.ones(2, 4)).sum().backward()
dist.barrier()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    preload = ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", __name__]
    with Ranks(3, preload=preload, stall_timeout=2, threads=1) as ranks:

        def run(function, *args):
            folder = tmp_path_factory.mktemp("job")
            return ranks.run(call_watched, joined, (function, args, folder), {}, folder=folder)

        yield run


def joined(function, args, folder):
    lag(folder, int(os.environ["RANK"]), 3, late=0, seconds=0)
    if function is not never_arrives:
        dist.init_process_group("gloo")
    return function(int(os.environ["RANK"]), *args)


def fail(run, function, *args):
    with pytest.raises(instep.RankError) as caught:
        run(function, *args)
    return caught.value.failure


def at(function, text):
    """How a message names the line of `function` that has this text."""
    lines, first = inspect.getsourcelines(function)
    (number,) = (first + index for index, line in enumerate(lines) if text in line)
    return f"test_torch_distributed.py:{number} in {function.__name__}"


def test_plain_ddp_with_uneven_batches(tmp_path):
    (tmp_path / "train.py").write_text(UNEVEN)
    said = Job([*INSTEP, "run", "-n", 2, sys.executable, "train.py"], tmp_path).finish(3).stderr
    assert 'rank 0: "barrier" at train.py:6' in said
    assert 'rank 1: "all_reduce" of float32[5] at train.py:5' in said


def every_call(rank):
    """With all that may rightly differ between ranks."""
    pair, one = dist.new_group([0, 2]), torch.ones(2, 3)
    dist.all_reduce(one.view(-1) if rank else one)
    with torch.inference_mode():
        dist.broadcast(torch.ones(1), 1)
    dist.reduce(torch.ones(1), 2, dist.ReduceOp.MAX)
    dist.all_gather_object(objects := [None] * 3, "x" * rank)
    dist.gather(torch.ones(1), [torch.ones(1) for _ in range(3)] if rank == 0 else None)
    dist.scatter(torch.ones(1), [torch.ones(1)] * 3 if rank == 1 else None, src=1)
    dist.all_to_all_single(torch.ones(6), torch.ones(3 * rank + 3), [1, 2, 3], [rank + 1] * 3)
    if rank != 1:
        dist.all_reduce(torch.ones(4), group=pair, async_op=True).wait()
    if rank == 0:
        senders = {dist.recv(torch.ones(1)) for _ in range(2)}
        assert senders == {1, 2}
    else:
        dist.send(torch.ones(1), 0)
    dist.monitored_barrier()
    dist.destroy_process_group()
    store = dist.FileStore(os.environ["INSTEP_STATE_FOLDER"] + "/store")
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    compiled = torch.compile(lambda x: model(x * 2) + 1, backend="eager")
    with model.join():
        for _ in range(1 + rank):
            compiled(torch.ones(2)).sum().backward()
    dist.barrier()
    return one.sum().item(), objects


def test_a_sound_script_is_left_as_it_is(run):
    assert run(every_call) == [(18, ["", "x", "xx"])] * 3


def differ(rank, how):
    usual = {"tensor": torch.ones(100), "op": dist.ReduceOp.SUM}
    dist.all_reduce(**usual | (how if rank == 1 else {}))
    dist.barrier()


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"tensor": torch.ones(900)}, "(sum) of float32[900]"),  # gloo aborts.
        ({"tensor": torch.ones(100, dtype=torch.int32)}, "(sum) of int32[100]"),  # gloo adds nonsense.
        ({"op": dist.ReduceOp.MAX}, "(max) of float32[100]"),
    ],
)
def test_a_mismatch_is_named_whatever_gloo_makes_of_it(run, how, words):
    failure = fail(run, differ, how)
    assert (failure["cause"], failure["ranks"], failure["collective"]) == ("mismatch", [1], "all_reduce")
    assert f'rank 1: "all_reduce" {words} at {at(differ, "all_reduce")}' in failure["message"]
    assert 'ranks 0 and 2: "all_reduce" (sum) of float32[100]' in failure["message"]


def hold_up(rank, how):
    """Rank 0 waits for rank 1, which waits in another group for rank 2."""
    pair = dist.new_group([1, 2])
    if rank == 2 and how == "busy":
        while True:
            time.sleep(0.01)
    if rank == 2 and how == "frozen":
        ctypes.PyDLL(None).sleep(600)
    if rank == 2 and how == "stopped":
        os.kill(os.getpid(), signal.SIGSTOP)
    if rank == 2:
        os._exit(0)
    if rank:
        dist.broadcast(torch.ones(1), 2, pair)
    dist.barrier()


@pytest.mark.parametrize("cause", ["busy", "frozen", "stopped", "exited"])
def test_the_rank_that_all_wait_for_is_named(run, cause):
    failure = fail(run, hold_up, cause)
    assert (failure["kind"], failure["cause"], failure["ranks"]) == ("stall", cause, [2]), failure["message"]
    assert re.search(r"waiting at test_torch_distributed.py:\d+ in hold_up", failure["message"])
    assert cause == "exited" or re.search(r"Rank 2 is at \S+ in hold_up", failure["message"])


def never_arrives(rank):
    while rank == 1:
        pass
    dist.init_process_group("gloo")


def test_a_rank_that_spins_before_init_is_named(run):
    failure = fail(run, never_arrives)
    assert (failure["ranks"], failure["collective"]) == ([1], "init_process_group")
    assert f"Ranks 0 and 2 are waiting at {at(never_arrives, 'init_process')}" in failure["message"]


def all_receive(rank):
    dist.recv(torch.ones(1), (rank + 1) % 3)


def test_ranks_that_wait_for_each_other(run):
    failure = fail(run, all_receive)
    assert (failure["cause"], failure["ranks"]) == ("mismatch", [0, 1, 2])
    assert f'rank 2: "recv" at {at(all_receive, "recv(")} waits for rank 0' in failure["message"]


def one_more_batch(rank, then):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(99, 1))
    try:
        for _ in range(3 + (rank == 1)):
            model(torch.ones(2, 99)).sum().backward()
        if then:
            dist.all_reduce(torch.ones(then))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("then", [0, 1, 9000])
def test_what_ddp_sends_from_compiled_code_is_told_even_as_gloo_aborts(run, then):
    failure = fail(run, one_more_batch, then)
    backward = at(one_more_batch, "backward")
    if then:
        assert (failure["cause"], failure["ranks"]) == ("mismatch", [1]), failure["message"]
        assert f'rank 1: "all_reduce" of float32[100] at {backward}' in failure["message"]
    else:
        assert failure["cause"] == "exited" and 1 not in failure["ranks"], failure["message"]
        assert f"Rank 1 is waiting at {backward}" in failure["message"]


def without_the_flight_recorder(rank):
    dist.destroy_process_group()
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    store = dist.FileStore(os.environ["INSTEP_STATE_FOLDER"] + "/store")
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    one_more_batch(rank, 1)


def test_kernels_alone_see_ddp_too(run):
    """As on NCCL, and with an older torch."""
    message = fail(run, without_the_flight_recorder)["message"]
    assert f'rank 1: "all_reduce" (sum) of float32[100] at {at(one_more_batch, "backward")}' in message


def sharded(rank):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(torch.nn.Linear(6, 6))
    for _ in range(2):
        model(torch.ones(1, 6)).sum().backward()
    if rank == 0:
        model(torch.ones(1, 6))
    dist.barrier()


def test_a_sharded_model_that_one_rank_evaluates_alone(run):
    failure = fail(run, sharded)
    assert (failure["cause"], failure["ranks"]) == ("mismatch", [0])
    assert re.search(r'rank 0: "all_gather\w*" of float32\[42\] at \S+ in sharded', failure["message"])


def slow_but_working(rank):
    for _ in range(40 * (rank == 0)):
        time.sleep(0.1)
    dist.barrier()


def test_a_slow_rank_that_goes_on_is_left_alone(run):
    assert run(slow_but_working) == [None] * 3


def ends_alone(rank, deadlocks):
    dist.barrier()
    if rank == 1 and deadlocks:
        ctypes.PyDLL(None).sleep(600)
    elif rank == 1:
        time.sleep(7)


def test_a_rank_that_deadlocks_after_the_last_collective_is_named_and_one_that_waits_is_not(run):
    failure = fail(run, ends_alone, True)
    assert (failure["ranks"], failure["cause"]) == ([1], "frozen")
    assert run(ends_alone, False) == [None] * 3
