"""The contract, over every model in the catalog and a user's own."""

from dataclasses import replace

import pytest
import safetensors.torch
import torch

from instep import InputError
from instep._engines.build import build
from instep._models.contract import Network, Solver, Windows
from tests.models.examples import (
    EVERY_MODEL,
    NETWORKS,
    STARTS,
    assert_same_step,
    batch_of,
    ready,
    relative_error,
    small_batch,
    small_spec,
)


def each(names):
    marked = [pytest.param(name, marks=[pytest.mark.slow] * (name == "stacked-lstm")) for name in names]
    return pytest.mark.parametrize("name", marked)


@each(EVERY_MODEL)
def test_a_forecast_depends_on_its_own_window_alone(name):
    spec = small_spec(name)
    model, inputs = ready(spec, precision="fp64"), small_batch(spec).inputs
    assert isinstance(model, Network) != isinstance(model, Solver)
    together = model.predict(inputs)
    assert together.shape == (len(STARTS), spec.horizon, spec.columns)
    for index, forecast in enumerate(together):
        beside = {role: values[[index]] for role, values in inputs.beside.items()}
        alone = model.predict(Windows.of(inputs.copied_out()[[index]], beside))
        torch.testing.assert_close(alone[0], forecast, rtol=0, atol=1e-11)


@each(EVERY_MODEL)
def test_an_anchored_forecast_moves_with_the_level(name):
    spec = small_spec(name)
    model, inputs = ready(spec, precision="fp64"), small_batch(spec).inputs
    level = torch.arange(spec.columns) * 10.0
    moved = model.predict(replace(inputs, rows=inputs.rows + level))
    torch.testing.assert_close(moved - level, model.predict(inputs), rtol=0, atol=1e-9)


@each(EVERY_MODEL)
def test_stored_weights_give_the_same_forecast(name):
    spec = small_spec(name)
    model, other = ready(spec, precision="fp64"), build(spec, precision="fp64", engine="reference", seed=5)
    other.load_state(safetensors.torch.load(safetensors.torch.save(model.state())))
    inputs = small_batch(spec).inputs
    torch.testing.assert_close(other.predict(inputs), model.predict(inputs), rtol=0, atol=1e-11)


@each(EVERY_MODEL)
def test_another_models_weights_are_refused(name):
    with pytest.raises(InputError, match="do not fit"):
        build(small_spec(name)).load_state({"weight": torch.zeros(3, 3)})


@each(EVERY_MODEL)
def test_slices_add_up_to_the_batch_and_leave_the_table_alone(name):
    spec = small_spec(name)
    model = ready(spec, precision="fp64") if name in NETWORKS else build(spec)
    whole = small_batch(spec, filled=True)
    rows = whole.inputs.rows
    rows[50:70] = torch.nan  # no window uses these
    before = rows.clone()

    def contribution(starts):
        batch = batch_of(rows, starts, spec.lookback, spec.horizon, whole.scored)
        if isinstance(model, Solver):
            return model.sums(batch)
        loss = model.backward(batch, 1.0)
        return torch.cat([torch.tensor([loss], dtype=torch.float64), model.gradient])

    again = True
    while again:  # For each of a solver's passes.
        sliced = contribution(STARTS[:3]) + contribution(STARTS[3:])
        assert relative_error(sliced, contribution(STARTS)) < 1e-12
        again = isinstance(model, Solver) and model.solve(model.sums(small_batch(spec, torch.arange(600))))
    torch.testing.assert_close(rows, before, rtol=0, atol=0, equal_nan=True)


@each(EVERY_MODEL)
def test_it_learns_to_beat_persistence(name):
    spec = small_spec(name)
    batch = small_batch(spec, torch.arange(16), torch.float32)
    model = ready(spec) if name not in NETWORKS else build(spec)
    if isinstance(model, Network):
        model.weights.grad = model.gradient
        optimizer = torch.optim.Adam([model.weights], lr=1e-2 if name != "stacked-lstm" else 3e-3)
        for _ in range(30 if name == "stgcn" else 15):
            model.backward(batch, 1.0)
            optimizer.step()
    truth, last = batch.targets.copied_out(), batch.inputs.copied_out()[:, -1:]
    assert (model.predict(batch.inputs) - truth).square().mean() < 0.7 * (last - truth).square().mean()


@each(NETWORKS)
@pytest.mark.parametrize("anchor", [True, False])
def test_the_gradient_is_the_slope_of_the_scored_error(name, anchor):
    spec = small_spec(name, anchor)
    model, batch = ready(spec, precision="fp64"), small_batch(spec, filled=True)
    scored = Windows(batch.scored, batch.targets.starts, spec.horizon).copied_out()
    start, direction = model.weights.clone(), torch.sin(torch.arange(len(model.weights)).double() ** 2)

    def loss_at(distance):
        model.weights.copy_(start + distance * direction)
        errors = (model.predict(batch.inputs) - batch.targets.copied_out())[scored]
        return float(errors.square().sum()) / (spec.horizon * spec.columns)

    assert model.backward(batch, 4.0) == pytest.approx(loss_at(0), rel=1e-11)
    slope = float(model.gradient @ direction) / 4
    assert slope == pytest.approx((loss_at(1e-8) - loss_at(-1e-8)) / 2e-8, rel=1e-4)


@each(NETWORKS)
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("fp64", 1e-10), ("fp32", 1e-4), ("fp16", 0.1), ("bf16", 0.25), ("amp", 0.25)],
)
def test_every_precision_is_close_to_the_reference_engine_in_fp64(name, precision, tolerance):
    spec = small_spec(name)
    model, oracle = ready(spec, precision=precision), build(spec, precision="fp64", engine="reference")
    oracle.load_state(model.state())
    assert model.weights.dtype == (torch.float64 if precision == "fp64" else torch.float32)
    assert_same_step(model, oracle, small_batch(spec, dtype=model.weights.dtype, filled=True), tolerance)


@each(NETWORKS)
def test_a_step_does_not_depend_on_earlier_ones(name):
    spec = small_spec(name)
    used, fresh, batch = ready(spec), ready(spec), small_batch(spec, dtype=torch.float32)
    used.backward(small_batch(spec, torch.arange(5, 16), torch.float32), 3.0)
    assert used.backward(batch, 1.0) == fresh.backward(batch, 1.0)
    assert torch.equal(used.gradient, fresh.gradient)
