import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from instep import InputError
from instep._engines.build import build
from instep._models.closed_form import linear
from instep._models.contract import ModelSpec, Windows
from tests.models.examples import batch_of, fitted


def plain_least_squares(batch, anchor, lead_groups):
    """The forecasts of NumPy's lstsq on copied-out windows."""
    x, y = batch.inputs.copied_out().numpy(), batch.targets.copied_out().numpy()
    scored = np.ones_like(y)
    if batch.scored is not None:
        scored = Windows(batch.scored, batch.targets.starts, batch.targets.length).copied_out().numpy()
    last = x[:, -1:] * anchor
    x, y, scored = (part.transpose(0, 2, 1) for part in (x - last, y - last, scored))
    forecast = np.zeros_like(y)
    for leads in lead_groups:
        kept = scored[:, :, leads].all(axis=2)
        forecast[:, :, leads] = x @ np.linalg.lstsq(x[kept], y[kept][:, leads], rcond=None)[0]
    return forecast.transpose(0, 2, 1) + last


@given(
    lookback=st.integers(1, 7),
    horizon=st.integers(1, 5),
    columns=st.integers(1, 3),
    anchor=st.booleans(),
    density=st.sampled_from([0.4, 0.9, 1]),
    filled=st.sampled_from([0, 0.2]),
    cut=st.integers(0, 30),
)
def test_equals_plain_least_squares(lookback, horizon, columns, anchor, density, filled, cut):
    random = np.random.default_rng(cut)
    rows = torch.tensor(random.normal(size=(140, columns)))
    starts = torch.tensor(np.flatnonzero(random.random(120) < density))
    scored = torch.tensor(random.random(rows.shape) > filled) if filled else None
    whole, *parts = (
        batch_of(rows, some, lookback, horizon, scored) for some in (starts, starts[:cut], starts[cut:])
    )
    model = fitted(ModelSpec("linear", columns, lookback, horizon, anchor, options={"noise": 0}), *parts)
    expected = plain_least_squares(whole, anchor, [[lead] for lead in range(horizon)])
    np.testing.assert_allclose(model.predict(whole.inputs), expected, atol=1e-5)


def test_long_windows_leave_filled_targets_out_by_groups_of_leads(monkeypatch):
    monkeypatch.setattr(linear, "_CORRECTION_CELLS", 2 * 6**2)
    random = np.random.default_rng(0)
    rows, scored = torch.tensor(random.normal(size=(200, 2))), torch.tensor(random.random((200, 2)) > 0.1)
    batch = batch_of(rows, torch.arange(190), 6, 5, scored)
    forecast = fitted(ModelSpec("linear", 2, 6, 5), batch).predict(batch.inputs)
    np.testing.assert_allclose(forecast, plain_least_squares(batch, True, [[0, 1], [2, 3, 4]]), atol=1e-5)


@pytest.mark.parametrize("case", ["constant", "nothing observed"])
def test_with_nothing_to_learn_it_repeats_the_last_row(case):
    rows = torch.ones(50, 2).double() if case == "constant" else torch.randn(50, 2).double()
    batch = batch_of(rows, torch.arange(40), 6, 3, None if case == "constant" else rows.isnan())
    forecast = fitted(ModelSpec("linear", 2, 6, 3), batch).predict(batch.inputs)
    torch.testing.assert_close(forecast, rows[5:45, None].expand(-1, 3, -1), atol=1e-5, rtol=0)


def test_reaches_the_published_error_on_etth1(real_data):
    values = np.loadtxt(real_data / "ett/ETTh1.csv", delimiter=",", skiprows=1, usecols=range(1, 8))
    rows = torch.tensor((values - values[:8640].mean(0)) / values[:8640].std(0))
    model = fitted(ModelSpec("linear", 7, 336, 96), batch_of(rows, torch.arange(8209), 336, 96))
    test = batch_of(rows, torch.arange(2785) + 11520 - 336, 336, 96)
    assert (model.predict(test.inputs) - test.targets.copied_out()).square().mean() <= 0.372


def test_a_lookback_past_the_limit_is_refused():
    with pytest.raises(InputError, match=r"lookback is 5000.*at most 4096"):
        build(ModelSpec("linear", 1, 5000, 1))
