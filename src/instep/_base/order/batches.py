"""An epoch as a row of positions, cut into global batches, each cut again among the ranks."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property, lru_cache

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
class Schedule:
    """Positions `start` to `count` in global batches of `batch_size`. Each of `ranks` is to get one."""

    count: int
    batch_size: int
    _: KW_ONLY
    ranks: int = 1
    drop_last: bool = False
    start: int = 0

    @cached_property
    def steps(self) -> int:
        """The last batch may be short. If it is too short for the ranks, it joins the one before it."""
        full, rest = divmod(self.count - self.start, self.batch_size)
        return full + (not self.drop_last and rest > 0 and (rest >= self.ranks or not full))

    def batch(self, step: int) -> range:
        """The positions of one global batch."""
        if not 0 <= step < self.steps:
            raise IndexError(f"step {step} is not among the epoch's {self.steps}")
        start = self.start + step * self.batch_size
        takes_the_rest = step == self.steps - 1 and not self.drop_last
        return range(start, self.count if takes_the_rest else start + self.batch_size)

    def step_at(self, position: int) -> int:
        """The step that holds this position, or else the nearest."""
        return max(0, min((position - self.start) // self.batch_size, self.steps - 1))


@dataclass(frozen=True)
class Order(Schedule):
    """The order of `count` samples in every epoch. It does not depend on the number of ranks.

    The shuffle moves runs of `run_length` consecutive samples. Where runs begin changes with the epoch.
    """

    seed: int = 0
    shuffle: bool = True
    run_length: int = 1

    def __post_init__(self) -> None:
        if self.count < 0 or self.batch_size < 1 or self.run_length < 1:
            raise ValueError(f"{self} needs count >= 0, batch_size >= 1 and run_length >= 1")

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
