"""Small data with a known future, and settings that train on it in a moment."""

import numpy as np
import pandas as pd

SMALL = {"model": "lstm", "lookback": 24, "horizon": 6, "epochs": 6, "batch_size": 50, "threads": 1}


def flags(**settings):
    words = []
    for name, value in settings.items():
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words


def waves(rows=600, noise=0.02, seed=0):
    """Hourly columns of very different sizes."""
    hours = np.arange(rows)
    wobble = np.random.default_rng(seed).normal(scale=noise, size=(3, rows))
    return pd.DataFrame(
        {
            "time": pd.date_range("2024-01-01", periods=rows, freq="h"),
            "load": 5000 + 800 * (np.sin(2 * np.pi * hours / 24) + wobble[0]),
            "frequency": 60 + 0.003 * (np.cos(2 * np.pi * hours / 17) + wobble[1]),
            "angle": np.sin(2 * np.pi * hours / 11) + wobble[2],
        }
    )
