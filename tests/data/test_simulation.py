import json

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from instep import InputError
from instep._cli.main import main
from instep._data import ReadOptions, read, simulate_climate, simulate_grid
from instep._data.simulation.grid import integrate
from instep._data.simulation.swing import RATE, Network, built_in_graph


@pytest.fixture(scope="module")
def network():
    return Network.on(built_in_graph(5), np.random.default_rng(0))


def linearised(network):
    """The Jacobian at rest, differentiated by hand from the equations in swing.py's docstring."""
    angle, _, voltage = network.rest[..., 0]
    lines, apart = network.susceptance.toarray(), angle[:, None] - angle
    cos, sin, own = lines * np.cos(apart), lines * np.sin(apart), np.diag
    one, none = np.eye(len(angle)), np.zeros_like(lines)
    power_by_angle = voltage[:, None] * (own(cos @ voltage) - cos * voltage)
    power_by_voltage = own(sin @ voltage) + voltage[:, None] * sin
    support_by_angle = network.reactance * (sin * voltage - own(sin @ voltage))
    support_by_voltage = network.reactance * (cos - own(lines.sum(axis=1)))
    return np.vstack(
        [
            np.hstack([none, one, none]),
            -np.hstack([power_by_angle, network.damping * one, power_by_voltage]) / network.inertia,
            np.hstack([support_by_angle, none, support_by_voltage - one]) / network.lag,
        ]
    )


def swings(eigenvalues):
    upper = eigenvalues[eigenvalues.imag > 0.5]
    return upper[np.argsort(upper.imag)]


def test_the_modes_of_the_motion_are_those_of_the_linearised_system(network):
    nudges = [[(0, bus, 1e-5), (5, bus, -1e-5)] for bus in range(5)]
    motion = (integrate(network, nudges, 300) - network.rest)[10:].reshape(290, 15, 5).transpose(1, 2, 0)
    operator = np.linalg.lstsq(motion[..., :-1].reshape(15, -1).T, motion[..., 1:].reshape(15, -1).T)[0]
    found = swings(np.log(np.linalg.eigvals(operator).astype(complex)) * RATE)
    expected = swings(np.linalg.eigvals(linearised(network)))
    assert len(expected) == 4
    np.testing.assert_allclose(found.imag, expected.imag, rtol=1e-3)
    np.testing.assert_allclose(found.real, expected.real, rtol=1e-2)


