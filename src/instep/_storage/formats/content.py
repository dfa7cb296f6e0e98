"""What a generated file holds: a pure function of the seed and the file's number."""

import math
from collections.abc import Callable, Iterator
from statistics import NormalDist

import numpy as np

from instep._base.order import derive_seed
from instep._storage.workloads.parameters import LARGEST_SAMPLE, Workload

_CHUNK_BYTES = 2**18


class Content:
    """`samples` images of `height` x `width` random bytes, which neither compress nor repeat."""

    def __init__(
        self, workload: Workload, number: int, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self._on_progress = on_progress
        root = math.sqrt(workload.record_length)
        self.side = int(root)
        self.height, self.width = (
            _draw_side(self.side, workload.record_length_stdev / (2 * root), workload.seed, number, axis)
            for axis in range(2)
        )
        self.samples = workload.num_samples_per_file
        self.sample_bytes = self.height * self.width
        self.total_bytes = self.samples * self.sample_bytes
        self._seed = derive_seed(workload.seed, number, self.height, self.width, self.samples)
        self._generator: np.random.SFC64 | None = None

    def take(self, count: int) -> memoryview:
        """The next bytes of the file's random stream."""
        self._on_progress()
        self._generator = self._generator or np.random.SFC64(self._seed)
        return _raw_bytes(self._generator, count)

    def chunks(self, count: int) -> Iterator[memoryview]:
        for done in range(0, count, _CHUNK_BYTES):
            yield self.take(min(_CHUNK_BYTES, count - done))

    def signature(self) -> bytes:
        """The start of the stream, by which datagen knows a file as its own."""
        return _raw_bytes(np.random.SFC64(self._seed), min(16, self.sample_bytes)).tobytes()


def _raw_bytes(generator: np.random.SFC64, count: int) -> memoryview:
    return generator.random_raw(-(-count // 8)).view(np.uint8)[:count].data


def _draw_side(mean: int, spread: float, *key: int) -> int:
    if not spread:
        return mean
    uniform = ((derive_seed(*key, "side") >> 11) + 0.5) / 2**52
    return min(max(1, int(NormalDist(mean, spread).inv_cdf(uniform))), math.isqrt(LARGEST_SAMPLE))
