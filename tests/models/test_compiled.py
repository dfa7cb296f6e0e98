"""The compiled engine against the reference engine."""

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from instep._engines.build import build, plain_module
from instep._engines.cpu import compiled
from instep._engines.cpu.cnn import FastCnn
from instep._engines.cpu.kernels import calls
from instep._engines.cpu.lstm import FastLstm
from instep._jit import target
from instep._models.contract import Batch, ModelSpec, Windows
from tests.models.examples import assert_same_step
from tests.models.oracle import TOLERANCE, assert_matches_reference, assert_near, random_batch

pytestmark = pytest.mark.usefixtures("one_thread")
MODELS = ["lstm", "cnn"]


def fast(spec, precision):
    network = (FastCnn if spec.name == "cnn" else FastLstm)(spec, plain_module(spec), precision)
    network.may_expand = precision in ("fp32", "fp64")  # on any CPU
    return network


@pytest.mark.parametrize(("name", "precision"), [("lstm", "fp64"), ("lstm", "fp32"), ("cnn", "fp64")])
@settings(max_examples=40)
@given(
    columns=st.sampled_from([1, 3, 7, 16, 21, 45, 136, 261]),
    lookback=st.integers(1, 12),
    horizon=st.integers(1, 5),
    anchor=st.booleans(),
    count=st.integers(1, 110),
    run=st.sampled_from([1, 3, 8, 200]),
    spread=st.integers(0, 2),
    masked=st.booleans(),
)
def test_any_shape_matches_the_reference(
    name, precision, columns, lookback, horizon, anchor, count, run, spread, masked
):
    spec = ModelSpec(name, columns, lookback + 2 * (name == "cnn"), horizon, anchor)
    batch = random_batch(spec, count, run=run, spread=spread, masked=masked, precision=precision)
    assert_matches_reference(fast(spec, precision), batch, TOLERANCE[precision])


@pytest.mark.parametrize("name", MODELS)
def test_the_grid_shape_matches_the_reference(name):
    spec = ModelSpec(name, 136, 60, 30)
    assert_matches_reference(fast(spec, "fp32"), random_batch(spec, 100, run=8, precision="fp32"), 1e-5)


@pytest.fixture
def always_expanded(monkeypatch):
    monkeypatch.setattr(compiled, "multiplications_saved", lambda *_: 1)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    columns=st.sampled_from([1, 7, 45]),
    horizon=st.integers(1, 12),
    anchor=st.booleans(),
    count=st.integers(1, 110),
    run=st.sampled_from([1, 3, 8, 11, 200]),
    spread=st.integers(0, 2),
)
def test_the_expanded_head_matches_the_reference(
    name, always_expanded, columns, horizon, anchor, count, run, spread
):
    spec = ModelSpec(name, columns, 3, horizon, anchor)
    assert_matches_reference(fast(spec, "fp64"), random_batch(spec, count, run=run, spread=spread), 1e-11)


@pytest.mark.parametrize(("name", "count"), [("lstm", 256), ("cnn", 512)])
def test_the_head_is_expanded_only_for_runs_with_every_target_scored(name, count):
    spec = ModelSpec(name, 136, 3, 30)
    network = fast(spec, "fp32")
    for batch in (random_batch(spec, count, **how) for how in ({"run": 1}, {"run": 8, "masked": True})):
        network.backward(batch, 1.0)
    runs = random_batch(spec, count, run=8, precision="fp32")
    network.backward(Batch(runs.inputs, replace(runs.targets, starts=runs.inputs.starts)), 1.0)
    assert not network._expanded._buffers
    runs.inputs.rows.add_(1e4)
    assert_matches_reference(network, runs, 1e-5)
    assert network._expanded._buffers


def test_the_expanded_head_keeps_its_accuracy_when_the_fit_is_good(always_expanded):
    """The forecast explains all but 1/1,000 of the targets' variance, so the expansion's terms cancel."""
    spec = ModelSpec("lstm", 20, 3, 20, anchor=False)
    network, starts = fast(spec, "fp32"), torch.arange(300) * 23
    network.weight["head.weight"].mul_(30)
    rows = torch.randn(300, 23, 20, generator=torch.Generator().manual_seed(0))
    inputs, targets = Windows(table := rows.flatten(0, 1), starts, 3), Windows(table, starts + 3, 20)
    forecast = network.predict(inputs)
    rows[:, 3:] = forecast + 0.03 * forecast.std() * rows[:, 3:]
    assert_matches_reference(network, Batch(inputs, targets), 2e-3)


