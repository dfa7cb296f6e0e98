import numpy as np
import pytest
import torch

from instep import InputError
from instep._engines.build import build
from instep._models.contract import ModelSpec
from tests.models.examples import batch_of, fitted

STEP = 0.02
SNAPSHOTS = {"noise": 0}
MODES = [(0.4, 0.05), (0.9, 0.03), (1.7, 0.02)]  # damped frequency in Hz, damping ratio


def ringdown(columns, noise=0.0, rows=800):
    random = np.random.default_rng(1)
    time = np.arange(rows)[:, None] * STEP
    values = 3.0 + noise * random.normal(size=(rows, columns))
    for hertz, ratio in MODES:
        omega = 2 * np.pi * hertz
        wave = np.cos(omega * time + random.uniform(0, 6, columns)) * random.uniform(0.5, 1, columns)
        values += np.exp(-ratio / np.sqrt(1 - ratio**2) * omega * time) * wave
    return torch.tensor(values)


@pytest.mark.parametrize(
    ("columns", "noise", "anchor", "options"),
    [
        (1, 0, True, {}),
        (4, 0, False, {}),
        (8, 0, True, {"delays": 1}),
        (4, 1e-3, True, {}),
        (4, 1e-3, True, {"rank": 6}),
        (4, 1e-2, False, {"rank": 7}),
    ],
)
def test_finds_known_modes_within_one_percent(columns, noise, anchor, options):
    batch = batch_of(ringdown(columns, noise), torch.arange(700), 60, 30)
    model = fitted(ModelSpec("dmd", columns, 60, 30, anchor, options=options | SNAPSHOTS), batch)
    strongest = [mode for mode in model.findings(STEP)["modes"] if mode["frequency_hz"] > 0.01][:3]
    found = sorted((mode["frequency_hz"], mode["damping_ratio"]) for mode in strongest)
    np.testing.assert_allclose(found, MODES, rtol=0.01)
    assert (model.predict(batch.inputs) - batch.targets.copied_out()).std() < 1e-6 + 3 * noise


def test_energy_is_each_modes_share():
    time = np.arange(1100)[:, None] * STEP
    rows = torch.tensor(2 * np.sin(2 * np.pi * time) + np.sin(2 * np.pi * 5 * time))
    model = fitted(
        ModelSpec("dmd", 1, 50, 5, anchor=False, options=SNAPSHOTS), batch_of(rows, torch.arange(1000), 50, 5)
    )
    found = [(mode["frequency_hz"], mode["energy"]) for mode in model.findings(STEP)["modes"]]
    np.testing.assert_allclose(found, [(1, 0.8), (5, 0.2)], rtol=1e-6)


def test_filled_targets_are_not_fitted():
    rows = ringdown(3)
    spec = ModelSpec("dmd", 3, 20, 4, options=SNAPSHOTS)
    spoiled, scored = rows.clone(), rows.isfinite()
    spoiled[320, 1], scored[320, 1] = 50, False
    model = fitted(spec, batch_of(spoiled, torch.arange(301), 20, 4, scored))
    clean = fitted(spec, batch_of(rows, torch.arange(300), 20, 4))
    torch.testing.assert_close(model.state(), clean.state(), rtol=0, atol=0)


def test_it_says_when_it_must_fit_filled_values(caplog):
    rows = ringdown(3)
    batch = batch_of(rows, torch.arange(300), 20, 4, torch.tensor([True, True, False]).expand(800, 3))
    model = fitted(ModelSpec("dmd", 3, 20, 4, options=SNAPSHOTS), batch)
    assert "also fits filled values" in caplog.text
    torch.testing.assert_close(model.predict(batch.inputs), batch.targets.copied_out())


def test_constant_data_has_no_modes():
    batch = batch_of(torch.ones(50, 2).double(), torch.arange(30), 8, 3)
    model = fitted(ModelSpec("dmd", 2, 8, 3, options=SNAPSHOTS), batch)
    assert model.findings(None) == {"modes": []}
    assert (model.predict(batch.inputs) == 1).all()


@pytest.mark.parametrize(
    ("columns", "lookback", "options", "message"),
    [
        (2, 1, {}, "lookback is 1.*at least 2"),
        (2, 10, {"delays": 10}, "delays = 10 needs at least 11"),
        (2, 10, {"delays": 2.5}, "delays is 2.5.*whole number"),
        (2, 10, {"delays": 2, "rank": 5}, "rank is 5.*at most 4"),
        (5000, 10, {}, "at most 4096 values"),
    ],
)
def test_settings_that_cannot_work_are_refused(columns, lookback, options, message):
    with pytest.raises(InputError, match=message):
        build(ModelSpec("dmd", columns, lookback, 3, options=options | SNAPSHOTS))
