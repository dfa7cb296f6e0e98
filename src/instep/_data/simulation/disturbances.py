"""What moves a simulated grid, and what spoils its measurements."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._data.simulation.output import check_range
from instep._data.simulation.swing import RATE, Network

_ROWS_BETWEEN_STEPS = 8 * RATE
_LARGEST_STEP = 0.04  # of a bus's size
_AMBIENT_MEMORY = RATE  # rows
_BURST = 5  # rows that a dropout lasts, on average


@dataclass(frozen=True)
class Disturbances:
    """The flags of `instep simulate grid`, by their names. docs/simulate.md describes each."""

    events: int | None = None
    ambient: float = 0.0
    forced: float | None = None
    forced_bus: int = 1
    noise: float = 0.0
    dropouts: float = 0.0

    def check(self, rows: int, buses: int) -> None:
        check_range("events", self.events or 0, 0, rows)
        check_range("forced_bus", self.forced_bus, 1, buses)
        check_range("ambient", self.ambient, 0, 1)
        check_range("noise", self.noise, 0, 100)
        check_range("dropouts", self.dropouts, 0, 0.5)
        if self.forced is not None and not 0 < self.forced < RATE / 2:
            raise InputError(
                f"{setting('forced')} is {self.forced}. Give a frequency above 0 and below {RATE / 2:g} Hz, "
                f"half of the {RATE} rows a second."
            )

    def forcing(self) -> dict[str, float] | None:
        return {"frequency_hz": self.forced, "bus": self.forced_bus} if self.forced else None

    def load_steps(
        self, network: Network, rows: int, rng: np.random.Generator
    ) -> list[tuple[int, int, float]]:
        """(row, bus, change of load). Each sets a bus's load, so none piles up."""
        if self.events is None:
            times = [
                rng.integers(min(rows, RATE // 2)),
                *rng.integers(rows, size=rows // _ROWS_BETWEEN_STEPS),
            ]
        else:
            times = [int((k + rng.uniform(0.2, 0.5)) * rows / self.events) for k in range(self.events)]
        loads, sizes = np.zeros(len(network.strength)), _sizes(network)
        events = []
        for row in sorted(times):
            bus = int(rng.integers(len(loads)))
            load = rng.choice([-1, 1]) * rng.uniform(0.01, _LARGEST_STEP) * sizes[bus]
            events.append((int(row), bus, float(load - loads[bus])))
            loads[bus] = load
        return events

    def loads(self, network: Network, rows: int, draws: Sequence[np.random.Generator]) -> np.ndarray | None:
        """The ambient and forced load, (rows, buses, scenarios), with a generator for each scenario."""
        if not (self.ambient or self.forced):
            return None
        loads = np.zeros((rows, len(network.strength), len(draws)))
        if self.ambient:
            keep = np.exp(-1 / _AMBIENT_MEMORY)
            for scenario, rng in enumerate(draws):
                loads[..., scenario] = rng.normal(0, self.ambient * np.sqrt(1 - keep**2), loads.shape[:2])
            for row in range(1, rows):
                loads[row] += keep * loads[row - 1]
        if self.forced:
            loads[:, self.forced_bus - 1] += (
                np.sin(2 * np.pi * self.forced * np.arange(rows) / RATE)[:, None] / 4
            )
        return loads * _LARGEST_STEP * _sizes(network)[:, None]

    def measured(self, signals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(rows, signals, buses) as PMUs report it. A PMU that drops out loses all its signals."""
        if self.noise:
            signals = signals + self.noise * signals.std(axis=0) * rng.normal(size=signals.shape)
        if self.dropouts:
            chance = rng.random((len(signals), signals.shape[2]))
            onset = self.dropouts / (1 - self.dropouts) / _BURST
            lost = chance < self.dropouts
            for row in range(1, len(lost)):
                lost[row] = chance[row] < np.where(lost[row - 1], 1 - 1 / _BURST, onset)
            signals = np.where(lost[:, None], np.nan, signals)
        return signals


def _sizes(network: Network) -> np.ndarray:
    return np.minimum(network.strength[:, 0], 20)
