"""The torch learner's batch normalisation against plain PyTorch, with no Spark session."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from instep.spark._learners.feed import Slice
from instep.spark._learners.torch_learner import TorchLearner
from instep.spark._learners.torch_norms import Norms


class FrozenFirst(nn.Sequential):
    def train(self, mode=True):  # As many do, it returns nothing.
        super().train(mode)
        self[0].eval()


def learner_of(net):
    objects = dict.fromkeys(["loss_constructors", "loss_weights", "metrics", "callbacks"])
    objects |= {"model": net, "optimizer": torch.optim.SGD(net.parameters(), 0.1), "loss": nn.MSELoss()}
    settings = SimpleNamespace(labels=["y"], input_shapes=None, label_shapes=None, lr_scale=1, weight=None)
    world = SimpleNamespace(device="cpu", rank=0, size=1)
    learner = TorchLearner(objects, settings, world, SimpleNamespace(pooled=False), SimpleNamespace(steps=0))
    learner.prepare({})
    return learner


def step(learner, x):
    learner.backward([Slice([x.numpy()], [torch.zeros(len(x)).numpy()], None, len(x))], 1)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("kind", [nn.Sequential, FrozenFirst])
def test_statistics_and_gradients_are_those_of_a_plain_loop(kind, rows):
    net = kind(nn.BatchNorm2d(2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(18, 1))
    plain, x = copy.deepcopy(net), torch.randn(rows, 2, 3, 3) + 5
    learner = learner_of(net)
    step(learner, x)
    plain.train()
    plain(x).square().sum().backward()
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
    torch.testing.assert_close(net[0].weight.grad, plain[0].weight.grad, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(learner.finish().thaw()["model"].state_dict(), plain.state_dict())


def test_only_the_norm_with_one_value_a_channel_pauses_and_only_for_that_batch():
    net = nn.Sequential(nn.BatchNorm2d(2), nn.Flatten(), nn.BatchNorm1d(18), nn.Linear(18, 1))
    learner = learner_of(net)
    for rows, counts in ((1, [1, 0]), (3, [2, 1])):
        step(learner, torch.randn(rows, 2, 3, 3))
        assert [net[0].num_batches_tracked, net[2].num_batches_tracked] == counts
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in net.modules())


def test_ranks_average_each_norm_by_its_own_batches_and_leave_frozen_ones():
    def rank(mean, counts):
        net = FrozenFirst(*(nn.BatchNorm1d(1) for _ in counts))
        net.train()
        for norm, count in zip(net, counts, strict=True):
            norm.running_mean.fill_(mean)
            norm.num_batches_tracked.fill_(count)
        return net

    sent = []

    def allreduce_(values, name):
        sent.append(values)
        return sum(sent)

    nets = rank(1.0, [900, 1, 0, 0]), rank(5.0, [900, 3, 3, 0])
    for net in reversed(nets):
        Norms(net).average(SimpleNamespace(size=2, allreduce_=allreduce_))
    assert [norm.running_mean.item() for norm in nets[0]] == [1, 4, 5, 1]
