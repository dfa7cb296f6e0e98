"""The order of rows that stay where they are: each rank holds one stretch of the row numbers.

A plain shuffle would give a rank a random share of each batch, and every step would wait for the largest.
So the numbers are cut into lanes, and an epoch's positions are dealt to the lanes in turn:

    lane of position p = the bits of (p mod lanes), reversed

Any run of positions is then spread evenly over any stretch of numbers. The shared order shuffles each lane.
The number of ranks does not enter.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from instep._order import Order, derive_seed

_MOST_LANE_BITS = 12
_LONGEST_RUN = 64
_LONGEST_PERIOD = 1 << 20


@dataclass(frozen=True)
class DealtOrder(Order):
    @cached_property
    def _lane_of(self) -> NDArray[np.int64]:
        bits = min(_MOST_LANE_BITS, max(self.count.bit_length() - 1, 0) * 2 // 3)
        return np.array([int(f"{place:0{bits}b}"[::-1], 2) for place in range(1 << bits)])

    def samples(self, epoch: int, positions: range) -> NDArray[np.int64]:
        if not positions:
            return np.empty(0, np.int64)
        epoch, lanes = epoch * self.shuffle, len(self._lane_of)
        depth, extra = divmod(self.count, lanes)
        sizes = depth + (self._lane_of < extra)  # Reversing bits is its own inverse.
        rounds, place = np.divmod(np.arange(positions.start, positions.stop), lanes)
        lane, first = self._lane_of[place], int(rounds[0])
        # Neighbours are unrelated rows, so a set too large for memory may be read in runs at no cost.
        run_length = min(max(1, self.count >> 20), _LONGEST_RUN)
        shuffle = Order(depth, 1, self.seed, run_length=run_length)
        shuffled = np.append(shuffle.samples(epoch, range(first, min(int(rounds[-1]) + 1, depth))), 0)
        turns = np.array([derive_seed(self.seed, epoch, "turn", number) % depth for number in range(lanes)])
        within = np.where(rounds < depth, (shuffled[rounds - first] + turns[lane]) % depth, depth)
        rotation = derive_seed(self.seed, epoch, "lanes") % self.count
        return ((np.cumsum(sizes) - sizes)[lane] + within + rotation) % self.count


@dataclass(frozen=True)
class Part:
    """The training or validation rows: how many there are, and which of them this rank holds.

    Of every `period` rows, `kept` belong to the part, evenly spaced. `upper` rounds their places up, and
    gives exactly the rows that the part with `period - kept` leaves.
    """

    total: int  # rows from which the part is drawn, on all ranks
    own: range  # of those
    offset: int = 0  # where `own` starts among this rank's rows
    kept: int = 1
    period: int = 1
    upper: bool = False

    @property
    def count(self) -> int:
        return self._among_first(self.total)

    def local_rows(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where this rank keeps the part's rows with these numbers, or -1 for those of other ranks."""
        rows = (numbers * self.period + (self.period - 1) * self.upper) // self.kept
        return np.where(
            (self.own.start <= rows) & (rows < self.own.stop), rows - self.own.start + self.offset, -1
        )

    def _among_first(self, rows: int) -> int:
        return (rows * self.kept + (self.period - 1) * (not self.upper)) // self.period


def split(counts: list[list[int]], rank: int, fraction: float) -> tuple[Part, Part]:
    """The training and validation parts, from each rank's numbers of unmarked and marked rows."""
    totals = [sum(theirs[side] for theirs in counts) for side in (0, 1)]
    starts = [sum(theirs[side] for theirs in counts[:rank]) for side in (0, 1)]
    unmarked, marked = (range(start, start + own) for start, own in zip(starts, counts[rank], strict=True))
    if not fraction or totals[0] < 2:
        return Part(totals[0], unmarked), Part(totals[1], marked, offset=len(unmarked))
    period = min(totals[0], _LONGEST_PERIOD)
    held_out = min(max(1, round(fraction * period)), period - 1)
    return (
        Part(totals[0], unmarked, kept=period - held_out, period=period),
        Part(totals[0], unmarked, kept=held_out, period=period, upper=True),
    )
