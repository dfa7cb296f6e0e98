import json
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import instep
from instep._cli.main import main
from instep._data import read
from instep._models.modal.delays import delay_gram, interpolated
from tests.dynamics.records import MODES, ambient, frame, noisy, ringdown, shapes

KEYS = ("frequency_hz", "damping_ratio")


def figures(result, suffix=""):
    """Slowest first."""
    found = sorted(result["modes"], key=lambda mode: mode["frequency_hz"])
    return np.reshape([[mode[key + suffix] for key in KEYS] for mode in found], (-1, 2))


def assert_finds(result, modes=MODES, hertz=0.005, damping=0.005):
    found = figures(result)
    assert found.shape == np.shape(modes), found
    np.testing.assert_allclose(found[:, 0], np.transpose(modes)[0], rtol=hertz)
    np.testing.assert_allclose(found[:, 1], np.transpose(modes)[1], atol=damping)


def test_a_noise_free_ringdown_gives_its_modes_shapes_and_energies():
    result = instep.modes(frame(values := ringdown()))
    assert_finds(result, hertz=1e-6, damping=1e-6)
    by_frequency = sorted(result["modes"], key=lambda mode: mode["frequency_hz"])
    for mode, true in zip(by_frequency, shapes(MODES, 8), strict=True):
        shape = [s["amplitude"] * np.exp(1j * np.radians(s["phase_degrees"])) for s in mode["shape"].values()]
        np.testing.assert_allclose(np.divide(shape, shape[0]), true / true[0], rtol=1e-4)
    alone = ringdown([MODES[0], (5, 0.999999)])[1:]
    share = np.mean((alone**2).mean(axis=0) / values.var(axis=0))
    assert by_frequency[0]["energy"] == pytest.approx(share, rel=0.05)


@pytest.mark.parametrize(("channels", "noise"), [(1, 0.05), (3, 0.2), (40, 0.01), (40, 0.5)])
def test_noise_adds_no_mode_to_a_ringdown(channels, noise):
    assert_finds(instep.modes(frame(noisy(ringdown(channels=channels), noise))))


@pytest.mark.parametrize(
    "record",
    [
        lambda seed: noisy(ringdown(channels=3, rows=400), 0.1, seed),
        pytest.param(
            lambda seed: noisy(ambient(channels=3, rows=5000, seed=seed), 0.05, seed), marks=pytest.mark.slow
        ),
    ],
    ids=["ringdown", "ambient"],
)
@pytest.mark.slow
def test_the_error_bars_hold_nine_times_in_ten(record):
    results = [instep.modes(frame(record(seed))) for seed in range(40)]
    held = [abs(figures(own) - MODES) <= figures(own, "_error") for own in results if len(own["modes"]) == 2]
    assert len(held) >= 38 and 0.83 < np.mean(held) < 0.97


def test_a_quiet_start_is_left_out_and_each_event_begins_a_stretch():
    values = np.zeros((2000, 8))
    values[300:] += ringdown(rows=1700)
    values[1100:] += 1 - 0.7 * ringdown(rows=900)
    result = instep.modes(frame(noisy(values)))
    assert_finds(result)
    starts = [pd.Timestamp(stretch["start"]) - pd.Timestamp("2024") for stretch in result["stretches"]]
    np.testing.assert_allclose([start.total_seconds() for start in starts], [6, 22], atol=0.1)


def test_dropouts_spikes_and_a_frozen_channel_do_not_bend_the_modes():
    values, rng = noisy(ringdown(), 0.02), np.random.default_rng(0)
    for row, channel in zip(rng.integers(1000, size=60), rng.integers(8, size=60), strict=True):
        values[row : row + 15, channel] = np.nan
    values[130:160] = np.nan
    values[700:, 2], values[400, 5] = 0.1, 30
    result = instep.modes(frame(values))
    assert_finds(result, hertz=0.001, damping=0.001)
    assert result["method"] == "ring-down" and "of f_3 for missing: the reading froze" in result["notes"][-1]


def test_fast_sampling_hides_no_slow_mode():
    slow = [(hertz / 20, damping) for hertz, damping in MODES]
    assert_finds(instep.modes(frame(noisy(ringdown(slow, 2, 20_000), 0.5), "1ms")))


def test_growing_and_forced_oscillations_are_named(tmp_path, capsys):
    forced = ambient(MODES[:1]) + 10 * ringdown([(1.2, 0)], rows=20_000)
    for values, word in ((ringdown([(0.5, -0.02)]), "growing"), (forced, "sustained")):
        frame(noisy(values)).to_parquet(path := tmp_path / "record.parquet")
        assert main(["modes", str(path)]) == 0
        assert capsys.readouterr().out.count(word) == 1


@pytest.mark.slow
def test_a_sliding_window_shows_damping_fall():
    values = np.vstack(
        [ambient([(0.7, damping)], 3, 15_000, seed) for seed, damping in enumerate((0.08, 0.02))]
    )
    windows = instep.modes(frame(noisy(values)), window="5min", every=15_000)["windows"]
    assert [window["start"][11:19] for window in windows] == ["00:00:00", "00:05:00"]
    np.testing.assert_allclose([figures(window)[0, 1] for window in windows], [0.08, 0.02], atol=0.015)


