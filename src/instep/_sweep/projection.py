"""Step time at rank counts that were not run, from measured costs and a network's two figures.

With P ranks, each on a link of its own, b windows on each, and a gradient of G bytes:

    step = fixed + per_window * b                       fitted to the measured steps, less their reductions
         + 2 (P - 1) / P * (G / bandwidth + handling)   a rank sends that share of G; handling is measured
         + hops * latency                               2 (P - 1) on gloo's ring; 2 log2 P for NCCL and MPI
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, linear_regression, median
from typing import Any

from instep._base.errors import InputError
from instep._report.diagnosis import phase_means, seconds_crowded_out
from instep._report.record import dig, figure, windows_in_an_epoch
from instep._report.units import duration, prefixed

RANK_COUNTS = tuple(2**power for power in range(11))
PAYLOAD = 1448 / 1514  # of an Ethernet frame that carries TCP
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_NUMBER = r"(\d+\.?\d*|\.\d+)\s*"
_BANDWIDTH = re.compile(_NUMBER + r"([kKmMgGtT]?)((?i:bit(?:/s)?)|bps|b/s|B/s)")
_LATENCY = re.compile(_NUMBER + "(ns|[u\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}]s|ms|s)")


@dataclass(frozen=True)
class Network:
    bits_per_second: float = 100e9
    latency_seconds: float = 10e-6

    @classmethod
    def parse(cls, text: str) -> "Network":
        """From BANDWIDTH or BANDWIDTH,LATENCY, such as 25Gbit,30us."""
        first, comma, second = (part.strip() for part in text.partition(","))
        bandwidth, latency = _BANDWIDTH.fullmatch(first), _LATENCY.fullmatch(second)
        if not bandwidth or not 0 < float(bandwidth[1]) < math.inf or (comma and not latency):
            raise InputError(
                f"--network is {text!r}. Give a link's bandwidth and one-way latency with their units, "
                "such as 100Gbit,10us or 1.25GB/s,0.1ms."
            )
        bits = float(bandwidth[1]) * _PREFIXES[bandwidth[2].lower()] * (8 if bandwidth[3] == "B/s" else 1)
        if not latency:
            return cls(bits)
        return cls(bits, float(latency[1]) * {"ns": 1e-9, "ms": 1e-3, "s": 1}.get(latency[2], 1e-6))

    def __str__(self) -> str:
        return f"{prefixed(self.bits_per_second, 'bit/s')} with a latency of {duration(self.latency_seconds)}"


@dataclass(frozen=True)
class Step:
    """A step of a mean batch of `windows`, over all ranks."""

    ranks: int
    windows: float
    compute: float
    reduce: float

    @property
    def windows_per_second(self) -> float:
        return self.windows / (self.compute + self.reduce)


@dataclass(frozen=True)
class Costs:
    fixed: float
    per_window: float
    handling: float  # seconds to copy and add one gradient within a host
    gradient_bytes: float
    ring: bool
    sizes: int  # how many batch sizes a rank the fit saw; with one, `fixed` cannot be told and is 0
    misfit: float = 0.0  # the largest relative distance of a measured step from the line

    def step(self, ranks: int, windows: float, network: Network) -> Step:
        compute = self.fixed + self.per_window * max(windows / ranks, 1)
        wire = 8 * self.gradient_bytes / (network.bits_per_second * PAYLOAD)
        hops = 2 * (ranks - 1) if self.ring else 2 * math.ceil(math.log2(ranks))
        return Step(
            ranks, windows, compute, _sent(ranks) * (wire + self.handling) + hops * network.latency_seconds
        )


def measured_step(result: Mapping[str, Any]) -> Step | None:
    """A finished run's usual step. None for a model that is solved, and so takes no steps."""
    batch, windows = figure(result, "config", "batch_size"), windows_in_an_epoch(result)
    epochs = [seconds for epoch in result.get("history") or [] if (seconds := figure(epoch, "train_seconds"))]
    ranks = result.get("ranks") or []
    trained = sum(figure(rank, "windows") or 0 for rank in ranks)
    if not (batch and windows and epochs and trained and figure(result, "speed", "gradient_bytes")):
        return None
    steps = math.ceil(windows / batch)
    # The first epoch pays for compilation and caches.
    whole = median(epochs[1:] or epochs) / steps
    # A resumed run's clock and window count both start at its resumption.
    reduce = (
        phase_means(ranks).get("communicate", 0.0) / (steps * trained / windows) if len(ranks) > 1 else 0.0
    )
    reduce = min(reduce, 0.99 * whole)  # the phase also holds the first epoch's and validation's reductions
    return Step(len(ranks), windows / steps, whole - reduce, reduce)


def is_crowded(result: Mapping[str, Any]) -> bool:
    """Whether a host ran more threads than it has cores, or other programs took them."""
    if seconds_crowded_out(result.get("ranks") or []):
        return True
    threads: Counter[str] = Counter()
    for rank in result.get("ranks") or []:
        threads[rank.get("host")] += rank.get("threads") or 1
    cores = figure(result, "system", "cores")
    return bool(cores and threads and max(threads.values()) > cores)


def fit_costs(results: Sequence[Mapping[str, Any]]) -> Costs | None:
    """From runs of one model at any rank counts and batch sizes."""
    usable = [(r, step) for r in results if not is_crowded(r) and (step := measured_step(r))]
    if not usable:
        return None
    by_size: dict[float, list[float]] = {}
    for _, step in usable:
        by_size.setdefault(round(step.windows / step.ranks, 3), []).append(step.compute)
    fixed, per_window = _line(list(by_size), [median(seconds) for seconds in by_size.values()])
    # Across hosts the measured reduction holds that network's time, which the given network's replaces.
    within_host = [
        step.reduce / _sent(step.ranks)
        for result, step in usable
        if step.ranks > 1 and len({rank.get("host") for rank in result["ranks"]}) == 1
    ]
    last = usable[-1][0]
    ring = dig(last, "system", "backend") not in ("nccl", "mpi")
    handling = median(within_host) if within_host else 0.0
    misfit = max(abs(median(times) / (fixed + per_window * size) - 1) for size, times in by_size.items())
    return Costs(fixed, per_window, handling, last["speed"]["gradient_bytes"], ring, len(by_size), misfit)


def _sent(ranks: int) -> float:
    return 2 * (ranks - 1) / ranks


def _line(sizes: Sequence[float], seconds: Sequence[float]) -> tuple[float, float]:
    """Least squares, with neither the intercept nor the slope below zero."""
    if len(sizes) > 1:
        slope, intercept = linear_regression(sizes, seconds)
        if slope <= 0:
            return fmean(seconds), 0.0
        if intercept >= 0:
            return intercept, slope
    return 0.0, sum(x * y for x, y in zip(sizes, seconds, strict=True)) / sum(x * x for x in sizes)