def test_a_large_step_follows_scipys_integrator_and_settles_by_the_droop(network):
    load = np.array([[0], [2.0], [0], [0], [0]])
    states = integrate(network, [[(0, 1, 2.0)]], 30 * RATE)
    exact = solve_ivp(
        lambda _, y: network.rates(y.reshape(3, 5, 1), load).ravel(),
        (0, 2),
        network.rest.ravel(),
        rtol=1e-9,
        atol=1e-9,
    )
    np.testing.assert_allclose(states[2 * RATE - 1].ravel(), exact.y[:, -1], atol=1e-3)
    np.testing.assert_allclose(states[-1, 1], -2 / network.damping.sum(), rtol=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_the_built_in_network_is_stable_with_modes_like_a_real_grids(seed):
    eigenvalues = np.linalg.eigvals(linearised(Network.on(built_in_graph(68), np.random.default_rng(seed))))
    assert (
        np.sort(eigenvalues.real)[-2] < -0.01 and eigenvalues.real.max() < 1e-9
    )  # all angles may turn together
    assert 1 < eigenvalues.imag.max() / (2 * np.pi) < 3


def test_grid_scenarios_read_back_with_their_graph(tmp_path):
    (graph := tmp_path / "graph.csv").write_text("from,to,cost\n0,1,1\n1,2,1\n2,3,1\n")
    simulate_grid(tmp_path / "three", 3, rows=100, graph=graph)
    simulate_grid(tmp_path / "two", 2, rows=100, graph=graph)
    dataset = read(tmp_path / "three")
    assert (dataset.kind, dataset.values.shape, dataset.step_seconds) == ("grid", (300, 8), 0.02)
    assert dataset.notes == ["This data is synthetic."] and 0 < np.abs(dataset.values[:, :4] - 60).max() < 0.5
    np.testing.assert_array_equal(
        dataset.adjacency, read(tmp_path / "two", ReadOptions(graph=graph)).adjacency
    )
    np.testing.assert_allclose(dataset.values[:200], read(tmp_path / "two").values, rtol=1e-14)
    assert not np.allclose(dataset.values[:100], dataset.values[100:200], rtol=1e-6)


def test_climate_months_read_back_and_neighbours_are_alike(tmp_path):
    simulate_climate(tmp_path, 2, stations=30, start="2021-01")
    dataset = read(tmp_path)
    assert (dataset.kind, dataset.series, dataset.values.shape) == (
        "climate",
        ["202101", "202102"],
        (744 + 672, 60),
    )
    assert dataset.notes == ["This data is synthetic."] and (dataset.features, dataset.season) == (2, 24)
    alike = np.corrcoef(dataset.values[:, 30:].T)
    assert alike[np.triu(dataset.adjacency, 1) > 0].mean() > alike[dataset.adjacency == 0].mean() + 0.3


def test_nothing_is_overwritten_or_half_written(tmp_path):
    (tmp_path / "mine").write_text("keep")
    with pytest.raises(InputError, match="never overwritten"):
        simulate_climate(tmp_path, 1, stations=2)
    with pytest.raises(InputError, match="`scenarios` is 0"):
        simulate_grid(tmp_path / "new", 0)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_the_command_says_that_the_data_is_synthetic(instep_command, tmp_path):
    done = instep_command("simulate", "grid", "--scenarios", 1, "--rows", 20, "--out", tmp_path / "grid")
    assert "synthetic" in done.stdout and read(tmp_path / "grid").values.shape == (20, 136)


def simulated(folder, flags):
    assert main(["simulate", "grid", "--buses", "5", "--out", str(folder), *flags.split()]) == 0
    return read(folder), json.loads((folder / "_truth.json").read_text())


def test_the_true_modes_and_events_lie_beside_the_data(tmp_path):
    dataset, truth = simulated(tmp_path, "--scenarios 2 --rows 400 --events 1")
    poles = swings(
        np.linalg.eigvals(linearised(Network.on(built_in_graph(5), np.random.default_rng([0, 0]))))
    )
    np.testing.assert_allclose([m["frequency_hz"] for m in truth["modes"]], poles.imag / (2 * np.pi), 1e-6)
    np.testing.assert_allclose([m["damping_ratio"] for m in truth["modes"]], -poles.real / abs(poles), 1e-5)
    assert [event["series"] for event in truth["events"]] == dataset.series
    for event, frequency in zip(truth["events"], dataset.values.reshape(2, 400, 10)[..., :5], strict=True):
        moved = np.abs(frequency - 60)
        first = np.argmax(moved.max(axis=1) > 1e-9)
        assert (first, moved[first].argmax() + 1) == (round(event["time"] * RATE), event["bus"])


def test_noise_and_dropouts_are_as_large_as_asked_and_leave_the_motion_alone(tmp_path):
    flags = "--scenarios 1 --rows 3000 --events 0 --ambient 0.1"
    clean, truth = simulated(tmp_path / "clean", flags)
    noisy, _ = simulated(tmp_path / "noisy", f"{flags} --noise 0.05 --dropouts 0.1")
    assert truth["events"] == [] and 0.08 < 1 - noisy.observed.mean() < 0.12
    errors = (noisy.values - clean.values).std(axis=0, where=noisy.observed) / clean.values.std(axis=0)
    np.testing.assert_allclose(errors, 0.05, rtol=0.06)


def test_a_forced_load_leaves_its_own_frequency(tmp_path):
    dataset, truth = simulated(tmp_path, "--scenarios 1 --rows 1500 --events 0 --forced 0.8 --forced-bus 2")
    spectrum = np.abs(np.fft.rfft(dataset.values[-500:, 1] - 60))
    assert spectrum.argmax() == 8 and truth["forced"] == {"frequency_hz": 0.8, "bus": 2}


@pytest.mark.parametrize("flag", ["--noise=nan", "--dropouts=0.9", "--forced=25", "--forced-bus=69"])
def test_a_disturbance_out_of_range_is_refused(flag, tmp_path, capsys):
    assert main(["simulate", "grid", flag, "--out", str(tmp_path / "new")]) == 2
    assert flag.split("=")[0] in capsys.readouterr().err and not list(tmp_path.iterdir())
