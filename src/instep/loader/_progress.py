"""How far a pass has come, and where the next one begins."""

from typing import NamedTuple

LOOK_BATCHES = 2


class Place(NamedTuple):
    """`position` counts the rows of this epoch that all ranks together have been given."""

    epoch: int
    position: int


class Progress:
    def __init__(self, start: Place) -> None:
        self.place = self._start = start
        self._batches = 0

    def advance(self, place: Place) -> None:
        self.place = place
        self._batches += 1

    @property
    def next_start(self) -> Place:
        """A pass that was left early uses up its epoch, so that short passes do not repeat their rows.

        A mere look at the first batches does not, so one rank may take it without falling out of step.
        """
        if not self.place.position:
            return self.place
        return self._start if self._batches <= LOOK_BATCHES else Place(self.place.epoch + 1, 0)
