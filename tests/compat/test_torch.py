"""Horovod's PyTorch API against closed forms and plain PyTorch."""

import json
import os
import sys
import time

import pytest
import torch

import instep.compat.horovod.torch as hvd
from instep import InputError
from instep._ranks.launch import Ranks
from instep._ranks.world import join
from instep.compat.horovod._adasum import adasum_weights
from tests.compat.torch_checks import adasum, check_all
from tests.launch.cluster import two_hosts
from tests.launch.processes import Job

PRELOAD = ["torch._dynamo", "tests.compat.torch_checks"]
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")


def test_one_rank_needs_no_launcher():
    with join():
        assert check_all() == (15, 0, 1, 0, 1)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_loaders_worker_cannot_use_collectives_and_the_rank_still_can():
    with join():
        hvd.init()
        loader = torch.utils.data.DataLoader(
            [torch.ones(1)], num_workers=1, collate_fn=hvd.grouped_allreduce, multiprocessing_context="fork"
        )
        with pytest.raises(InputError, match="forked from a rank"):
            list(loader)
        assert hvd.allreduce(torch.ones(1)).item() == 1
        hvd.shutdown()


@pytest.mark.slow
def test_every_rank_gets_the_answer_of_one_process(tmp_path):
    with Ranks(2, preload=PRELOAD) as ranks:
        assert ranks.run(check_all, folder=tmp_path) == [(15, 0, 2, 0, 1), (15, 1, 2, 0, 1)]


@pytest.mark.slow
def test_so_do_three_ranks_on_two_hosts(tmp_path):
    script = """
import sys
from instep._ranks.launch import Ranks
from tests.compat.torch_checks import check_all
with Ranks(3, preload=sys.argv[2:], hosts="alpha:2,beta:1", remote_shell=sys.argv[1]) as ranks:
    print(ranks.run(check_all, folder="job"))
"""
    with two_hosts(tmp_path) as cluster:
        command = [*cluster.on("alpha"), sys.executable, "-c", script, cluster.remote_shell, *PRELOAD]
        printed = Job(command, tmp_path, PYTHONPATH=os.pathsep.join(sys.path)).finish().stdout
    assert printed == "[(15, 0, 2, 0, 2), (15, 1, 2, 0, 1), (15, 0, 1, 1, 2)]\n"


@pytest.mark.parametrize("ranks", [1, 2, 4, 5, 7, 8])
def test_adasum_from_the_gram_matrix_is_adasum_pair_by_pair(ranks):
    rows = 1 + torch.randn(ranks, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(ranks))
    torch.testing.assert_close(adasum_weights((rows @ rows.T)[None])[0] @ rows, adasum(rows))


def test_adasum_ignores_a_rank_with_no_update():
    assert adasum_weights(torch.tensor([[[0.0, 0.0], [0.0, 4.0]]])).tolist() == [[1, 1]]


def sgd(*parameters):
    return torch.optim.SGD(parameters or [torch.ones(2)], 0.1)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: hvd.allreduce(1.5), "takes tensors, and was given float"),
        (lambda x: hvd.allreduce(x.to_sparse()), "sparse_allreduce_async"),
        (lambda x: hvd.allreduce(x, average=True, op=hvd.Sum), "Both op and average"),
        (lambda x: hvd.allreduce(x, op="sum"), "Choose from hvd.Average"),
        (lambda x: hvd.allreduce(x.int(), op=hvd.Adasum), "no Adasum of int32"),
        (lambda x: hvd.allreduce(x, process_set=hvd.ProcessSet([0])), "add_process_set"),
        (lambda x: hvd.broadcast(x, 1), "root_rank is 1"),
        (lambda x: hvd.alltoall(x, [2]), r"float32\[3\] to 1 ranks in splits of \[2\]"),
        (lambda x: hvd.alltoall(x, [3.0]), "a whole number of rows"),
        (lambda x: hvd.reducescatter(x, op=hvd.Max), "Average or Sum"),
        (lambda x: hvd.synchronize(x), "not a handle"),
        (lambda x: hvd.add_process_set([0, 1]), "from 0 to 0"),
        (lambda x: hvd.add_process_set([0]), "already a process set"),
        (lambda x: hvd.ProcessSet(object()), "MPI communicators"),
        (lambda x: hvd.broadcast_parameters(torch.nn.ReLU(), 0), "state_dict"),
        (lambda x: hvd.DistributedOptimizer(hvd.DistributedOptimizer(sgd())), "once"),
        (lambda x: hvd.DistributedOptimizer(sgd(x), [x]), "pairs"),
        (lambda x: hvd.DistributedOptimizer(sgd(x), [("a", x), ("a", x)]), "twice: a"),
        (lambda x: hvd.DistributedOptimizer(sgd(), [("a", x)]), r"lacks .* \[2\]"),
        (lambda x: hvd.DistributedOptimizer(sgd(), backward_passes_per_step=0), "whole number"),
        (lambda x: hvd.DistributedOptimizer(sgd(), op=hvd.Sum, gradient_predivide_factor=2), "only with"),
        (lambda x: (hvd.shutdown(), hvd.rank()), r"call hvd.init\(\)"),
        (lambda x: (hvd.shutdown(), hvd.init(comm=[1])), "Use a ProcessSet"),
    ],
)
def test_a_wrong_call_says_what_to_do(call, words):
    with join():
        hvd.init()
        with pytest.raises(InputError, match=words):
            call(torch.ones(3))


def test_what_is_not_supported_names_its_replacement():
    with pytest.raises(AttributeError, match=r"horovod.torch.broadcast_object_fn.*Use broadcast_object"):
        hvd.broadcast_object_fn  # noqa: B018


@pytest.mark.parametrize("profiled", [False, True])
def test_a_timeline_holds_what_came_between_start_and_stop(profiled, tmp_path):
    def phases(path):
        names = {event["name"] for event in json.loads(path.read_bytes())["traceEvents"]}
        return names & {"compute", "evaluate"}

    with join() as world:
        hvd.init()
        if profiled:
            world.start_trace(tmp_path / "profile")
        for name, end in (("compute", hvd.stop_timeline), ("evaluate", hvd.shutdown)):
            hvd.start_timeline(tmp_path / f"{name}.json")
            with world.phase(name):
                time.sleep(0.001)
            end()
    assert phases(tmp_path / "compute.json") == {"compute"}
    assert phases(tmp_path / "evaluate.json") == {"evaluate", *["compute"] * profiled}
    assert [phases(path) for path in tmp_path.rglob("rank-*")] == [{"compute", "evaluate"}] * profiled
