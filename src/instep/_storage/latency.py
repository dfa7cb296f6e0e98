"""Durations counted in buckets that grow by 4.4% each, so that memory is fixed and ranks can be added up."""

from collections import Counter
from math import log2

_BUCKETS_PER_DOUBLING = 16
PERCENTILES = {"p50": 50.0, "p90": 90.0, "p99": 99.0, "p99.9": 99.9, "max": 100.0}


def bucket(nanoseconds: int) -> int:
    return int(log2(nanoseconds + 1) * _BUCKETS_PER_DOUBLING)


def percentiles_ms(counts: Counter[int]) -> dict[str, float]:
    """Each percentile is the middle of its bucket. Empty if nothing was counted."""
    found: dict[str, float] = {}
    total, seen = counts.total(), 0
    for number in sorted(counts):
        seen += counts[number]
        for name, percent in PERCENTILES.items():
            if name not in found and seen * 100 >= total * percent:
                found[name] = 2 ** ((number + 0.5) / _BUCKETS_PER_DOUBLING) / 1e6
    return found
