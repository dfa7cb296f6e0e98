import numpy as np
import pytest
import torch

from instep._models.contract import ModelSpec
from instep._models.smoothing.bank import Bank
from instep._models.smoothing.matrices import RANGES, matrices
from instep._models.solver import in_torch
from instep._models.transform import filled


def local_level(lookback, known=0):
    """One model whose only parts are noise of variance 1 and a level that moves by 0.1."""
    shares = dict.fromkeys(RANGES, -6.0) | {
        "noise": 1.0,
        "level": 0.75,
        "transient_rows": 0,
        "slope_rows": 0,
        "season_memory": 0,
    }
    spec = ModelSpec("smoothing", 1, lookback, 3, known=known, quantiles=(0.1, 0.5, 0.9))
    bank = Bank(
        spec, matrices(spec, np.array([[*shares.values(), 0.0]])) | {"prior": np.ones(1), "worth": 24}
    )
    return in_torch(bank, torch.float32)


@pytest.mark.parametrize("rows", [60, 7, 2])
def test_a_local_level_forecasts_as_the_kalman_filter_does_from_any_number_of_rows(rows):
    values = np.random.default_rng(0).normal(size=60)
    level, variance = values[-rows], 1.0
    for value in values[61 - rows :]:
        gain = (variance + 0.1) / (variance + 1.1)
        level, variance = level + gain * (value - level), gain
    windows, observed = (
        torch.tensor(values).float()[None, :, None],
        (torch.arange(60) >= 60 - rows)[None, :, None],
    )
    medians, spreads, *_ = local_level(60).each(windows, observed, None, torch.zeros(1, 1, 1), tamed=False)
    np.testing.assert_allclose(medians[0, 0], level, atol=2e-3)
    expected = np.sqrt(variance + 1 + 0.1 * np.arange(1, 4))
    np.testing.assert_allclose(spreads[0, 0] / spreads[0, 0, 0], expected / expected[0], rtol=1e-3)


@pytest.mark.parametrize("effect", [-1.0, 0.5])
def test_a_window_finds_the_effect_of_a_known_input_for_itself(effect):
    random = np.random.default_rng(1)
    known = torch.tensor(random.normal(size=(1, 203, 1))).float()
    values = 2 + effect * known + 0.01 * torch.tensor(random.normal(size=(1, 203, 1))).float()
    observed = torch.ones(1, 200, 1, dtype=torch.bool)
    forecast = local_level(200, known=1)(values[:, :200], observed, known, torch.zeros(1, 1, 1))
    np.testing.assert_allclose(forecast[..., 1], values[:, 200:], atol=0.06)


@pytest.mark.parametrize("season", [1, 4, 7])
def test_filling_takes_the_value_that_a_search_finds(season):
    random = np.random.default_rng(season)
    values, observed = random.normal(size=(40, 30, 2)), random.random((40, 30, 2)) < random.random((40, 1, 2))
    observed[0], observed[:, 11] = True, True
    expected = np.where(observed, values, np.nan)
    for line in (expected[w, :, c] for w in range(40) for c in range(2)):
        for step in (season, 1):
            for row in range(step, 30):
                line[row] = line[row - step] if np.isnan(line[row]) else line[row]
            for row in reversed(range(30 - step)):
                line[row] = line[row + step] if np.isnan(line[row]) else line[row]
    np.testing.assert_array_equal(filled(torch.tensor(values), torch.tensor(observed), season), expected)


@pytest.mark.parametrize(("lookback", "seasons"), [(200, (24,)), (450, (24, 168)), (400, (7, 365))])
def test_many_long_windows_in_torch_equal_each_alone_in_numpy(lookback, seasons):
    random = np.random.default_rng(lookback)
    spec = ModelSpec("smoothing", 1, lookback, 5, known=1, quantiles=(0.1, 0.5, 0.9), seasons=seasons)
    stored = matrices(spec, random.random((3, len(RANGES) + 1)))
    bank = Bank(spec, stored | {"prior": np.ones(3), "worth": np.array(24)})
    windows, known = (
        random.normal(size=(64, rows, 1)).astype(np.float32) for rows in (lookback, lookback + 5)
    )
    observed = np.arange(lookback)[:, None] >= random.integers(2, size=(64, 1, 1)) * 100
    given = windows, observed, known, np.full((64, 1, 1), -20, np.float32)
    together = in_torch(bank, torch.float32)(*map(torch.from_numpy, given))
    alone = [bank(*(own[[window]] for own in given))[0] for window in range(64)]
    np.testing.assert_allclose(together, alone, atol=2e-3)
