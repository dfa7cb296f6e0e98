"""What each rank of a job checks. It can draw every rank's values, so it works out the answer alone."""

import copy
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import instep
import instep.compat.horovod.torch as hvd
from instep import InputError


def everyone(*shape, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(hvd.size(), *shape, generator=generator, dtype=torch.float64).to(dtype)


def adasum(rows):
    """The definition, pair by pair."""
    if len(rows) == 1:
        return rows[0]
    half = 1 << (len(rows) - 1).bit_length() - 1
    a, b = adasum(rows[:half]), adasum(rows[half:])
    return (1 - (a * b).sum() / (2 * (a * a).sum())) * a + (1 - (a * b).sum() / (2 * (b * b).sum())) * b


def check_reductions(rank, size):
    oracles = {hvd.Sum: torch.sum, hvd.Min: torch.amin, hvd.Max: torch.amax, hvd.Product: torch.prod}
    for dtype in "uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split():  # noqa: SIM905
        for shape in [(), (0,), (2, 3)]:
            values = (everyone(*shape).abs() * 2).round().to(getattr(torch, dtype))
            for op, oracle in oracles.items():
                assert_close(hvd.allreduce(values[rank], op=op), oracle(values, 0).to(values.dtype))
            assert_close(hvd.allreduce(values[rank]), (values.double().sum(0) / size).to(values.dtype))
            assert_close(hvd.broadcast(values[rank], size - 1), values[-1])
    values = everyone(4, 3)
    own, total = values[rank], values.sum(0)
    assert_close(hvd.allreduce(own.T, average=False), total.T)
    assert_close(hvd.allreduce(own * 1j), total * 1j / size)
    assert_close(hvd.allreduce(own, prescale_factor=2, postscale_factor=3), 6 * total / size)
    halved = hvd.allreduce(own, compression=hvd.Compression.fp16)
    assert_close(halved, total / size, atol=3e-3, rtol=0)
    assert torch.equal(halved, halved.half().double())
    assert hvd.allreduce(torch.tensor(-(2**60) - 1)).item() == -(2**60) - 1
    assert hvd.allreduce(torch.tensor(2**31, dtype=torch.uint32)).item() == 2**31
    assert_close(hvd.allreduce(own, op=hvd.Adasum), adasum(values))
    assert_close(hvd.allreduce(total, op=hvd.Adasum), total)
    assert_close(hvd.allreduce(torch.eye(size + 1)[rank], op=hvd.Adasum), torch.eye(size + 1)[:size].sum(0))
    assert_close(hvd.grouped_allreduce(list(own), op=hvd.Adasum), [adasum(values[:, i]) for i in range(4)])
    mixed = [own.clone().T, torch.tensor([rank]), own[0].float()]
    assert all(a is b for a, b in zip(hvd.grouped_allreduce_(mixed, op=hvd.Sum), mixed, strict=True))
    assert_close(mixed, [total.T, torch.tensor([sum(range(size))]), total[0].float()])
    with torch.inference_mode():
        handle = hvd.allreduce_async_(own.clone(), op=hvd.Sum)
    while not hvd.poll(handle):
        time.sleep(0.001)
    assert_close(hvd.synchronize(handle), total)
    assert_close(values, everyone(4, 3))


def check_packing(rank, size):
    """Rows share their memory and its layouts, up to a size. No result may depend on an earlier row."""
    for seed, shapes in enumerate([[(2, 3), (0, 2), ()], [(3, 2), (0,), (1,)], [(300_000,)] * 2] * 2):
        values = [everyone(*shape, seed=seed) for shape in shapes]
        for dtype in (torch.float64, torch.float32):
            own = [each[rank].to(dtype, copy=True) for each in values]
            assert_close(hvd.grouped_allreduce_(own), [each.to(dtype).mean(0) for each in values])
    own = [torch.full((3,), float(rank), requires_grad=True) for _ in range(4)]
    squares = sum(each.square().sum() for each in own)
    hvd.grouped_allreduce_(own[:2], op=hvd.Sum)
    for handle in [hvd.allreduce_async_(own[2], op=hvd.Sum), hvd.allreduce_async_(own[3], op=hvd.Max)]:
        hvd.synchronize(handle)
    squares.backward()  # As with Horovod, autograd has not seen the change.
    assert [each.grad[0].item() for each in own] == [size * (size - 1)] * 3 + [2 * (size - 1)]


def check_movements(rank, size):
    rows = [torch.full((r, 2), r) for r in range(size)]
    assert_close(hvd.allgather(rows[rank]), torch.cat(rows))
    assert hvd.allgather(torch.tensor(rank > 0)).tolist() == [r > 0 for r in range(size)]
    assert hvd.alltoall(torch.arange(size) + 10 * rank).tolist() == [rank + 10 * r for r in range(size)]
    received, counts = hvd.alltoall(torch.cat(rows) + 10 * rank, list(range(size)))
    assert_close(received, torch.cat([rows[rank] + 10 * r for r in range(size)]))
    assert counts.tolist() == [rank] * size
    values = everyone(size + 1, 2)
    own_rows = slice(0, 2) if rank == 0 else slice(rank + 1, rank + 2)
    assert_close(hvd.synchronize(hvd.reducescatter_async(values[rank])), values.mean(0)[own_rows])
    assert hvd.broadcast_object((lambda: rank) if rank == size - 1 else None, size - 1)() == size - 1
    assert hvd.allgather_object("x" * rank) == ["x" * r for r in range(size)]
    sparse = hvd.sparse_allreduce_async(values[rank].relu().to_sparse(), "sparse", hvd.Average)()
    assert_close(sparse.to_dense(), values.relu().mean(0))
    hvd.barrier()


def check_any_order(rank, size):
    values = everyone(60, 5)
    for seed in range(3):
        order = torch.randperm(60, generator=torch.Generator().manual_seed(seed * size + rank)).tolist()
        calls = [hvd.allreduce_async, hvd.allgather_async, lambda x, name: hvd.broadcast_async(x, 0, name)]
        handles = {i: calls[i % 3](values[rank, i], name=f"value {i}") for i in order}
        assert instep.init().allreduce(1) == size  # instep's own collectives may come in between.
        for i, handle in handles.items():
            expected = [values[:, i].mean(0), values[:, i].flatten(), values[0, i]][i % 3]
            assert_close(hvd.synchronize(handle), expected)
    for _ in range(2):  # A name is free again once it has been waited for.
        first = hvd.allreduce_async(values[rank, 0], name="one name")
        for again in (hvd.allreduce_async, hvd.allgather):
            with pytest.raises(ValueError, match='"one name" is still outstanding'):
                again(values[rank, 1], name="one name")
        assert_close(hvd.synchronize(first), values[:, 0].mean(0))


def check_background(rank, size):
    """What rank 0 neither waits for nor polls must run, both during a spell of small reductions and after."""
    for pause, length in [(0, 1), (0, 1), (0, 100_000), (0, 1), (0.05, 1)]:
        time.sleep(pause)
        handle = hvd.allreduce_async_(torch.ones(length), op=hvd.Sum)
        if rank:
            hvd.synchronize(handle)
        instep.init().barrier()
        assert hvd.synchronize(handle).sum() == size * length


def check_the_job_goes_on_after_a_mismatch(rank, size):
    odd, x = rank == 1, torch.ones(size, 2)
    faults = [
        lambda: hvd.allreduce(x.view(-1) if odd else x),
        lambda: hvd.allreduce(x, op=hvd.Max if odd else hvd.Sum),
        lambda: hvd.allgather(x[:, odd:]),
        lambda: hvd.broadcast(x, int(odd)),
        lambda: hvd.alltoall(x.int() if odd else x),
        lambda: hvd.reducescatter(x) if odd else hvd.allreduce(x),
    ]
    for fault in faults if size > 1 else []:
        before = hvd.allreduce_async(x, op=hvd.Sum)
        with pytest.raises(hvd.HorovodInternalError, match=r"The ranks differ in .*; .* on rank 1"):
            fault()
        assert_close([hvd.synchronize(before), hvd.allreduce(x, op=hvd.Sum)], [size * x] * 2)
    if size > 1:
        model = nn.Linear(2, 1 + odd)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
        model(x).sum().backward()
        with pytest.raises(hvd.HorovodInternalError, match="bucket 0"):
            optimizer.step()
        optimizer.zero_grad()


def check_gradients(rank, size):
    """Against autograd on the sum of all ranks' losses. Horovod's rules differ from that by a factor."""
    cases = [
        (hvd.allreduce, lambda x, r: x.mean(0), 1),
        (lambda x: hvd.grouped_allreduce([x, x**2], op=hvd.Sum)[1], lambda x, r: (x**2).sum(0), 1),
        (
            lambda x: hvd.allgather(x[:rank]),
            lambda x, r: torch.cat([x[q, :q] for q in range(size)]),
            1 / size,
        ),
        (lambda x: hvd.broadcast(x, size - 1), lambda x, r: x[-1], 1 / size),
        (hvd.alltoall, lambda x, r: x[:, r], 1),
        (hvd.reducescatter, lambda x, r: x.mean(0)[r : r + 1], size),
    ]
    for collective, oracle, factor in cases:
        values = everyone(size, 2).requires_grad_()
        sum(((r + 1) * oracle(values, r)).sin().sum() for r in range(size)).backward()
        own = values[rank].detach().requires_grad_()
        ((rank + 1) * collective(own)).sin().sum().backward()
        assert_close(own.grad, factor * values.grad[rank])


def check_process_sets(rank, size):
    if size < 3:
        return
    ends, low = hvd.add_process_set([0, size - 1]), hvd.add_process_set(hvd.ProcessSet([0, 1]))
    own = torch.tensor([float(rank)])
    mine = [each for each in (ends, low) if each.included()]
    handles = [hvd.allreduce_async(own, op=hvd.Sum, name="sum", process_set=each) for each in mine]
    assert hvd.allreduce(own, op=hvd.Sum, name="sum").item() == sum(range(size))
    assert [hvd.synchronize(handle).item() for handle in handles] == [sum(each.ranks) for each in mine]
    if ends.included():
        assert (ends.rank(), ends.size()) == (bool(rank), 2)
        assert hvd.broadcast(own, size - 1, process_set=ends).item() == size - 1
        assert hvd.allgather_object(rank, process_set=ends) == ends.ranks
    else:
        with pytest.raises(InputError, match=f"Rank {rank} is not in"):
            hvd.allreduce(own, process_set=ends)
    assert hvd.remove_process_set(ends) and not hvd.remove_process_set(ends) and ends.size() is None


def check_join(rank, size):
    for step in range(rank + 1):
        left = range(step, size)
        assert hvd.allreduce(torch.tensor(rank + 1.0)).item() == pytest.approx(
            sum(r + 1 for r in left) / size
        )
        assert hvd.allreduce(torch.tensor(rank + 1), op=hvd.Min).item() == step + 1
        for needs_all in (hvd.allgather, lambda x: hvd.broadcast(x, size - 1)) if step else ():
            with pytest.raises(hvd.HorovodInternalError, match=r"but rank.* 0.* had called join"):
                needs_all(torch.ones(1))
    assert hvd.join() == size - 1
    assert hvd.allreduce(torch.tensor(1), op=hvd.Sum).item() == size


def network(seed=0, width=4):
    torch.manual_seed(seed)
    layers = nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    return nn.Sequential(*layers).double()


def loss_of(model, batch):
    return (model(batch) - batch[..., :1]).square().mean()


def check_training(rank, size):
    """Two passes a step, clipping and a schedule, against one process with the whole batch."""
    model, alone = network(rank, width=400), network(0, width=400)  # Wide enough for several buckets.
    plain, reference = (torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, alone))
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, lambda n: 0.5**n) for each in (plain, reference)]
    optimizer = hvd.DistributedOptimizer(
        plain, model.named_parameters(), backward_passes_per_step=2, gradient_predivide_factor=2
    )
    assert isinstance(optimizer, torch.optim.SGD) and type(copy.deepcopy(optimizer)) is torch.optim.SGD
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    for step in range(3):
        optimizer.zero_grad(set_to_none=step != 1)
        reference.zero_grad()
        for each in range(2):
            batch = everyone(5, 3, seed=2 * step + each)
            loss_of(model, batch[rank]).backward()
            loss_of(alone, batch).backward()
        deadline = time.monotonic() + 60  # The gradients are reduced with no call after backward.
        while not torch.allclose(model[2].weight.grad, alone[2].weight.grad):
            assert time.monotonic() < deadline
            time.sleep(0.001)
        optimizer.synchronize()
        for each in (model, alone):
            nn.utils.clip_grad_norm_(each.parameters(), 0.5)
        with optimizer.skip_synchronize():
            optimizer.step()
        reference.step()
        for schedule in schedules:
            schedule.step()
    assert_close(model.state_dict(), alone.state_dict())


