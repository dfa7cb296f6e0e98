"""Dropout and batch normalisation in a user's module, however a batch is cut."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import instep
from instep._base.order import share
from instep._engines.autograd.ranks_alike import ranks_alike
from instep._ranks.launch import Ranks
from instep._ranks.world import join
from instep._training.sums import ExactSum, FloatSum

ROWS = 3 + torch.randn(23, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
# The last two leave a rank with one sample, and with none.
BATCHES = [range(16), range(16, 21), range(21, 23)]


class Learner:
    tallies = 2

    def __init__(self, module):
        self.module = module
        self.gradient = torch.zeros_like(nn.utils.parameters_to_vector(module.parameters()))

    def load(self, epoch, batch, part, parts):
        return ROWS[list(own)] if (own := share(batch, part, parts)) else None

    def backward(self, rows, scale):
        loss = self.module(rows).sin().sum()
        gradients = torch.autograd.grad(loss * scale, list(self.module.parameters()))
        self.gradient.copy_(torch.cat([gradient.flatten() for gradient in gradients]))
        return loss.item(), len(rows)


class Applying(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.first, self.layer = function, nn.Linear(4, 4), layer

    def forward(self, x):
        return self.function(self.first(x), self.layer)


def gradient_in_slices(module, parts, epoch=0):
    with join() as world:
        learner = ranks_alike(Learner(module), module, world, BATCHES[0], seed=1, exact=False)
    total = 0
    for part in range(parts):
        learner.backward(learner.load(epoch, range(2, 18), part, parts), 1.0)
        total = total + learner.gradient
    return total


# Slices of 4 make every axis as long as the batch's.
DRAWS = {
    "dropout": (lambda x, _: functional.dropout(x, 0.3), None),
    "of whole channels": (lambda x, layer: layer(x), nn.Dropout1d()),
    "alpha": (lambda x, layer: layer(x), nn.AlphaDropout()),
    "as on a GPU": (lambda x, _: torch.native_dropout(x, 0.3, True)[0], None),
    "with time first": (lambda x, _: functional.dropout(x.transpose(0, 1)), None),
    "of flattened rows": (lambda x, _: functional.dropout(x.flatten(0, 1)), None),
    "in several blocks": (lambda x, _: functional.dropout(x.repeat(1, 400, 1)), None),
    "in an LSTM": (lambda x, layer: layer(x)[0], nn.LSTM(4, 4, 2, batch_first=True, dropout=0.5)),
    "in attention": (lambda x, layer: layer(x), nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)),
    "noise": (
        lambda x, _: x + torch.randn_like(x) * torch.rand(len(x), 1, 1) + torch.randint(3, x.shape),
        None,
    ),
    "noise on weights": (lambda x, layer: x @ functional.dropout(layer.weight), nn.Linear(4, 4, bias=False)),
    "from values": (lambda x, _: x * torch.bernoulli(x.sigmoid()) + torch.poisson(x.detach().exp()), None),
    "Gumbel": (lambda x, _: functional.gumbel_softmax(x), None),
    "skipped layers": (
        lambda x, _: functional.dropout(sum(functional.dropout(x) for _ in range(torch.randint(1, 9, ())))),
        None,
    ),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_samples_draws_do_not_depend_on_its_slice(name):
    torch.manual_seed(0)
    module = Applying(*DRAWS[name]).double()
    whole = gradient_in_slices(module, 1)
    assert_close([gradient_in_slices(module, parts) for parts in (3, 4, 16)], [whole] * 3)
    assert not torch.allclose(gradient_in_slices(module, 1, epoch=1), whole)


def test_masks_have_their_rate_and_are_independent_between_samples_and_layers():
    masks = []

    def note_masks(x, _):
        masks[:] = [functional.dropout(torch.ones(len(x), 10_000), 0.25) > 0 for _ in range(2)]
        return x

    gradient_in_slices(Applying(note_masks).double(), 1)
    kept = torch.cat(masks).double()
    assert_close(kept.mean(1), torch.full_like(kept[:, 0], 0.75), atol=0.02, rtol=0)
    assert_close(kept.corrcoef(), torch.eye(32).double(), atol=0.05, rtol=0)


def test_a_block_that_is_computed_again_draws_the_same():
    def block(x):
        return functional.dropout(functional.dropout(x).sin())

    plain = Applying(lambda x, _: block(block(x))).double()
    again = copy.deepcopy(plain)
    again.function = lambda x, _: block(checkpoint(block, x, use_reentrant=False))
    assert_close(gradient_in_slices(again, 3), gradient_in_slices(plain, 1))


def test_a_module_with_neither_is_left_as_it_is():
    learner = Learner(module := nn.Sequential(nn.Linear(4, 4), nn.InstanceNorm1d(4), nn.Dropout(0)).double())
    with join() as world:
        assert ranks_alike(learner, module, world, BATCHES[0], seed=0, exact=False) is learner


def network(rate):
    torch.manual_seed(0)
    return nn.Sequential(
        *(
            nn.BatchNorm1d(4, momentum=None),
            nn.Conv1d(4, 3, 2),
            nn.Dropout(rate),
            nn.BatchNorm1d(3),
            nn.Tanh(),
        ),
        *(
            nn.Flatten(),
            nn.Linear(9, 5),
            nn.Tanh(),
            nn.BatchNorm1d(5, eps=0.01, affine=False),
            nn.Linear(5, 1),
        ),
    ).double()


def descend(module, gradient_of):
    for batch in BATCHES * 2:
        weights = nn.utils.parameters_to_vector(module.parameters())
        nn.utils.vector_to_parameters(weights - 0.01 * gradient_of(batch), module.parameters())
    return module.state_dict()


def train(rate, exact):
    world, module = instep.init(), network(rate)
    learner = ranks_alike(Learner(module), module, world, BATCHES[0], seed=0, exact=exact)
    add = ExactSum(learner, world, 0, 4) if exact else FloatSum(learner, world, 0)

    def gradient_of(batch):
        total = add(0, batch, 1.0)
        assert total.tallies[1] == len(batch)
        return total.gradient * total.factor

    return descend(module, gradient_of)


def train_each_way():
    return train(0, False), train(0.3, False), train(0.3, True)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_weights_and_statistics_are_those_of_one_process(size, tmp_path):
    with Ranks(size, preload=[__name__]) as ranks:
        results = ranks.run(train_each_way, folder=tmp_path)
    with join(threads=1):
        _, dropped, exact = train_each_way()
    plain = Learner(network(0))
    expected = descend(plain.module, lambda batch: plain.backward(ROWS[list(batch)], 1) and plain.gradient)
    assert_close([own[:2] for own in results], [(expected, dropped)] * size)
    assert_close(results[0][2], exact, atol=0, rtol=0)
    assert_close(exact, dropped)
    assert not torch.allclose(dropped["1.weight"], expected["1.weight"])
