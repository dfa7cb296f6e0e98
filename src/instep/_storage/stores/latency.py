"""Durations counted in buckets that grow by 4.4% each, so that memory is fixed and ranks can be added up."""

from array import array
from collections import Counter
from collections.abc import Iterable

import numpy as np

MOST_UNCOUNTED = 4096
_BUCKETS_PER_DOUBLING = 16
PERCENTILES = {"p50": 50.0, "p90": 90.0, "p99": 99.0, "p99.9": 99.9, "max": 100.0}


class Latencies:
    """Append nanoseconds to `recent`, and `tidy` now and then. Counting each at once would slow a reader."""

    def __init__(self) -> None:
        self.recent = array("q")
        self._counts: Counter[int] = Counter()

    def tidy(self) -> None:
        if len(self.recent) >= MOST_UNCOUNTED:
            self.counts()

    def counts(self) -> Counter[int]:
        buckets = (np.log2(np.array(self.recent, np.float64) + 1) * _BUCKETS_PER_DOUBLING).astype(int)
        self._counts += Counter(dict(enumerate(np.bincount(buckets).tolist())))
        del self.recent[:]
        return self._counts


def merged(parts: Iterable[Latencies]) -> list[tuple[int, int]]:
    return list(sum((part.counts() for part in parts), Counter()).items())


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
