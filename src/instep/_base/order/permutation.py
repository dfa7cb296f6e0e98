"""A keyed bijection of range(n) that needs no table."""

from hashlib import blake2b

import numpy as np
from numpy.typing import ArrayLike, NDArray

GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio. Stored hashes depend on it
_ROUNDS = 8
# Feistel networks on very few bits reach only some orders, and not evenly.
_LEAST_BITS = 6


def derive_seed(*key: int | str) -> int:
    """63 well-mixed bits that depend on the key alone: the same in every process and release."""
    digest = blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def spread(count: int) -> np.ndarray:
    """Evenly spread from 0 to 1 by the golden ratio, so with no period to fall in step with the data's."""
    return np.arange(count) * 0.6180339887498949 % 1


class Permutation:
    """A shuffle of range(size), chosen by `key`, that can be read at any position.

    A Feistel network permutes the next power of two. Values that fall outside the range go through it
    again until they are inside, which keeps the map one-to-one.
    """

    def __init__(self, size: int, *key: int | str) -> None:
        self.size = size
        bits = max(_LEAST_BITS, (size - 1).bit_length())
        self._low_bits = np.uint64(bits // 2)
        self._masks = np.uint64(2 ** (bits - bits // 2) - 1), np.uint64(2 ** (bits // 2) - 1)
        self._round_keys = [np.uint64(derive_seed(*key, number)) for number in range(_ROUNDS)]

    def __call__(self, positions: ArrayLike) -> NDArray[np.int64]:
        """The values at a one-dimensional array of positions."""
        values = np.array(positions, dtype=np.int64, ndmin=1).view(np.uint64)
        if values.size and values.max() >= self.size:
            raise IndexError(f"positions must lie in range({self.size})")
        values = self._scramble(values)
        outside = np.flatnonzero(values >= self.size)
        while outside.size:
            values[outside] = self._scramble(values[outside])
            outside = outside[values[outside] >= self.size]
        return values.view(np.int64)

    def _scramble(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        halves = [values >> self._low_bits, values & self._masks[1]]
        for number, key in enumerate(self._round_keys):
            side = number % 2
            halves[side] ^= _mix(halves[1 - side] + key) & self._masks[side]
        return (halves[0] << self._low_bits) | halves[1]


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Multiply and fold, so that every input bit reaches the low 32 output bits."""
    values *= GOLDEN
    values ^= values >> np.uint64(29)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    return values >> np.uint64(32)