@pytest.mark.parametrize(("columns", "count"), [(5, 7), pytest.param(40, 55, marks=pytest.mark.slow)])
def test_stacked_layers_match_the_reference(columns, count):
    spec = ModelSpec("stacked-lstm", columns, 6, 2)
    assert_matches_reference(fast(spec, "fp64"), random_batch(spec, count, run=8, masked=True), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["amp", "fp16"])
@pytest.mark.parametrize(("name", "columns"), [("lstm", 5), ("lstm", 40), ("cnn", 40)])
def test_low_precision_is_close_but_really_rounds(name, columns, precision):
    spec = ModelSpec(name, columns, 10, 3)
    network, full = fast(spec, precision), fast(spec, "fp32")
    batch = random_batch(spec, 60, run=8, precision=precision)
    # A rounded input can cross ReLU's corner, which changes a whole term of the gradient.
    assert_matches_reference(network, batch, TOLERANCE[precision] * (10 if name == "cnn" else 1), scale=100.0)
    full.backward(batch, 100.0)
    assert (network.gradient - full.gradient).norm() > 5e-5 * full.gradient.norm()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_fp16_overflows_in_the_gradient_and_not_in_the_loss(name):
    spec = ModelSpec(name, 5, 6, 2)
    network, batch = fast(spec, "fp16"), random_batch(spec, 10, precision="fp16")
    loss = network.backward(batch, 1e7)
    assert not network.gradient.isfinite().all()
    assert network.backward(batch, 1.0) == loss
    assert network.gradient.isfinite().all()


