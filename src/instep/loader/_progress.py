"""How far a pass has come, and where the next one begins."""

from typing import NamedTuple

LOOK_BATCHES = 2


class Place(NamedTuple):
    """`position` counts the rows of this epoch that all ranks together have been given."""

    epoch: int
    position: int


class Progress:
    """`looks` counts the passes just before this one that were mere looks."""

    def __init__(self, start: Place, looks: int = 0) -> None:
        self.place = self._start = start
        self.looks = looks
        self.finished = False
        self._batches = 0

    def advance(self, place: Place) -> None:
        self.place = place
        self._batches += 1

    @property
    def is_look(self) -> bool:
        """Even if it took all of a short epoch: one rank may look without falling out of step."""
        return not self.finished and 0 < self._batches <= LOOK_BATCHES

    @property
    def next_start(self) -> Place:
        """A longer pass that was left early uses up its epoch, so that such passes do not repeat rows."""
        if self.is_look or not (self._batches or self.finished):
            return self._start
        return Place(self.place.epoch + 1, 0) if self.place.position else self.place
