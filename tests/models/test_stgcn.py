from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from instep import InputError
from instep._engines.build import build, plain_module
from instep._engines.cpu import stgcn_layers
from instep._models.contract import ModelSpec
from tests.models.examples import assert_same_step, ready, ring, small_batch, small_spec


def assert_engines_agree(spec, starts):
    fast, plain = (ready(spec, precision="fp64", engine=engine) for engine in ("fast", "reference"))
    assert (fast.engine, plain.engine) == ("fast", "reference")
    assert_same_step(fast, plain, small_batch(spec, starts, filled=True), 1e-9)


@settings(max_examples=30)
@given(
    rest=st.text("TNGS", max_size=4),
    anchor=st.booleans(),
    features=st.integers(1, 3),
    horizon=st.integers(1, 6),
    width=st.integers(1, 12),
    starts=st.lists(st.integers(0, 120), min_size=1, max_size=8),
)
def test_fast_engine_equals_the_plain_one(rest, anchor, features, horizon, width, starts):
    control = "T" + rest if anchor else rest + "S"
    lookback = width + horizon - 2 + 2 ** control.count("T")
    options = {"control_str": control, "channels": [features, 5, 4, 6, 5, 4]}
    spec = ModelSpec("stgcn", 4 * features, lookback, horizon, anchor, ring(4), options)
    assert_engines_agree(spec, torch.tensor(sorted(starts)))


@pytest.mark.slow
def test_they_agree_at_the_default_shape_where_spectra_are_used():
    starts = torch.tensor([0, 1, 2, 40, 70, 80, 81, 200, 300, 301])
    assert stgcn_layers.spectral_products(53, 24, 64) < 24 * 30
    assert_engines_agree(ModelSpec("stgcn", 6, 60, 30, adjacency=ring(3)), starts)


@pytest.mark.parametrize("rows", [24, 31, 32, 57])
def test_wide_convolution_equals_torchs(rows, monkeypatch):
    monkeypatch.setattr(stgcn_layers, "spectral_products", lambda *_: 0)
    x, weight, bias = (torch.randn(shape).double() for shape in [(rows, 3, 4), (24, 4, 5), (5,)])
    found, _ = stgcn_layers.WideConvolution(stgcn_layers.Weights(weight, bias, weight, bias))(x)
    expected = torch.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias).permute(2, 0, 1)
    torch.testing.assert_close(found, expected)


def test_without_the_anchor_it_has_proxytsprds_shape():
    module = plain_module(ModelSpec("stgcn", 136, 60, 30, anchor=False, adjacency=ring(68)))
    shapes = [tuple(value.shape) for name, value in module.named_parameters() if name.endswith("weight")]
    blocks = [(16, 2, 2, 1), (16,), (32, 16, 2, 1), (32, 32), (64, 32, 2, 1)]
    assert shapes == [*blocks, (64, 64, 24, 1), (64,), (2, 64, 1, 1)]


def test_a_node_is_moved_by_nodes_up_to_two_edges_away():
    path = sum(np.eye(6, k=offset) for offset in (-1, 0, 1))
    module, windows = plain_module(ModelSpec("stgcn", 12, 12, 4, adjacency=path)), torch.randn(1, 12, 12)
    nudged = windows.clone()
    nudged[:, ::2, 6] += 1  # the second feature of node 0
    moved = (module(nudged) != module(windows)).any(dim=1)[0]
    assert moved.nonzero().flatten().tolist() == [0, 1, 2, 6, 7, 8]


def test_fp16_overflow_shows_in_the_gradient():
    spec = small_spec("stgcn")
    model = build(spec, precision="fp16")
    assert np.isfinite(model.backward(small_batch(spec, dtype=torch.float32), 2.0**30))
    assert not model.gradient.isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"adjacency": None}, "needs a graph.*the setting graph"),
        ({"adjacency": ring(4)}, "4 nodes.*8 columns.*has 10"),
        ({"adjacency": ring(11)}, "11 nodes.*has 10"),
        ({"options": {"features": 1}}, "5 nodes.*1 feature"),
        ({"adjacency": np.triu(ring(5))}, "undirected"),
        ({"adjacency": -ring(5)}, "none negative"),
        ({"lookback": 10}, "lookback is 10.*at least 11"),
        ({"options": {"control_str": "TXT"}}, "control_str is 'TXT'.*letters"),
        ({"options": {"control_str": "GT"}}, "Begin it with T"),
        ({"options": {"channels": [2, 16]}}, r"channels is \[2, 16\].*\[2, 16, 32, 64\]"),
        ({"options": {"channels": [1, 16, 32, 64]}}, r"features \(2\)"),
        ({"options": {"channels": "2,16"}}, "channels is '2,16'"),
    ],
)
def test_settings_that_cannot_work_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        build(replace(small_spec("stgcn"), **change))
