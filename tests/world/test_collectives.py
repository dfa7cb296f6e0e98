"""Every collective against NumPy, on real ranks."""

import time

import numpy as np
import pytest

import instep
from instep._ranks.accounting import meters
from instep._ranks.launch import Ranks
from instep._ranks.world import devices, join
from tests.launch.processes import lag

ORACLES = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max, "product": np.prod}
DTYPES = ["bool", "uint8", "int16", "int32", "int64", "uint32", "float16", "float32", "float64", ">f4"]


def sample(rank, shape, dtype):
    return np.asarray(np.random.default_rng(rank).integers(0, 4, shape)).astype(dtype)


def check_collectives(backend):
    """Also run under every other launcher, and across hosts."""
    import torch

    world = instep.init(backend=backend)
    rank, ranks, last = world.rank, range(world.size), world.size - 1
    for dtype in DTYPES:
        for shape in [(), (0,), (2, 3)]:
            everyone = np.stack([sample(r, shape, dtype) for r in ranks])
            own = sample(rank, shape, dtype)
            for op, oracle in ORACLES.items():
                result = world.allreduce(own, op=op)
                assert isinstance(result, np.ndarray) and result.shape == shape
                np.testing.assert_allclose(result, oracle(everyone.astype(float), axis=0), rtol=1e-3)
            np.testing.assert_array_equal(world.broadcast(own, root=last), everyone[last])
            np.testing.assert_array_equal(own, everyone[rank])

    for length in (1, 300_001, 40_001):
        terms = [np.random.default_rng(r).standard_normal(length, np.float32) for r in ranks]
        tensor = torch.tensor(terms[rank], requires_grad=True)
        assert world.allreduce_(tensor) is tensor
        np.testing.assert_allclose(tensor.detach(), np.sum(terms, axis=0, dtype=float), atol=1e-5)
        assert len(set(world.gather_values(tensor.detach().numpy().tobytes().hex()[-4000:]))) == 1

    strided = torch.arange(6.0).reshape(2, 3).T.bfloat16()
    assert torch.equal(world.allreduce(strided), strided * world.size)
    assert world.allreduce(2**60 // world.size + 1) == (2**60 // world.size + 1) * world.size
    assert world.allreduce(1 + 2j) == (1 + 2j) * world.size
    assert type(world.allreduce(0.5)) is float and type(world.allreduce(np.float32(1))) is np.float32
    assert world.allgather(rank).tolist() == list(ranks)
    uneven = world.allgather(torch.full((rank, 2), rank))
    assert uneven.tolist() == [[r, r] for r in ranks for _ in range(r)]
    assert world.allgather(np.zeros((0, 3))).shape == (0, 3)
    assert world.gather_values({"é": [None] * rank}) == [{"é": [None] * r} for r in ranks]
    world.agree({"lr": 0.1, "shape": (2, 3)})
    return world.backend


@pytest.fixture(scope="module")
def three():
    with Ranks(3, preload=["torch", "numpy.testing", __name__]) as ranks:
        yield ranks


def test_collectives_on_three_ranks(three, tmp_path):
    assert three.run(check_collectives, "auto", folder=tmp_path) == ["gloo"] * 3


@pytest.mark.slow
def test_collectives_on_two_ranks():
    assert instep.launch(check_collectives, 2, args=["gloo"]) == ["gloo"] * 2


def test_collectives_alone():
    with join():
        check_collectives("auto")


def arrive_in_turn():
    world, times = instep.init(), []
    for late in range(world.size):
        time.sleep(0.1 * (world.rank == late))
        entered = time.monotonic()
        world.barrier()
        times.append((entered, time.monotonic()))
    return times


def test_nobody_leaves_a_barrier_before_all_have_entered(three, tmp_path):
    times = np.array(three.run(arrive_in_turn, folder=tmp_path))
    assert (times[..., 0].max(axis=0) <= times[..., 1].min(axis=0)).all()


def differ():
    world = instep.init()
    world.agree({"seed": 0, "lr": 0.2 if world.rank == 1 else 0.1, **({"exact": True} if world.rank else {})})


def test_ranks_are_told_which_settings_differ(three, tmp_path):
    with pytest.raises(instep.InputError) as caught:
        three.run(differ, folder=tmp_path)
    assert "lr is 0.1 on ranks 0 and 2, 0.2 on rank 1" in str(caught.value)
    assert "exact is not set on rank 0, true on ranks 1 and 2" in str(caught.value)
    assert "seed" not in str(caught.value)


def be_late(where, folder):
    import os

    if where == "startup":
        lag(folder, int(os.environ["RANK"]), 3, late=1, seconds=1.0)
    world = instep.init()
    earlier = world.account()["seconds"]["wait"] * (where == "read")
    with world.phase("read"):
        if where == "read":
            lag(folder, world.rank, 3, late=1, seconds=1.0)
    world.allreduce(np.ones(1000))
    account = world.account()
    return account | {"waited": account["seconds"]["wait"] - earlier}


@pytest.mark.parametrize("where", ["startup", "read"])
def test_waiting_is_kept_apart_from_moving_bytes(three, tmp_path, where):
    prompt, late, _ = three.run(be_late, where, tmp_path, folder=tmp_path)
    assert late["seconds"][where] >= 1.0
    assert prompt["waited"] > max(0.5, late["waited"], prompt["seconds"]["communicate"])
    assert sum(prompt["seconds"].values()) == pytest.approx(prompt["wall_seconds"])
    assert prompt["bytes_moved"] == 8000


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda w: w.allreduce("text"), "gather_values"),
        (lambda w: w.allreduce([[1], [1, 2]]), "gather_values"),
        (lambda w: w.allreduce(1, op="avg"), "no reduction 'avg'"),
        (lambda w: w.allreduce(1j, op="max"), "complex"),
        (lambda w: w.allreduce_(np.ones((4, 4)).T[:2]), "contiguous"),
        (lambda w: w.allreduce_(np.ones(4, int), op="mean"), "in place"),
        (lambda w: w.allreduce_(3.0), "in place"),
        (lambda w: w.broadcast(1, root=1), "ranks run from 0 to 0"),
        (lambda w: w.gather_values(object()), "cannot be sent"),
    ],
)
def test_bad_arguments(call, words):
    with join() as world, pytest.raises(instep.InputError, match=words):
        call(world)


