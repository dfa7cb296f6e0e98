"""hvd.elastic: a job that loses a rank goes on from its last commit."""

import os
import signal

import pytest
import torch
from torch.testing import assert_close

import instep.compat.horovod.torch as hvd
from instep import InputError
from instep._ranks.launch import Ranks
from instep._ranks.world import join

ROWS = torch.randn(24, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def parts(seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def step(model, optimizer, scheduler, rows):
    optimizer.zero_grad()
    (model(ROWS[rows]) - ROWS[rows, :1]).square().mean().backward()
    optimizer.step()
    scheduler.step()


def job():
    """Batches of 6 in all. Of three ranks, the first dies in the seventh step, two after a commit."""
    hvd.init()
    model, optimizer, scheduler = parts(hvd.rank())
    optimizer, sampler = hvd.DistributedOptimizer(optimizer), hvd.elastic.ElasticSampler(ROWS)
    state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, sampler=sampler, epoch=0, seen=[])
    resets = []
    state.register_reset_callbacks([lambda: resets.append((hvd.size(), len(state.seen)))])

    @hvd.elastic.run
    def train(state):
        while state.epoch < 3:
            for number, rows in enumerate(torch.utils.data.BatchSampler(sampler, 6 // hvd.size(), False)):
                step(model, optimizer, scheduler, rows)
                sampler.record_batch(number, len(rows))
                state.seen.append(hvd.allgather(torch.tensor(rows)).tolist())
                if (len(state.seen), hvd.rank(), hvd.size()) == (7, 0, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
                if len(state.seen) % 5 == 0:
                    state.commit()
            state.epoch += 1
            sampler.set_epoch(state.epoch)

    train(state)
    return model.state_dict(), state.seen, resets


@pytest.mark.slow
def test_two_ranks_finish_what_three_began(tmp_path):
    with Ranks(3, preload=["torch._dynamo", __name__], min_ranks=2) as ranks:
        results = ranks.run(job, folder=tmp_path)
    weights, seen, resets = results[0]
    assert resets == [(2, 5)]
    assert torch.tensor(seen).view(3, 24).sort().values.tolist() == [list(range(24))] * 3
    alone = parts()
    for rows in seen:
        step(*alone, rows)
    assert_close([weights, results[1][0]], [alone[0].state_dict()] * 2)


def test_restore_undoes_all_since_the_commit_as_often_as_asked():
    with join():
        hvd.init()
        model, optimizer, scheduler = own = parts()
        state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, losses=[])
        alone = parts()
        for each in (own, alone):
            step(*each, [0, 1])
        state.commit()
        for _ in range(2):
            step(*own, [2])
            state.losses.append(1)
            state.restore()
        for each in (own, alone):
            step(*each, [3])
        assert_close(model.state_dict(), alone[0].state_dict())
        assert state.losses == []
        with pytest.raises(InputError, match="takes a State first, and was given Linear"):
            hvd.elastic.run(print)(model)


def test_a_state_of_the_users_own_comes_back_into_new_objects(tmp_path, monkeypatch):
    class Weights(hvd.elastic.State):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def save(self):
            self.kept = self.model.weight.detach().clone()

        def restore(self):
            self.model.weight.data.copy_(self.kept)

        def sync(self):
            pass

    monkeypatch.setenv("INSTEP_STATE_FOLDER", str(tmp_path))
    models = [parts(seed)[0] for seed in range(2)]
    for model in models:
        with join():
            hvd.init()
            hvd.elastic.run(lambda state: state.model.weight.data.add_(1))(Weights(model))
    assert_close(models[1].weight, parts()[0].weight + 2)
