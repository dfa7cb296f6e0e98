"""Which rows train and which validate, and where a rank keeps its own."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_LONGEST_PERIOD = 1 << 20


@dataclass(frozen=True)
class Subset:
    """The training or validation rows: how many there are, and which of them this rank holds.

    Of every `period` rows, `kept` belong to the subset, evenly spaced. `upper` rounds their places up, and
    gives exactly the rows that the subset with `period - kept` leaves.
    """

    total: int  # rows from which the subset is drawn, on all ranks
    own: range  # of those
    offset: int = 0  # where `own` starts among this rank's rows
    kept: int = 1
    period: int = 1
    upper: bool = False

    @property
    def count(self) -> int:
        return self._among_first(self.total)

    def local_rows(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where this rank keeps the subset's rows with these numbers, or -1 for those of other ranks."""
        rows = (numbers * self.period + (self.period - 1) * self.upper) // self.kept
        return np.where(
            (self.own.start <= rows) & (rows < self.own.stop), rows - self.own.start + self.offset, -1
        )

    def _among_first(self, rows: int) -> int:
        return (rows * self.kept + (self.period - 1) * (not self.upper)) // self.period


def split(counts: list[list[int]], rank: int, fraction: float) -> tuple[Subset, Subset]:
    """The training and validation subsets, from each rank's numbers of unmarked and marked rows."""
    totals = [sum(theirs[side] for theirs in counts) for side in (0, 1)]
    starts = [sum(theirs[side] for theirs in counts[:rank]) for side in (0, 1)]
    unmarked, marked = (range(start, start + own) for start, own in zip(starts, counts[rank], strict=True))
    if not fraction or totals[0] < 2:
        return Subset(totals[0], unmarked), Subset(totals[1], marked, offset=len(unmarked))
    period = min(totals[0], _LONGEST_PERIOD)
    held_out = min(max(1, round(fraction * period)), period - 1)
    return (
        Subset(totals[0], unmarked, kept=period - held_out, period=period),
        Subset(totals[0], unmarked, kept=held_out, period=period, upper=True),
    )