def test_a_window_in_which_nothing_moves_has_no_mode():
    windows = instep.modes(frame(np.vstack([np.zeros((400, 8)), ringdown(rows=400)])), window=400, every=400)[
        "windows"
    ]
    assert [len(window["modes"]) for window in windows] == [0, 2]


@pytest.mark.parametrize("memory", [0, 0.9, 1])
@pytest.mark.parametrize("shape", [(64, 3), (300, 1), (300, 30), (1000, 4), (5000, 2)])
def test_white_noise_red_noise_and_a_random_walk_have_no_mode(memory, shape):
    for seed in range(3):
        values = lfilter([1], [1, -memory], np.random.default_rng(seed).normal(size=shape), axis=0)
        assert instep.modes(values)["modes"] == []


def test_a_simulated_grid_gives_its_true_modes(tmp_path):
    flags = "--scenarios 2 --rows 1000 --buses 4 --events 1 --noise 0.01 --dropouts 0.03"
    assert main(["simulate", "grid", "--out", str(tmp_path), *flags.split()]) == 0
    true = figures(json.loads((tmp_path / "_truth.json").read_text()))
    assert_finds(instep.modes(tmp_path), true, hertz=0.01)


@pytest.mark.slow
def test_the_real_scenarios_keep_their_modes_under_noise(real_data):
    values = read(real_data / "grid/scenarios").values.reshape(10, 300, -1)
    parts = [frame(noisy(own, 0.01, seed)).assign(series=f"s{seed}") for seed, own in enumerate(values)]
    strongest = instep.modes(pd.concat(parts))["modes"][:2]
    assert_finds({"modes": strongest}, [(0.427, 0.077), (0.662, 0.053)], hertz=0.02, damping=0.01)


def test_a_dead_channel_and_a_band_too_wide_are_told_of_and_the_rest_is_answered():
    result = instep.modes(frame(noisy(ringdown())).assign(dead=60.0), band=(0.01, 40))
    assert_finds(result)
    assert result["band_hz"] == [0.1, 25] and "dead" not in result["modes"][0]["shape"]
    for words in ("Left out dead", "nothing above 25 Hz", "lasts 20 s"):
        assert words in " ".join(result["notes"])
    assert_finds(instep.modes(frame(ringdown()), band="0.5,2"), MODES[1:])


@pytest.mark.parametrize(
    ("rows", "settings", "words"),
    [
        (20, {}, "at most 20 rows in one stretch, and modes needs 32"),
        (100, {"band": "0.1,0.5"}, "lasts 2 s.*over 4 s"),
        (100, {"band": (30, 40)}, "50 rows a second.*above 25 Hz"),
        (100, {"band": "2,1"}, "the lower first"),
        (100, {"window": "1min"}, "3,000 rows, and the longest stretch has 100"),
        (100, {"window": 5}, "at least 32"),
        (100, {"every": 5}, "needs `window`"),
        (100, {"bands": "1,2"}, "Did you mean 'band'"),
        (100, {"report": "data.csv"}, "ends in .html"),
    ],
)
def test_what_cannot_be_answered_is_refused_with_the_numbers(rows, settings, words):
    with pytest.raises(instep.InputError, match=words):
        instep.modes(frame(ringdown(rows=rows)), **settings)


def test_only_an_earlier_report_is_replaced(tmp_path):
    (mine := tmp_path / "mine.html").write_text("keep")
    with pytest.raises(instep.InputError, match="did not write it"):
        instep.modes(frame(ringdown()), report=mine)
    for values in (ringdown(), np.random.default_rng(0).normal(size=(100, 2))):
        instep.modes(frame(values), report=tmp_path / "modes.html")
    assert mine.read_text() == "keep" and "No oscillation" in (tmp_path / "modes.html").read_text()


@pytest.mark.slow
def test_two_ranks_give_the_answer_of_one(instep_command, tmp_path):
    frame(noisy(ambient())).to_parquet(path := tmp_path / "record.parquet")
    command = [sys.executable, "-m", "instep", "modes", path, "--json"]
    shown = instep_command("run", "-n", 2, "--", *command, cwd=tmp_path).stdout
    together = json.loads(shown)
    for suffix in ("", "_error"):
        np.testing.assert_allclose(figures(together, suffix), figures(instep.modes(path), suffix), rtol=1e-7)


def test_the_gram_matrix_of_delays_is_the_plain_sum():
    rows = np.random.default_rng(0).normal(size=(50, 3))
    windows = np.lib.stride_tricks.sliding_window_view(rows, 7, axis=0)
    windows = (windows - windows.mean(axis=0)).reshape(-1, 7)
    np.testing.assert_allclose(delay_gram([rows], 7), windows.T @ windows / len(windows), atol=1e-12)


def test_a_gap_in_a_wave_is_filled_with_the_wave():
    wave = np.cos(0.3 * np.arange(100))[:, None] * [1, 2] + 5
    seen = np.ones(wave.shape, bool)
    seen[:3, 0] = seen[40:50] = seen[-2:, 1] = False
    weights = np.convolve([1, -2 * np.cos(0.3), 1], [-1, 1])
    np.testing.assert_allclose(interpolated(wave * seen, seen, weights), wave, atol=0.02)