def check_uneven_training(rank, size):
    """Ranks use different layers and numbers of steps, and a layer is unfrozen on the way."""

    def loss(model, r, step):
        rows = model["table"](torch.tensor([r, step]))
        return model["heads"][r](rows).square().mean() + model["late"](rows).sum()

    torch.manual_seed(0)
    heads = nn.ModuleList(nn.Linear(3, 2) for _ in range(size))
    model = nn.ModuleDict({"table": nn.Embedding(6, 3, sparse=True), "heads": heads, "late": nn.Linear(3, 1)})
    model["late"].requires_grad_(False)
    alone = copy.deepcopy(model)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    reference = torch.optim.SGD(alone.parameters(), 0.1)
    for step in range(size + 1):
        active = range(max(step - 1, 0), size)
        reference.zero_grad()
        (sum(loss(alone, r, step) for r in active) / size).backward()
        reference.step()
        if rank in active:
            optimizer.zero_grad()
            loss(model, rank, step).backward()
            optimizer.step()
        for each in (model, alone):
            each["late"].requires_grad_(True)
    hvd.join()
    hvd.broadcast_parameters(model.state_dict(), size - 1)
    assert_close(model.state_dict(), alone.state_dict())


def check_other_optimizers(rank, size):
    batch, model, start = everyone(5, 3), network(), network()
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), op=hvd.Adasum)
    loss_of(model, batch[rank]).backward()
    optimizer.step()
    gradients = zip(
        *(torch.autograd.grad(loss_of(start, own), start.parameters()) for own in batch), strict=True
    )
    expected = [
        first + adasum(-0.1 * torch.stack(each))
        for first, each in zip(start.parameters(), gradients, strict=True)
    ]
    assert_close(list(model.parameters()), expected)

    model, alone = network(), network()
    searches = [
        torch.optim.LBFGS(m.parameters(), max_iter=3, line_search_fn="strong_wolfe") for m in (model, alone)
    ]
    for m, search, data in (
        (model, hvd.DistributedOptimizer(searches[0]), batch[rank]),
        (alone, searches[1], batch),
    ):

        def closure(m=m, search=search, data=data):
            search.zero_grad()
            (loss := loss_of(m, data)).backward()
            return loss

        search.step(closure)
    assert_close(model.state_dict(), alone.state_dict())

    # Only the root has resumed from a checkpoint.
    resumed, fresh = torch.optim.AdamW(alone.parameters(), 0.02), torch.optim.AdamW(start.parameters(), 0.5)
    resumed.step()
    optimizer = resumed if rank == 0 else fresh
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert_close(optimizer.state_dict()["state"], resumed.state_dict()["state"])
    assert optimizer.param_groups[0]["lr"] == 0.02
    assert_close(start.state_dict(), network().state_dict())


