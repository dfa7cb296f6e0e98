"""Records whose modes are known in closed form, at 50 rows a second."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

MODES = [(0.4, 0.06), (0.7, 0.04)]


def pole(hertz, damping):
    """For each row."""
    return 2 * np.pi * hertz * (1j - damping / np.sqrt(1 - damping**2)) / 50


def shapes(modes, channels):
    rng = np.random.default_rng(channels)
    return rng.normal(size=(len(modes), channels)) * np.exp(1j * rng.normal(0, 0.3, (len(modes), channels)))


def ringdown(modes=MODES, channels=8, rows=1000):
    return (np.exp(np.arange(rows)[:, None] * [pole(*mode) for mode in modes]) @ shapes(modes, channels)).real


def ambient(modes=MODES, channels=8, rows=20_000, seed=0):
    rng = np.random.default_rng(seed)
    kicks = rng.normal(size=(len(modes), rows)) + 1j * rng.normal(size=(len(modes), rows))
    waves = [lfilter([1], [1, -np.exp(pole(*mode))], own) for mode, own in zip(modes, kicks, strict=True)]
    return (np.transpose(waves) @ shapes(modes, channels)).real


def noisy(values, noise=0.05, seed=0):
    return values + noise * values.std(axis=0) * np.random.default_rng([seed, 1]).normal(size=values.shape)


def frame(values, step="20ms"):
    times = pd.date_range("2024-01-01", periods=len(values), freq=step)
    names = [f"f_{bus + 1}" for bus in range(values.shape[1])]
    return pd.DataFrame(60 + 0.01 * values, times, names).reset_index(names="time")