def on_own_gpu():
    import torch

    world = instep.init(device="cuda")
    total = world.allreduce(torch.ones(3, device=world.device))
    return world.device, world.backend, total.device.type, total.tolist()


@pytest.mark.gpu
def test_each_rank_gets_its_own_gpu_where_there_are_enough():
    import torch

    count = torch.cuda.device_count()
    expected = [
        (f"cuda:{rank % count}", "nccl" if count > 1 else "gloo", "cuda", [2, 2, 2]) for rank in (0, 1)
    ]
    assert instep.launch(on_own_gpu, 2) == expected


def lose_a_gpu():
    import torch

    world = instep.init()
    world.allreduce_(values := torch.ones(4, device=world.device))
    if world.rank == 1:
        raise ValueError("no such label")
    world.allreduce_(values)


@pytest.mark.gpu
def test_a_failure_ends_a_collective_that_waits_on_a_gpu():
    with pytest.raises(instep.RankError, match="no such label"):
        instep.launch(lose_a_gpu, 2, device="cuda")


def one_more_batch_on_a_gpu():
    import torch
    import torch.distributed as dist

    world = instep.init()
    dist.init_process_group(world.backend)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(world.device))
    for _ in range(3 + world.rank):
        model(torch.ones(2, 4, device=world.device)).sum().backward()
    dist.barrier()
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_ddp_on_gpus_is_watched():
    with pytest.raises(instep.RankError, match=r'rank 1: "all_reduce".* in one_more_batch_on_a_gpu'):
        instep.launch(one_more_batch_on_a_gpu, 2, device="cuda")


@pytest.mark.gpu
def test_a_gpus_energy_is_read():
    pytest.importorskip("pynvml")
    assert meters.gpu_joules("cuda:0") > 0


def test_gpus_are_told_apart_where_torch_gives_no_uuid(monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: object())
    identifiers = set()
    for host, visible in [("a", "0"), ("a", "1,0"), ("b", "0"), ("a", "GPU-5e"), ("a", "")]:
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        identifiers.add(devices.gpu_identifier("cuda:0"))
    assert identifiers == {b"a 0", b"a 1", b"b 0", b"GPU-5e"}
