"""Scenarios of random load steps, written as GridSTAGE writes them."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.io import savemat

from instep._base.errors import InputError
from instep._base.files import write_json
from instep._base.spelling import setting
from instep._data.limits import MAX_NODES
from instep._data.readers.graph_files import read_graph
from instep._data.simulation.disturbances import Disturbances
from instep._data.simulation.output import check_range, new_folder
from instep._data.simulation.swing import RATE, Network, built_in_graph

_NOMINAL_HZ = 60
_TRUTH = "_truth.json"  # readers pass over a name that starts so
_MOST_BUSES_FOR_MODES = 300  # the eigenvalues cost the cube of this
_BATCH_CELLS = 1 << 22  # scenarios are integrated together, up to this many rows times buses
_MOST_CELLS = 50_000_000  # a MAT v5 variable holds under 2 GiB


def simulate_grid(
    out: str | Path,
    scenarios: int = 10,
    *,
    rows: int = 1500,
    buses: int = 68,
    graph: str | Path | None = None,
    seed: int = 0,
    disturbances: Disturbances | None = None,
) -> None:
    """Write out/scenarioN/PMUData.mat. Scenario N is the same however many are asked for."""
    check_range("scenarios", scenarios, 1, 100_000)
    check_range("buses", buses, 2, MAX_NODES)
    check_range("seed", seed, 0, 2**63 - 1)
    adjacency = built_in_graph(buses) if graph is None else read_graph(graph)
    buses = len(adjacency)
    check_range("rows", rows, 2, _MOST_CELLS // buses)
    if not np.triu(adjacency, 1).any():
        raise InputError(f"{setting('graph', graph)} has no lines between buses. Give a graph that has.")
    disturbances = disturbances or Disturbances()
    disturbances.check(rows, buses)
    network = Network.on(adjacency, np.random.default_rng([seed, 0]))
    readme = f"Synthetic data, not measurements: {buses} buses, from instep simulate grid, seed {seed}."
    with new_folder(out, scenarios * rows * buses * 32, readme) as folder:
        together = max(1, _BATCH_CELLS // (rows * buses))
        happened = []
        for first in range(1, scenarios + 1, together):
            numbers = range(first, min(first + together, scenarios + 1))
            draws = [np.random.default_rng([seed, number]) for number in numbers]
            events = [disturbances.load_steps(network, rows, rng) for rng in draws]
            states = integrate(network, events, rows, disturbances.loads(network, rows, draws))
            for place, number in enumerate(numbers):
                name = f"scenario{number}"
                measured = disturbances.measured(_signals(states[..., place]), draws[place])
                _write(folder / name, network, measured, events[place], readme)
                happened += [
                    {"series": name, "time": row / RATE, "bus": bus + 1, "load_change": change}
                    for row, bus, change in events[place]
                ]
        modes = network.modes() if buses <= _MOST_BUSES_FOR_MODES else None
        truth = {"modes": modes, "events": happened, "forced": disturbances.forcing()}
        write_json(folder / _TRUTH, {"format": 1} | truth)


def integrate(
    network: Network, events: list[list[tuple[int, int, float]]], rows: int, loads: np.ndarray | None = None
) -> np.ndarray:
    """The states (rows, 3, buses, scenarios) from rest, under each scenario's (row, bus, change of load).

    `loads` (rows, buses, scenarios) come on top of those.
    """
    changes = defaultdict(list)
    for scenario, own in enumerate(events):
        for row, bus, change in own:
            changes[row].append((bus, scenario, change))
    state = np.repeat(network.rest, len(events), axis=2)
    load = np.zeros(state.shape[1:])
    states = np.empty((rows, *state.shape))
    for row in range(rows):
        for bus, scenario, change in changes.get(row, ()):
            load[bus, scenario] += change
        states[row] = state = network.step(state, load if loads is None else load + loads[row])
    return states


def _signals(states: np.ndarray) -> np.ndarray:
    """What a PMU gives: degrees, hertz and voltage."""
    angle, speed, voltage = states.transpose(1, 0, 2)
    return np.stack([np.degrees(angle), _NOMINAL_HZ + speed / (2 * np.pi), voltage], axis=1)


def _write(
    folder: Path, network: Network, signals: np.ndarray, events: list[tuple[int, int, float]], readme: str
) -> None:
    angle, frequency, voltage = signals.transpose(1, 0, 2)
    buses = np.arange(1, angle.shape[1] + 1)
    branches = np.empty((len(buses), 1), object)
    for bus, ends in zip(
        buses, np.split(network.susceptance.indices + 1, network.susceptance.indptr[1:-1]), strict=True
    ):
        branches[bus - 1, 0] = np.array([f"I_{bus}_{end}" for end in ends], object)
    times = np.arange(1, len(signals) + 1)[:, None] / RATE
    pmu = {"Vm": voltage, "Va": angle, "f": frequency, "fdot": np.diff(frequency, axis=0) * RATE}
    folder.mkdir()
    savemat(
        folder / "PMUData.mat",
        {
            "PMU": pmu | {"Id": branches, "TimeStamps": times},
            "PMU_SamplingFreq": float(RATE),
            "SimulationTime": len(signals) / RATE,
            "fmeas_con": np.column_stack([buses, buses, np.full(len(buses), 0.1)]),
            "synthetic": readme,
        },
    )
    steps = [
        f"At {row / RATE:.2f} s the load at bus {bus + 1} changes by {change:+.4f} per unit."
        for row, bus, change in events
    ]
    (folder / "ScenarioDescription.txt").write_text("\n".join([readme, *steps, ""]), encoding="utf-8")
