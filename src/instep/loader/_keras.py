"""The loader as a `keras.utils.PyDataset`, which is what lets `fit` take it as it is."""

from threading import RLock
from typing import Any

from instep._base.extras import require
from instep.loader._loader import Loader
from instep.loader._progress import LOOK_BATCHES

keras = require("keras", extra="tensorflow", purpose="framework='tensorflow'")

_turn = RLock()  # tf.data fetches ahead on a thread of its own


class KerasLoader(Loader, keras.utils.PyDataset):  # type: ignore[name-defined]
    """Keras asks for batches by number, in an order of its own, and gets the next one whatever the number.

    One pass of Keras never asks for a number twice, so a repeat shows that a new pass has begun.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        Loader.__init__(self, *args, **options)
        keras.utils.PyDataset.__init__(self)
        self._asked: set[int] = set()
        self._in_epoch = False

    def __getitem__(self, index: int) -> Any:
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_asked": set(), "_in_epoch": False})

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
