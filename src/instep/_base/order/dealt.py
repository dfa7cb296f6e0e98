"""The order of rows that stay where they are: each rank holds one stretch of the row numbers.

A plain shuffle would give a rank a random share of each batch, and every step would wait for the largest.
So the numbers are cut into lanes, and an epoch's positions are dealt to the lanes as in `blocks.py`.

Any run of positions is then spread evenly over any stretch of numbers. `Order` shuffles each lane.
The number of ranks does not enter.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from instep._base.order.batches import Order
from instep._base.order.blocks import deal, reversed_bits
from instep._base.order.permutation import derive_seed

_MOST_LANE_BITS = 12
_LONGEST_RUN = 64


@dataclass(frozen=True)
class DealtOrder(Order):
    @cached_property
    def _lane_of(self) -> NDArray[np.uint16]:
        bits = min(_MOST_LANE_BITS, max(self.count.bit_length() - 1, 0) * 2 // 3)
        return reversed_bits(1 << bits)

    def samples(self, epoch: int, positions: range) -> NDArray[np.int64]:
        if not positions:
            return np.empty(0, np.int64)
        epoch, lanes = epoch * self.shuffle, len(self._lane_of)
        depth, sizes = self.count // lanes, deal(self.count, lanes)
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
