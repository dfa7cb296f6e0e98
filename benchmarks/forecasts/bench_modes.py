"""Modes under noise.

A ring-down is 20 s at 50 rows a second, of four modes from 0.4 to 1.5 Hz with 3% to 8% damping, on 136
channels. Noise is a share of each channel's spread. Errors are root mean squares over the modes of 50 seeds.
instep is told nothing. PyDMD is given the true order, conjugate pairs, and data with no offset. Its optimised
DMD is one fit, with no error bars. BOP-DMD adds 20 fits on bags of 80% of the rows, for error bars, and is
run on the first 5 seeds of each level. Times are CPU seconds on one thread, from an array in memory.

The ambient records are 20 minutes from `instep simulate grid --events 0 --ambient 0.1 --noise 0.01`. No
estimator can pin a mode that decays at the rate s, in T seconds, closer than about sqrt(s / T) radians a
second. That is 0.7% of the frequency of the 10-bus network's slowest mode, and 3% for the 68-bus network's.
"""

import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
from threadpoolctl import threadpool_limits

import instep
from benchmarks.harness import Figure, real_data, rival_python
from instep._data import read, simulate_grid
from instep._data.simulation.disturbances import Disturbances

MODES = np.array([(0.4, 0.06), (0.7, 0.04), (1.1, 0.08), (1.5, 0.03)])
SEEDS, BAGGED_SEEDS = 50, 5
KEYS = ("frequency_hz", "damping_ratio", "frequency_hz_error", "damping_ratio_error")


def ringdown(noise, seed):
    rng, seconds = np.random.default_rng([seed, round(100 * noise)]), np.arange(1000)[:, None] / 50
    signal = 0
    for hertz, damping in MODES:
        turn = 2 * np.pi * hertz
        pole = turn * (1j - damping / np.sqrt(1 - damping**2))
        signal += (rng.normal(size=136) * np.exp(pole * seconds + 1j * rng.normal(0, 0.3, 136))).real
    return signal + noise * signal.std(axis=0) * rng.normal(size=signal.shape)


def figures_of(data, rate=1):
    """A row for each mode. An array has no times, so its frequencies are in cycles a row."""
    found = [[mode[key] for key in KEYS] for mode in instep.modes(data)["modes"]]
    return np.reshape(found, (-1, 4)) * [rate, 1, rate, 1]


def nearest(found, hertz):
    return found[abs(found[:, 0] - np.reshape(hertz, (-1, 1))).argmin(axis=1)]


def errors(fits):
    """In percent of the frequency, and in points of damping."""
    off = np.array([nearest(fit, MODES[:, 0])[:, :2] - MODES for fit in fits])
    off[..., 0] /= MODES[:, 0]
    return 100 * np.sqrt((off**2).mean(axis=(0, 1)))


def rival(python, records, trials):
    with TemporaryDirectory() as scratch:
        np.save(path := Path(scratch, "records.npy"), records)
        script = Path(__file__).with_name("bopdmd_rival.py")
        command = ["env", "OMP_NUM_THREADS=1", python, script, path, str(2 * len(MODES)), str(trials)]
        lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    results = [json.loads(line) for line in lines if line.startswith("[")]
    return [np.transpose(result[1:]) for result in results], np.mean([result[0] for result in results])


