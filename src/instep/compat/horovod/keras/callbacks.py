"""Horovod's callbacks, for Keras 3."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from instep._base.errors import InputError
from instep.compat.horovod import _unsupported
from instep.compat.horovod._basics import rank, size
from instep.compat.horovod._operations import Allreduce, ReduceOp
from instep.compat.horovod._session import channel_of, global_process_set, is_initialized
from instep.compat.horovod.tensorflow._collectives import broadcast_variables
from instep.compat.horovod.tensorflow._optimizer import keras

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]
__getattr__ = partial(_unsupported.missing, __name__)
_Callback: Any = object if TYPE_CHECKING else keras.callbacks.Callback
_ModelCheckpoint: Any = object if TYPE_CHECKING else keras.callbacks.ModelCheckpoint


class BroadcastGlobalVariablesCallback(_Callback):
    """Give every rank the root's weights and optimizer state, after the first batch has created them."""

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank, self.broadcast_done = root_rank, False
        self._local = keras.tree.flatten(local_variables)

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.broadcast_done:
            # Not `variables`: those include dropout's seeds, which should differ between ranks.
            everything = [*self.model.weights, *self.model.optimizer.variables]
            local = set(map(id, self._local))
            broadcast_variables([each for each in everything if id(each) not in local], self.root_rank)
            self.broadcast_done = True


class MetricAverageCallback(_Callback):
    """Average the metrics over the ranks after each epoch. List it before callbacks that read them."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        logs = {} if logs is None else logs
        names = sorted(logs)
        values = [torch.tensor(np.asarray(logs[name], np.float64)) for name in names]
        averaging = Allreduce(values, "metrics", ReduceOp.Average, contents=f" for {', '.join(names)}")
        for name, mean in zip(names, channel_of(global_process_set).run(averaging), strict=True):
            logs[name] = mean.numpy() if mean.ndim else mean.item()


class BestModelCheckpoint(_ModelCheckpoint):
    """Chooses the best epoch, as KerasEstimator's `checkpoint_callback`.

    To use it in `fit`, set its `filepath` first. Only rank 0 then saves.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        ending = ".weights.h5" if save_weights_only else ".keras"  # Keras checks this much of a path.
        super().__init__(ending, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath: Any = None

    def on_train_begin(self, logs: Any = None) -> None:
        if self.filepath is None:
            raise InputError(
                "BestModelCheckpoint has no file. Set its filepath, or give it to KerasEstimator as "
                "checkpoint_callback."
            )
        self.filepath = str(self.filepath)

    def _save_model(self, *args: Any, **kwargs: Any) -> None:
        if not is_initialized() or rank() == 0:
            super()._save_model(*args, **kwargs)


class LearningRateScheduleCallback(_Callback):
    """From `start_epoch` until `end_epoch`, the rate is `initial_lr * multiplier(epoch)`.

    A number as `multiplier` is raised to the epochs since `start_epoch`. Without `staircase`, the epoch is
    fractional and the rate changes with every batch.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise InputError("initial_lr is None. Give the learning rate that the multiplier applies to.")
        self.initial_lr, self.start_epoch, self.end_epoch = initial_lr, start_epoch, end_epoch
        self.multiplier = multiplier if callable(multiplier) else lambda at: multiplier ** (at - start_epoch)
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch: Any = steps_per_epoch
        self.current_epoch = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self.steps_per_epoch = self.steps_per_epoch or self.params.get("steps")
        if not (self.staircase or self.steps_per_epoch):
            raise InputError(
                f"The data does not tell its length. Give {type(self).__name__} steps_per_epoch."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.current_epoch = epoch

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(self.initial_lr * self.multiplier(epoch + batch / self.steps_per_epoch))
        elif batch == 0:
            self._set_rate(self.initial_lr * self.multiplier(epoch))

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if logs is not None:
            logs["lr"] = float(self.model.optimizer.learning_rate)

    def _set_rate(self, rate: float) -> None:
        """Keras's velocities have the rate in them, so they are scaled with it (Goyal and others, 2017)."""
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        before, optimizer.learning_rate = float(optimizer.learning_rate), rate
        if self.momentum_correction and getattr(optimizer, "momentum", None) and before:
            for velocity in getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", []):
                if velocity is not None:
                    velocity.assign(velocity * (rate / before))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raise the rate in a line from `initial_lr / size()` to `initial_lr`, over `warmup_epochs`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def share(epoch: float) -> float:
            done = (epoch + 1 / self.steps_per_epoch) / warmup_epochs
            return done + (1 - done) / size()

        super().__init__(initial_lr, share, 0, warmup_epochs, False, momentum_correction, steps_per_epoch)
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and rank() == 0:
            rate = float(self.model.optimizer.learning_rate)
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {rate:g}.")  # noqa: T201  Asked for, beside the progress bar.
