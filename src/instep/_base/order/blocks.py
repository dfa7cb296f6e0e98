"""A shuffle for rows on disk: long reads, bounded memory, and no rank that reads everything.

The rows are cut into *stretches*, which are read side by side, each from a random place. A *window* is the
next block of every stretch. A block is cut again into *lanes*, and the rows of a lane are shuffled. The
positions of an epoch are dealt to the lanes in turn:

    lane of position p = the bits of (p mod lanes), reversed

Any run of positions is therefore spread evenly over the halves, quarters, eighths... of the lanes. A batch
is a run of positions sorted by lane, so a rank's contiguous slice of it always comes from the same lanes, and
it reads those alone. Only row numbers enter: files, row groups and the number of ranks do not.

Without a shuffle there is one lane. With `interleave` each stretch is a lane, read in order from its start.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import shake_128

import numpy as np
from numpy.typing import NDArray

from instep._base.order.permutation import derive_seed

MOST_STRETCHES = 1 << 14
_LANES = 256
_LEAST_LANE_ROWS = 64


@dataclass(frozen=True)
class BlockOrder:
    """The order of `count` rows in every epoch. A window has `window_rows` at most, or one row a stretch."""

    count: int
    window_rows: int
    seed: int = 0
    shuffle: bool = True
    stretches: int = 16
    interleave: bool = False

    def __post_init__(self) -> None:
        if self.count < 0 or self.window_rows < 1:
            raise ValueError(f"{self} needs count >= 0 and window_rows >= 1")
        if not 1 <= self.stretches <= MOST_STRETCHES or self.stretches.bit_count() != 1:
            raise ValueError(f"{self} needs a power of two up to {MOST_STRETCHES} for stretches")

    @cached_property
    def lanes(self) -> int:
        if not self.shuffle:
            return self.stretches if self.interleave else 1
        roomy = min(self.count, self.window_rows) >= _LANES * _LEAST_LANE_ROWS
        return max(self.stretches, _LANES if roomy else 1)

    @cached_property
    def window_size(self) -> int:
        """Positions in every window but the last, which may have fewer."""
        depth = max(1, -(-self.count // self.lanes))
        windows = -(-depth // max(1, self.window_rows // self.lanes))
        return -(-depth // windows) * self.lanes

    @property
    def windows(self) -> int:
        return -(-self.count // self.window_size)

    def window(self, epoch: int, number: int) -> "Window":
        if not 0 <= number < self.windows:
            raise IndexError(f"window {number} is not among the epoch's {self.windows}")
        return Window(self, epoch, number)

    def lane_of(self, positions: NDArray[np.integer]) -> NDArray[np.uint16]:
        return reversed_bits(self.lanes)[positions & (self.lanes - 1)]

    def arrange(self, batch: range) -> NDArray[np.int64]:
        """The positions of a global batch, in the order in which ranks divide them."""
        positions = np.arange(batch.start, batch.stop)
        return positions[np.argsort(self.lane_of(positions), kind="stable")]

    def rows(self, epoch: int, batch: range) -> NDArray[np.int64]:
        """The row numbers of a global batch: the plain form of what a reader does window by window."""
        positions = self.arrange(batch)
        rows = np.empty_like(positions)
        for number in np.unique(positions // self.window_size):
            window = self.window(epoch, int(number))
            inside = positions // self.window_size == number
            at = positions[inside] - window.positions.start
            lanes = np.unique(self.lane_of(at))
            read = np.concatenate([np.arange(run.start, run.stop) for run in window.row_ranges(lanes)])
            rows[inside] = read[window.places(lanes).of(at)]
        return rows


class Window:
    """The rows that are mixed together, and the positions that they take. Lanes are given ascending."""

    def __init__(self, order: BlockOrder, epoch: int, number: int) -> None:
        start = number * order.window_size
        self.positions = range(start, min(start + order.window_size, order.count))
        self._order, self._key = order, (order.seed, epoch, number)
        self.lane_rows = deal(len(self.positions), order.lanes)
        if not order.shuffle:
            sizes = deal(order.count, order.lanes)
            self._sizes, self._starts = sizes.tolist(), (np.cumsum(sizes) - sizes).tolist()
            self._entries = [0] * order.lanes
            return
        key = order.seed, epoch
        sizes = deal(order.count, order.stretches)
        on_disk = _shuffled(order.stretches, *key, "stretches")
        starts = np.empty_like(sizes)
        starts[on_disk] = np.cumsum(sizes[on_disk]) - sizes[on_disk]
        starts += derive_seed(*key, "rotation") % order.count
        # Were all stretches read from their starts, files that are sorted alike would line up.
        entries = _draws(order.stretches, *key, "entries") % np.maximum(sizes, 1) * (order.windows > 1)
        self._sizes, self._starts, self._entries = sizes.tolist(), starts.tolist(), entries.tolist()

    def stretches_of(self, lanes: NDArray[np.integer]) -> list[int]:
        return np.unique(lanes // (self._order.lanes // len(self._sizes))).tolist()

    def row_ranges(self, lanes: NDArray[np.integer]) -> list[range]:
        """What to read for these lanes."""
        stretches = len(self._sizes)
        by_stretch = self.lane_rows.reshape(stretches, -1)
        offsets = (self.positions.start // stretches + np.cumsum(by_stretch, axis=1) - by_stretch).ravel()
        owners = lanes // by_stretch.shape[1]
        return self._ranges(
            zip(*(a.tolist() for a in (owners, offsets[lanes], self.lane_rows[lanes])), strict=True)
        )

    def later_ranges(self, lanes: NDArray[np.integer]) -> list[range]:
        """What the rest of the epoch takes from these lanes' stretches."""
        done = deal(self.positions.stop, len(self._sizes)).tolist()
        return self._ranges((at, done[at], self._sizes[at] - done[at]) for at in self.stretches_of(lanes))

    def _ranges(self, spans: Iterable[tuple[int, int, int]]) -> list[range]:
        """Row numbers for spans of (stretch, offset from its entry, length)."""
        ranges: list[range] = []
        for stretch, offset, length in spans:
            for part in _around(self._entries[stretch] + offset, length, self._sizes[stretch]):
                for run in _around(self._starts[stretch] + part.start, len(part), self._order.count):
                    joins = ranges and ranges[-1].stop == run.start
                    ranges.append(range(ranges.pop().start, run.stop) if joins else run)
        return ranges

    def places(self, lanes: NDArray[np.integer]) -> "Places":
        """Where each position's row lies in `row_ranges(lanes)`, laid end to end."""
        order, sizes = self._order, self.lane_rows
        kind: type[np.integer] = np.int32 if len(self.positions) < 2**30 else np.int64
        entries, bases = np.zeros(order.lanes, np.int64), np.zeros(order.lanes, kind)
        bases[lanes] = np.cumsum(sizes[lanes]) - sizes[lanes]
        dealt = reversed_bits(order.lanes)
        if not order.shuffle:
            return Places(np.arange(sizes.max(), dtype=kind), entries, bases[dealt])
        turns = _draws(order.lanes, *self._key, "turns")
        # Lanes hold different rows, so one shuffle can serve all of a size, each entering at its own place.
        shuffles: list[NDArray[np.int64]] = []
        for size in set(sizes.tolist()) - {0}:
            entries[sizes == size] = sum(map(len, shuffles)) + turns[sizes == size] % size
            shuffles += [_shuffled(size, *self._key, size)] * 2
        return Places(np.concatenate(shuffles).astype(kind), entries[dealt], bases[dealt])


