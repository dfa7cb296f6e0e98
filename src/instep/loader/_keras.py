"""What lets Keras' `fit` take a loader as it is: the methods of `keras.utils.PyDataset`."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sized
from functools import cache
from threading import RLock
from typing import Any

from instep.loader._progress import LOOK_BATCHES, Progress

_turn = RLock()  # tf.data fetches ahead on a thread of its own


class KerasInput(Iterator[Any], Sized, ABC):
    """Keras asks for batches by number, in an order of its own, and gets the next one whatever the number.

    One pass of Keras never asks for a number twice, so a repeat shows that a new pass has begun.
    """

    workers, use_multiprocessing, max_queue_size = 1, False, 10
    _progress: Progress

    def __init__(self) -> None:
        self._asked: set[int] = set()
        self._in_epoch = False

    @abstractmethod
    def stop(self) -> None: ...

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Keras knows a data set only by `isinstance`, which also asks this.

        To inherit from `PyDataset` would load Keras and its backend in every program that reads Parquet.
        """
        utils = getattr(sys.modules.get("keras"), "utils", None)
        return _also(type(self), utils.PyDataset) if utils else type(self)

    @property
    def num_batches(self) -> int:
        return len(self)

    def __getitem__(self, index: int) -> Any:
        if not sys.modules.get("keras"):
            raise TypeError("A loader's batches cannot be taken by number. Iterate over it.")
        with _turn:
            if index in self._asked:
                self._begin_again()
            self._asked.add(index)
            try:
                batch = next(self)
            except StopIteration:
                batch = next(self)
            if not self._in_epoch:
                self._progress.looks = -1  # Keras' own look at the shapes is no mistake to warn of
            elif len(self._asked) == len(self) <= LOOK_BATCHES:
                self._progress.finished = True  # Keras takes len batches, and never meets StopIteration
        return batch[:1] if isinstance(batch, tuple) and len(batch) == 2 and batch[1] is None else batch

    def on_epoch_begin(self) -> None:
        # Keras looks at the first batches to learn their shapes. They still have to be trained on.
        with _turn:
            if len(self._asked) <= LOOK_BATCHES:
                self._begin_again()
            self._in_epoch = True

    def on_epoch_end(self) -> None:
        with _turn:
            self._in_epoch = False

    def _begin_again(self) -> None:
        self.stop()
        self._asked = set()


@cache
def _also(own: type, other: type) -> type:
    return own if issubclass(own, other) else type(own.__name__, (own, other), {"__module__": own.__module__})
