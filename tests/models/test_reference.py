import pytest
import torch

from instep import InputError
from instep._engines.autograd.network import ReferenceNetwork
from instep._engines.build import build, flops_per_window, plain_module
from instep._models.catalog import auto_run_length
from instep._models.contract import Batch, ModelSpec, Windows
from tests.models.oracle import TOLERANCE, assert_matches_reference, random_batch

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize("anchor", [True, False])
def test_loss_and_gradient_are_those_of_a_loop_over_windows(anchor):
    spec = ModelSpec("lstm", 3, 5, 2, anchor)
    batch, module = random_batch(spec, 7, run=3, masked=True), plain_module(spec).double()
    rows, total = batch.inputs.rows, 0
    for start in batch.inputs.starts:
        level = rows[start + 4] if anchor else 0
        error = module((rows[start : start + 5] - level)[None])[0] + level - rows[start + 5 : start + 7]
        total = total + error[batch.scored[start + 5 : start + 7]].square().sum() / 6
    (0.5 * total).backward()
    network = build(spec, engine="reference", precision="fp64")
    assert network.backward(batch, 0.5) == pytest.approx(total.item(), rel=1e-12)
    torch.testing.assert_close(network.gradient, torch.cat([p.grad.flatten() for p in module.parameters()]))


@pytest.mark.parametrize("precision", ["fp32", "amp", "bf16", "fp16"])
def test_low_precision_keeps_float32_master_weights(precision):
    spec = ModelSpec("lstm", 3, 5, 2)
    network = build(spec, engine="reference", precision=precision)
    assert network.weights.dtype == network.gradient.dtype == torch.float32
    assert_matches_reference(network, random_batch(spec, 9, precision=precision), TOLERANCE[precision], 100.0)


def test_buffers_and_frozen_parameters_are_stored_but_not_learned():
    def network():
        module = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(3, 3), torch.nn.Dropout())
        module[1].bias.requires_grad_(False)
        return ReferenceNetwork(ModelSpec("mine", 3, 4, 4), module)

    trained, fresh = network(), network()
    batch = random_batch(trained.spec, 8, precision="fp32")
    trained.backward(batch, 1.0)
    fresh.load_state(trained.state())
    assert len(trained.weights) == 4 + 4 + 9
    assert torch.equal(fresh.predict(batch.inputs), trained.predict(batch.inputs))


def test_a_table_of_another_type_is_not_cast_whole():
    spec = ModelSpec("cnn", 2, 4, 2)
    rows, starts = torch.ones(1, 2, dtype=torch.float64).expand(10**12, 2), torch.tensor([5, 10**11])
    batch = Batch(Windows(rows, starts, 4), Windows(rows, starts + 4, 2), (rows[:1] > 0).expand_as(rows))
    assert 0 < build(spec, engine="reference").backward(batch, 1.0) < 1e-3


def test_the_seed_alone_decides_the_weights_and_the_callers_generator_is_untouched():
    spec, before = ModelSpec("lstm", 3, 5, 2), torch.get_rng_state()
    fast, reference, other = build(spec, seed=1), build(spec, engine="reference", seed=1), build(spec, seed=2)
    assert (fast.engine, reference.engine) == ("fast", "reference")
    assert torch.equal(fast.weights, reference.weights)
    assert not torch.equal(fast.weights, other.weights)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["lstm", "cnn"])
def test_an_anchored_model_starts_near_persistence(name):
    spec = ModelSpec(name, 5, 8, 3)
    inputs = random_batch(spec, 20, precision="fp32").inputs
    assert (build(spec).predict(inputs) - inputs.copied_out()[:, -1:]).square().mean() < 2e-3


def test_the_count_of_operations_leaves_out_what_the_expanded_head_saves():
    spec = ModelSpec("cnn", 136, 60, 30)
    plain = flops_per_window(spec, 8)
    assert flops_per_window(spec, 8, 64) == flops_per_window(spec, 1, 1024) == plain
    assert 0.4 * plain < flops_per_window(spec, 8, 1024) < 0.5 * plain


def test_sizes_and_costs_are_the_published_ones():
    assert len(build(ModelSpec("cnn", 136, 60, 30), engine="reference").weights) == 1_153_264
    costs = [flops_per_window(ModelSpec("lstm", 136, 60, 30), run) / 1e6 for run in (1, 8, 32)]
    assert costs == pytest.approx([15.8, 8.6, 7.9], rel=0.02)


@pytest.mark.parametrize(
    ("columns", "batch", "expected"),
    [(7, 1024, 1), (136, 1024, 8), (136, 256, 8), (136, 128, 4), (136, 16, 1)],
)
def test_auto_run_length_leaves_32_runs_in_a_batch(columns, batch, expected):
    assert auto_run_length("lstm", columns, batch) == expected


@pytest.mark.parametrize(
    ("spec", "settings", "words"),
    [
        (ModelSpec("lsmt", 3, 5, 2), {}, "Did you mean 'lstm'"),
        (ModelSpec("cnn", 3, 2, 2), {}, "lookback of 3 or more"),
    ],
)
def test_a_spec_that_cannot_work_names_the_remedy(spec, settings, words):
    with pytest.raises(InputError, match=words):
        build(spec, **settings)


def test_weights_of_another_shape_are_refused_and_change_nothing():
    network = build(ModelSpec("lstm", 3, 5, 2), engine="reference")
    before = network.weights.clone()
    with pytest.raises(InputError, match=r"head\.weight"):
        network.load_state(build(ModelSpec("lstm", 3, 5, 4), engine="reference", seed=1).state())
    assert torch.equal(network.weights, before)