def check_sparse_adam(rank, size):
    for sparse_as_dense in (False, True):
        torch.manual_seed(0)
        alone = copy.deepcopy(model := nn.Embedding(6, 3, sparse=True))
        plain, reference = (torch.optim.SparseAdam(list(m.parameters()), 0.1) for m in (model, alone))
        optimizer = hvd.DistributedOptimizer(plain, sparse_as_dense=sparse_as_dense)
        for step in range(2):
            for m, each, rows in ((model, optimizer, [rank]), (alone, reference, range(size))):
                each.zero_grad()
                m(step + torch.tensor(rows)).square().mean().backward()
                each.step()
        assert_close(model.weight, alone.weight)

    model = nn.Sequential(nn.Embedding(6, 3, sparse=True), nn.Linear(3, 1))
    hvd.broadcast_optimizer_state(torch.optim.SGD(model.parameters(), 0.1), 0, model)
    assert [(p.grad.is_sparse, bool(p.grad.to_dense().any())) for p in model.parameters()] == [
        (True, False),
        (False, False),
        (False, False),
    ]


def check_batch_norm(rank, size):
    lengths = [0, 2, 3, 4][:size] if size > 2 else [2, 3][:size]
    images = (1e4 + everyone(4, 2, 3).flatten(0, 1)[: sum(lengths)]).requires_grad_()
    own = images.detach().split(lengths)[rank].clone().requires_grad_()
    synced, whole = hvd.SyncBatchNorm(2).double(), nn.BatchNorm1d(2).double()
    output, expected = synced(own), whole(images)
    for each in (output, expected):
        each.exp().sum().backward()
    assert_close(output, expected.split(lengths)[rank])
    assert_close(own.grad, images.grad.split(lengths)[rank])
    assert_close(hvd.allreduce(synced.weight.grad, op=hvd.Sum), whole.weight.grad)
    assert_close(synced.state_dict(), whole.state_dict())
    assert_close(synced.eval()(images), whole.eval()(images))


def check_misuse_of_optimizer(rank, size):
    model = network()
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    loss_of(model, everyone(2, 3)).backward()
    if size > 1:
        with pytest.raises(InputError, match="between backward"):
            optimizer.zero_grad()
        with pytest.raises(InputError, match="Raise backward_passes_per_step"):
            loss_of(model, everyone(2, 3)).backward()
    optimizer.synchronize()
    with pytest.warns(UserWarning, match="skip_synchronize"):
        optimizer.step()


def check_all():
    hvd.init()
    checks = [
        check for name, check in globals().items() if name.startswith("check_") and check is not check_all
    ]
    for check in checks:
        check(hvd.rank(), hvd.size())
    unwaited = hvd.allreduce_async(torch.ones(1), op=hvd.Sum)
    hvd.shutdown()
    assert not hvd.is_initialized()
    hvd.init()
    assert hvd.synchronize(unwaited).item() == hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == hvd.size()
    assert (instep.init().account()["seconds"]["communicate"] > 0) == (hvd.size() > 1)
    return len(checks), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()
