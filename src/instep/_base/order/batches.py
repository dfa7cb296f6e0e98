"""An epoch as a row of positions, cut into global batches, each cut again among the ranks."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from instep._base.order.permutation import Permutation, derive_seed

_PAGE = 1024


def share(whole: range, part: int, parts: int) -> range:
    """One of `parts` contiguous pieces of `whole`. Their sizes differ by one at most, larger ones first."""
    size, larger = divmod(len(whole), parts)
    start = whole.start + part * size + min(part, larger)
    return range(start, start + size + (part < larger))


@dataclass(frozen=True)
class Order:
    """The order of `count` samples in every epoch. It does not depend on the number of ranks.

    The shuffle moves runs of `run_length` consecutive samples. Where runs begin changes with the epoch.
    """

    count: int
    batch_size: int
    seed: int = 0
    shuffle: bool = True
    run_length: int = 1

    def __post_init__(self) -> None:
        if self.count < 0 or self.batch_size < 1 or self.run_length < 1:
            raise ValueError(f"{self} needs count >= 0, batch_size >= 1 and run_length >= 1")

    @property
    def steps(self) -> int:
        """Batches in an epoch, on every rank. The last may be short."""
        return -(-self.count // self.batch_size)

    def batch(self, step: int) -> range:
        """The positions of one global batch."""
        if not 0 <= step < self.steps:
            raise IndexError(f"step {step} is not among the epoch's {self.steps}")
        return range(step * self.batch_size, min((step + 1) * self.batch_size, self.count))

    def samples(self, epoch: int, positions: range) -> NDArray[np.int64]:
        """The sample numbers that stand at these positions in this epoch."""
        at = np.arange(positions.start, positions.stop, positions.step, dtype=np.int64)
        if not self.shuffle or not at.size:
            return at
        whole_runs = self.count // self.run_length
        run, within = np.divmod(at, self.run_length)
        movable = run < whole_runs
        page = int(run[0]) // _PAGE
        if page == int(run[-1]) // _PAGE:
            run[movable] = _shuffled_page(whole_runs, self.seed, epoch, page)[run[movable] % _PAGE]
        else:
            run[movable] = Permutation(whole_runs, self.seed, epoch)(run[movable])
        rotation = derive_seed(self.seed, epoch, "rotation") % self.count
        return (run * self.run_length + within + rotation) % self.count


@lru_cache(maxsize=2)
def _shuffled_page(runs: int, seed: int, epoch: int, page: int) -> NDArray[np.int64]:
    """Many small batches lie in one page, and the permutation costs little more for a page than for one."""
    return Permutation(runs, seed, epoch)(np.arange(page * _PAGE, min((page + 1) * _PAGE, runs)))