@dataclass(frozen=True)
class Places:
    """With `turn, at = divmod(position in the window, lanes)`: `bases[at] + shuffles[entries[at] + turn]`."""

    shuffles: NDArray[np.integer]
    entries: NDArray[np.int64]
    bases: NDArray[np.integer]

    def of(self, positions: NDArray[np.int64]) -> NDArray[np.integer]:
        turn, at = np.divmod(positions, len(self.bases))
        return self.bases[at] + self.shuffles[self.entries[at] + turn]

    def of_repeated(self, positions: NDArray[np.int64], stride: int, count: int) -> NDArray[np.integer]:
        """`of` these positions, then of those `stride` on, up to `count`. The lanes must divide `stride`."""
        turn, at = np.divmod(positions, len(self.bases))
        cells, bases = self.entries[at] + turn, self.bases[at]
        shifts = np.arange(-(-count // len(at))) * (stride // len(self.bases))
        found = np.empty((len(shifts), len(at)), self.shuffles.dtype)
        step = max(1, (1 << 13) // len(at))  # pieces that stay in cache
        for first in range(0, len(shifts), step):
            piece = found[first : first + step]
            self.shuffles.take(shifts[first : first + step, None] + cells, out=piece, mode="clip")
            piece += bases
        return found.ravel()[:count]


@cache
def reversed_bits(lanes: int) -> NDArray[np.uint16]:
    bits = lanes.bit_length() - 1
    return np.array([int(f"{lane:0{bits}b}"[::-1], 2) for lane in range(lanes)], np.uint16)


def deal(positions: int, lanes: int) -> NDArray[np.int64]:
    """How many of the first `positions` fall to each lane."""
    each, extra = divmod(positions, lanes)
    return each + (reversed_bits(lanes) < extra).astype(np.int64)


def _around(start: int, length: int, size: int) -> list[range]:
    """`length` places from `start` on a ring of `size`."""
    if not length:
        return []
    start %= size
    return [run for run in (range(start, min(start + length, size)), range(start + length - size)) if run]


def _draws(count: int, *key: int | str) -> NDArray[np.int64]:
    """Random numbers from a hash, since NumPy's generators may change between its releases."""
    digest = shake_128("/".join(map(str, key)).encode()).digest(8 * count)
    return np.frombuffer(digest, "<i8") & (2**63 - 1)


def _shuffled(size: int, *key: int | str) -> NDArray[np.int64]:
    return np.argsort(_draws(size, *key))
