"""`horovod.keras.elastic`: the state of a Keras fit, and the callbacks that keep it."""

from typing import TYPE_CHECKING, Any

from instep._base.errors import whole_number
from instep.compat.horovod._elastic import run
from instep.compat.horovod.tensorflow._optimizer import keras
from instep.compat.horovod.tensorflow.elastic import TensorFlowKerasState

__all__ = ["CommitStateCallback", "KerasState", "UpdateBatchStateCallback", "UpdateEpochStateCallback", "run"]
_Callback: Any = object if TYPE_CHECKING else keras.callbacks.Callback


class KerasState(TensorFlowKerasState):
    """A model's weights, its optimizer's variables, and plain values by keyword."""


class _OfState(_Callback):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state


class CommitStateCallback(_OfState):
    """Commit after every so many batches, and after each epoch. List it after those that update the state."""

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        self.batches_per_commit, self._batches = whole_number("batches_per_commit", batches_per_commit), 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._batches = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        if self._batches % self.batches_per_commit == 0:
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.commit()


class UpdateBatchStateCallback(_OfState):
    """Keep `state.batch` at the number of the last batch, and at 0 between epochs."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = batch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(_OfState):
    """Count finished epochs in `state.epoch`, whether or not `fit` is given an `initial_epoch`."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch += 1
