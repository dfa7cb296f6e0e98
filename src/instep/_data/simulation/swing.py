"""Swing dynamics of a lossless power network, with a machine and its voltage at each bus.

d(angle)/dt = speed
M d(speed)/dt = power - load - D speed - sum_j B_ij V_i V_j sin(angle_i - angle_j)
T dV/dt = field - V + X sum_j B_ij (V_j cos(angle_i - angle_j) - V_i)
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

RATE = 50  # rows a second
_SUSCEPTANCE = 10.0
_LARGEST_ANGLE = 0.25  # across a line at rest, in radians: well inside the stable range


@dataclass(frozen=True)
class Network:
    """A state is (3, buses, scenarios): angles, speeds in radians a second, and voltages per unit.

    The other arrays are (buses, 1).
    """

    susceptance: Any  # B, sparse
    strength: np.ndarray  # B's row sums
    inertia: np.ndarray
    damping: np.ndarray
    lag: np.ndarray
    reactance: np.ndarray
    power: np.ndarray
    field: np.ndarray
    rest: np.ndarray  # the state that holds with no load step

    @classmethod
    def on(cls, adjacency: np.ndarray, rng: np.random.Generator) -> "Network":
        """Random machines on this graph, sized to their lines so that every mode lies below 3 Hz."""
        lines = sparse.csr_array(adjacency - np.diag(np.diag(adjacency)))
        lines = lines * (_SUSCEPTANCE / lines.data.mean())
        strength = np.asarray(lines.sum(axis=1)).reshape(-1, 1)
        size = np.maximum(strength, _SUSCEPTANCE)

        def draw(low: float, high: float) -> np.ndarray:
            return rng.uniform(low, high, size.shape)

        angle = spsolve((sparse.diags(1.01 * size.ravel()) - lines).tocsc(), draw(-1, 1).ravel())[:, None]
        starts, ends = lines.nonzero()
        angle *= _LARGEST_ANGLE / np.abs(angle[starts] - angle[ends]).max()
        inertia, none = size * draw(0.008, 0.04), np.zeros(size.shape)
        rest = np.stack([angle - angle.mean(), none, draw(0.98, 1.05)])
        network = cls(
            lines, strength, inertia, inertia * draw(0.3, 0.8), draw(0.5, 2), 1 / size, none, none, rest
        )
        # The powers and fields are whatever makes this state an equilibrium.
        _, acceleration, drift = network.rates(rest, none)
        return replace(network, power=-acceleration * inertia, field=-drift * network.lag)

    def rates(self, state: np.ndarray, load: np.ndarray) -> np.ndarray:
        angle, speed, voltage = state
        cos, sin = np.cos(angle), np.sin(angle)
        # With c = B (V cos) and s = B (V sin), the sums over j are sin c - cos s, and cos c + sin s.
        c, s = self.susceptance @ (voltage * cos), self.susceptance @ (voltage * sin)
        surplus = self.power - load - self.damping * speed - voltage * (sin * c - cos * s)
        support = self.reactance * (cos * c + sin * s - self.strength * voltage)
        return np.stack([speed, surplus / self.inertia, (self.field - voltage + support) / self.lag])

    def step(self, state: np.ndarray, load: np.ndarray) -> np.ndarray:
        """One row later, by the classical Runge-Kutta method."""
        first = self.rates(state, load)
        second = self.rates(state + first / (2 * RATE), load)
        third = self.rates(state + second / (2 * RATE), load)
        fourth = self.rates(state + third / RATE, load)
        return state + (first + 2 * (second + third) + fourth) / (6 * RATE)

    def modes(self) -> list[dict[str, Any]]:
        """The oscillations about rest, slowest first. A shape is the buses' speeds, with the widest as 1."""
        buses, size = len(self.strength), 1e-6
        nudges, none = size * np.eye(3 * buses).reshape(3, buses, -1), np.zeros((buses, 1))
        jacobian = (self.rates(self.rest + nudges, none) - self.rates(self.rest - nudges, none)) / (2 * size)
        poles, vectors = np.linalg.eig(jacobian.reshape(3 * buses, -1))
        speeds = vectors[buses : 2 * buses].T
        return [
            {
                "frequency_hz": poles[k].imag / (2 * np.pi),
                "damping_ratio": -poles[k].real / abs(poles[k]),
                "shape": (speeds[k] / speeds[k, abs(speeds[k]).argmax()]).real.round(3).tolist(),
            }
            for k in np.argsort(poles.imag)
            if poles[k].imag > max(1e-3, -poles[k].real)
        ]


def built_in_graph(buses: int) -> np.ndarray:
    """A sparse, connected network of short lines: a spanning tree of scattered points, and some loops."""
    from scipy.sparse.csgraph import minimum_spanning_tree
    from scipy.spatial.distance import cdist

    points = np.random.default_rng(buses).uniform(size=(buses, 2))
    distances = cdist(points, points)
    lines = minimum_spanning_tree(distances).toarray() > 0
    lines |= lines.T
    spare = np.where(np.triu(~lines, 1), distances, np.inf)
    shortest = np.argsort(spare, axis=None, kind="stable")[: buses // 4]
    lines[np.unravel_index(shortest, spare.shape)] = True
    return (lines | lines.T).astype(np.float64)
