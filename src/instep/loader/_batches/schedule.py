"""The global batches of what is left of an epoch."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Schedule:
    """Positions `start` to `rows` in batches of `batch_size`, for `ranks` ranks."""

    rows: int
    batch_size: int
    ranks: int
    drop_last: bool
    start: int = 0

    @cached_property
    def steps(self) -> int:
        """A last batch too short to give each rank a row joins the one before it."""
        full, rest = divmod(self.rows - self.start, self.batch_size)
        return full + (not self.drop_last and rest > 0 and (rest >= self.ranks or not full))

    def batch(self, step: int) -> range:
        start = self.start + step * self.batch_size
        takes_the_rest = step == self.steps - 1 and not self.drop_last
        return range(start, self.rows if takes_the_rest else start + self.batch_size)

    def step_at(self, position: int) -> int:
        """The step that holds this position, or else the nearest."""
        return max(0, min((position - self.start) // self.batch_size, self.steps - 1))