@pytest.mark.parametrize("name", MODELS)
def test_the_expanded_head_on_two_threads_and_after_nan(name, always_expanded):
    torch.set_num_threads(2)
    spec = ModelSpec(name, 9, 4, 5)
    network, other = fast(spec, "fp64"), random_batch(spec, 90, run=8, seed=1)
    other.inputs.rows[::9] = torch.nan
    assert torch.tensor(network.backward(other, 1.0)).isnan()
    assert_matches_reference(network, random_batch(spec, 61, run=5), 1e-11)


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_threads_give_the_same_answer_every_time(name, openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(calls, "torch_parallel", lambda: None)
    spec = ModelSpec(name, 40, 6, 7)
    network, batch = fast(spec, "fp64"), random_batch(spec, 130, run=8, masked=True)
    for threads in (3, 2):
        torch.set_num_threads(threads)
        loss, gradient = network.backward(batch, 3.0), network.gradient.clone()
        assert network.backward(batch, 3.0) == loss
        assert torch.equal(network.gradient, gradient)
    assert_matches_reference(network, batch, 1e-12)


@pytest.mark.parametrize("name", MODELS)
def test_earlier_calls_leave_no_trace_even_after_nan(name, monkeypatch):
    spec = ModelSpec(name, 40, 6, 3)
    fresh, batch = fast(spec, "fp32"), random_batch(spec, 29, run=4, precision="fp32")
    monkeypatch.setattr(compiled.CompiledNetwork, "_buffer", lambda _, *shape: torch.full(shape, torch.nan))
    used, other = fast(spec, "fp32"), random_batch(spec, 120, run=8, masked=True, precision="fp32", seed=1)
    other.inputs.rows[::9] = torch.nan
    assert torch.tensor(used.backward(other, 1.0)).isnan()
    used.predict(other.inputs)
    assert used.backward(batch, 2.0) == fresh.backward(batch, 2.0)
    assert torch.equal(used.gradient, fresh.gradient)


def test_a_level_far_from_zero_does_not_drown_the_anchored_signal():
    spec = ModelSpec("lstm", 40, 10, 3)
    network, batch = fast(spec, "fp32"), random_batch(spec, 40, run=8, precision="fp32")
    batch.inputs.rows.add_(1e4)
    assert_matches_reference(network, batch, 1e-5)


def test_saturated_gates_match_the_reference():
    spec = ModelSpec("lstm", 40, 4, 2, anchor=False)
    batch = random_batch(spec, 30, run=8)
    batch.inputs.rows.mul_(300)
    assert_matches_reference(fast(spec, "fp64"), batch, 1e-10)


def test_starts_in_any_order_and_a_strided_table_give_the_same_forecasts():
    spec = ModelSpec("lstm", 40, 6, 2)
    network, inputs = fast(spec, "fp64"), random_batch(spec, 60, run=20).inputs
    turned = Windows(inputs.rows.T.contiguous().T, inputs.starts.roll(25), 6)
    assert_near(network.predict(turned), network.predict(inputs).roll(25, 0), 1e-12, "forecast")


@pytest.mark.parametrize("name", MODELS)
def test_windows_outside_the_table_are_refused_and_none_is_fine(name):
    spec = ModelSpec(name, 4, 6, 2)
    network, batch = fast(spec, "fp64"), random_batch(spec, 5)
    inputs, targets = batch.inputs, batch.targets
    with pytest.raises(IndexError):
        network.backward(Batch(inputs, replace(targets, starts=targets.starts + 1)), 1.0)
    with pytest.raises(IndexError):
        network.predict(replace(inputs, starts=inputs.starts - 1))
    with pytest.raises(ValueError, match="4 columns"):
        network.predict(replace(inputs, rows=inputs.rows[:, :3]))
    none = Batch(replace(inputs, starts=inputs.starts[:0]), replace(targets, starts=targets.starts[:0]))
    network.gradient.fill_(1)
    assert network.backward(none, 1.0) == 0
    assert not network.gradient.any()
    assert network.predict(none.inputs).shape == (0, 2, 4)


@pytest.mark.slow
@pytest.mark.parametrize("vector_bytes", [64, 16], ids=["AVX-512", "NEON"])
def test_the_block_sizes_of_other_cpus_give_the_same_answer(vector_bytes, monkeypatch):
    """LLVM splits or narrows the vectors to what this CPU has, so their index arithmetic runs here."""
    other = replace(target.this_cpu("fp32"), vector_bytes=vector_bytes, registers=32)
    monkeypatch.setattr(compiled, "this_cpu", lambda _: other)
    for columns in (7, 45):
        spec = ModelSpec("lstm", columns, 8, 5)
        batch = random_batch(spec, 61, run=8, masked=True, precision="fp32")
        assert_matches_reference(fast(spec, "fp32"), batch, 1e-5)


@pytest.mark.parametrize(("features", "engine"), [("+amx-bf16", "reference"), ("-amx-bf16", "fast")])
def test_large_bf16_products_go_to_torch_where_the_cpu_has_amx(features, engine, monkeypatch):
    here = target.this_cpu("bf16")
    monkeypatch.setattr(target, "this_cpu", lambda _: replace(here, features=features))
    assert build(ModelSpec("cnn", 3, 5, 2), precision="bf16").engine == engine
    assert build(ModelSpec("cnn", 3, 5, 2), precision="fp32").engine == "fast"


@pytest.mark.slow
@pytest.mark.skipif(not target.this_cpu("bf16").multiplies_pairs, reason="needs AVX-512 bf16")
@pytest.mark.parametrize(
    ("name", "columns", "count"),
    [("lstm", 1, 1), ("lstm", 301, 55), ("cnn", 45, 101), ("stacked-lstm", 7, 9)],
)
def test_bf16_instructions_give_what_rounding_each_operand_gives(name, columns, count, monkeypatch):
    """Sums of odd length, several blocks of each operand, and NaN in all memory that must not be read."""
    monkeypatch.setattr(compiled.CompiledNetwork, "_buffer", lambda _, *shape: torch.full(shape, torch.nan))
    spec, here = ModelSpec(name, columns, 7, 3), target.this_cpu("bf16")
    native = fast(spec, "bf16")
    without = replace(here, features=here.features.replace("+avx512bf16", "-avx512bf16"))
    monkeypatch.setattr(compiled, "this_cpu", lambda _: without)
    rounding = fast(spec, "bf16")
    assert (native.emulated, rounding.emulated) == (False, True)
    assert_same_step(native, rounding, random_batch(spec, count, run=8, masked=True, precision="bf16"), 1e-3)