def ringdown_figures(python):
    held, seconds = [], []
    figures_of(ringdown(0.1, 0))  # so that no time includes imports
    for noise in (0.01, 0.05, 0.2):
        records = [ringdown(noise, seed) for seed in range(SEEDS)]
        started = process_time()
        fits = [figures_of(record, rate=50) for record in records]
        own = (process_time() - started) / SEEDS
        matched = np.array([nearest(fit, MODES[:, 0]) for fit in fits])
        held.append((abs(matched[..., :2] - MODES) <= matched[..., 2:]).mean(axis=(0, 1)))
        times = []
        for name, seeds, trials in (("optimised DMD", SEEDS, 0), ("BOP-DMD", BAGGED_SEEDS, 20)):
            theirs, taken = rival(python, records[:seeds], trials)
            ours, other = errors(fits[:seeds]), errors(theirs)
            measured = "{:.2g}% and {:.2g} points, against {:.2g}% and {:.2g}".format(*ours, *other)
            what = f"{noise:.0%} noise, frequency and damping, beside {name}"
            yield Figure(what, measured, "no worse", bool((ours <= other).all()))
            times.append(taken)
        yield Figure(f"{noise:.0%} noise, seeds with just four modes", f"{sum(len(f) == 4 for f in fits)}")
        seconds.append([own, *times])
    own, plain, bagged = np.mean(seconds, axis=0)
    yield Figure("Time, beside optimised DMD", f"{own:.3f} s against {plain:.3f}: {plain / own:.1f} times")
    measured = f"{own:.3f} s against {bagged:.2f}: {bagged / own:.0f} times"
    yield Figure("Time, beside BOP-DMD", measured, "10 times faster", bagged > 10 * own)
    shares = np.mean(held, axis=0)
    measured = "{:.1%} of frequencies, {:.1%} of dampings".format(*shares)
    yield Figure("The 90% error bars hold", measured, "85% to 95%", bool((abs(shares - 0.9) <= 0.05).all()))


def ambient_figures():
    for buses in (10, 68):
        with TemporaryDirectory() as scratch:
            asked = Disturbances(events=0, ambient=0.1, noise=0.01)
            simulate_grid(scratch, 1, rows=60_000, buses=buses, disturbances=asked)
            true = json.loads(Path(scratch, "_truth.json").read_text())["modes"]
            true = np.array([[mode[key] for key in KEYS[:2]] for mode in true])
            found = figures_of(scratch)[:2]
        off = abs(found[:, :2] - (true := nearest(true, found[:, 0])))
        measured = "; ".join(
            f"{hertz:.3f} Hz off by {apart / hertz:.1%} and {100 * damping:.1f} points"
            for hertz, (apart, damping) in zip(true[:, 0], off, strict=True)
        )
        met = bool((off[:, 0] <= 0.02 * true[:, 0]).all() and (off[:, 1] <= 0.015).all())
        yield Figure(f"Ambient, {buses} buses, the two strongest", measured, "2% and 1.5 points", met)


def real_figures():
    import pandas as pd

    folder = real_data() / "grid/scenarios"
    clean, values = nearest(figures_of(folder), [0.43, 0.66]), read(folder).values.reshape(10, 300, -1)
    worst = 0
    for seed in range(5):
        noise = (
            0.01 * values.std(axis=1, keepdims=True) * np.random.default_rng(seed).normal(size=values.shape)
        )
        frame = pd.DataFrame((values + noise).reshape(3000, -1)).add_prefix("y")
        frame["time"] = np.tile(pd.date_range("2024", periods=300, freq="20ms"), 10)
        frame["series"] = np.repeat(list("abcdefghij"), 300)
        worst = np.maximum(worst, abs(nearest(figures_of(frame), clean[:, 0])[:, 0] / clean[:, 0] - 1))
    measured = "; ".join(f"{hz:.3f} Hz within {off:.1%}" for hz, off in zip(clean[:, 0], worst, strict=True))
    yield Figure(
        "The real scenarios, 1% noise, 5 seeds", measured, "3% of the clean", bool(max(worst) < 0.03)
    )


def run():
    python = rival_python("pydmd", ["pydmd==2025.8.1"])
    with threadpool_limits(1):
        yield from ringdown_figures(python)
        yield from ambient_figures()
        yield from real_figures()
        rng = np.random.default_rng(0)
        found = sum(len(figures_of(rng.normal(size=(1000, width)))) for width in [1, 4, 16, 136] * 10)
        yield Figure("Modes in 40 records of white noise", str(found), "none", not found)
