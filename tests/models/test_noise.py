"""The closed forms under noise that their training data lacked."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import instep
from instep._data import read
from instep._engines.build import build
from instep._models.contract import ModelSpec, Windows
from instep._models.transform import window_moments
from tests.dynamics.records import MODES, frame, noisy, ringdown
from tests.models.examples import batch_of, fitted, ring

CLOSED_FORMS = ["linear", "dmd", "graph"]


def problem(name, anchor=True, **options):
    rows = torch.tensor(ringdown(channels=10, rows=400))
    spec = ModelSpec(name, 10, 20, 5, anchor, ring(5), options)
    return spec, rows / rows.std(0)


def error(model, rows):
    batch = batch_of(rows, torch.arange(370), 20, 5)
    return float((model.predict(batch.inputs) - batch.targets.copied_out()).square().mean().sqrt())


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_noise_is_not_magnified_unless_the_plain_fit_is_asked_for(name):
    errors = {}
    for noise in (None, 0):
        spec, rows = problem(name, noise=noise)
        model = fitted(spec, batch_of(rows, torch.arange(370), 20, 5))
        errors[noise] = error(model, rows), error(model, rows + 0.01 * torch.randn_like(rows))
    assert errors[None][1] < 0.04 and errors[0][0] < 1e-4


@pytest.mark.parametrize("anchor", [True, False])
@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_the_fit_is_that_of_many_noisy_copies(name, anchor):
    spec, rows = problem(name, anchor, noise=0.1)
    batch = batch_of(rows, torch.arange(0, 370, 3), 20, 5)
    windows, targets = (part.copied_out().repeat(100, 1, 1) for part in (batch.inputs, batch.targets))
    copies = replace(
        batch, inputs=Windows.of(windows + 0.1 * torch.randn_like(windows)), targets=Windows.of(targets)
    )
    drawn = fitted(replace(spec, options={"noise": 1e-6}), copies)
    apart = fitted(spec, batch).predict(copies.inputs) - drawn.predict(copies.inputs)
    assert apart.std() < 0.15 * (drawn.predict(copies.inputs) - targets).std()


def test_linear_fits_data_that_is_noisy_enough_as_it_is():
    spec, rows = problem("linear")
    batch = batch_of(rows + 0.02 * torch.randn_like(rows), torch.arange(370), 20, 5)
    plain = fitted(replace(spec, options={"noise": 0}), batch)
    torch.testing.assert_close(fitted(spec, batch).state(), plain.state(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["dmd", "graph"])
def test_the_value_of_a_filled_target_counts_for_nothing(name):
    spec, rows = problem(name)
    spoiled, scored = rows.clone(), rows.isfinite()
    spoiled[392, 1], scored[392, 1] = 50, False
    one, other = (fitted(spec, batch_of(own, torch.arange(370), 20, 5, scored)) for own in (rows, spoiled))
    torch.testing.assert_close(one.state(), other.state(), rtol=0, atol=0)


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_constant_data_is_repeated_and_a_wrong_noise_is_refused(name):
    spec, rows = problem(name)
    batch = batch_of(torch.ones_like(rows), torch.arange(50), 20, 5)
    assert (fitted(spec, batch).predict(batch.inputs) == 1).all()
    with pytest.raises(instep.InputError, match="noise is 'some'"):
        build(replace(spec, options={"noise": "some"}))


def test_a_still_window_far_from_zero_gets_a_scale_within_its_columns_spread():
    spec = ModelSpec("mlp", 1, 4, 2, scaling="window")
    windows, zero = torch.zeros(1, 4, 1), torch.full((1, 1, 1), -60 / 0.003)
    assert 0 < window_moments(spec, windows, {"zero": zero})[1] <= 1


@pytest.mark.slow
def test_a_dmd_run_lists_the_modes_of_noisy_data(tmp_path):
    found = instep.train(frame(noisy(ringdown())), model="dmd", out=tmp_path / "run").result["modes"]
    figures = sorted((mode["frequency_hz"], mode["damping_ratio"]) for mode in found)
    np.testing.assert_allclose(figures, MODES, rtol=0.02)


def test_the_graph_model_gains_from_the_true_graph_and_gives_quantiles(tmp_path):
    # A random wave that travels along a line of nodes, one a row.
    rng = np.random.default_rng(0)
    values = np.lib.stride_tricks.sliding_window_view(rng.normal(size=800), 16)
    dataset = replace(read(frame(values)), adjacency=np.eye(16, k=1) + np.eye(16, k=-1))
    order = rng.permutation(16)
    shuffled = replace(dataset, adjacency=dataset.adjacency[order][:, order])
    settings = {"model": "graph", "lookback": 8, "horizon": 1, "quantiles": (0.1, 0.9)}
    true, other = (
        instep.train(data, out=tmp_path / name, **settings)
        for name, data in (("a", dataset), ("b", shuffled))
    )
    assert true.result["test"]["mse"] < 0.8 * other.result["test"]["mse"]
    assert true.result["model"]["members"][0]["quantiles"] == [0.1, 0.5, 0.9]
    forecast = true.predict(dataset)
    assert (forecast["f_1_q0.1"] < forecast["f_1"]).all() and (forecast["f_1"] < forecast["f_1_q0.9"]).all()
    with pytest.raises(instep.InputError, match="needs a graph"):
        build(ModelSpec("graph", 4, 10, 2))
