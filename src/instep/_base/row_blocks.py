"""Walk large arrays in pieces, so that no temporary grows with the data."""

from collections.abc import Iterator

_CELLS = 1 << 17  # a megabyte of float64, which stays in the processor's cache


def row_blocks(start: int, stop: int, columns: int) -> Iterator[slice]:
    rows = max(1, _CELLS // max(1, columns))
    for first in range(start, stop, rows):
        yield slice(first, min(first + rows, stop))
