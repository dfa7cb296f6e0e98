"""`horovod.tensorflow.elastic`: variables and plain values that outlive a lost rank."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from instep._base.errors import InputError
from instep.compat.horovod._elastic import ObjectState, State, run
from instep.compat.horovod.tensorflow._collectives import broadcast_variables

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowState(ObjectState):
    """These variables, and plain values by keyword."""

    def __init__(self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any) -> None:
        if variables is None or session is not None:
            raise InputError(
                "Sessions and global variables belong to TensorFlow 1. Give a list of variables."
            )
        super().__init__(**kwargs)
        self.variables = list(variables)
        self.save()

    def save(self) -> None:
        self._values = [np.array(variable.numpy()) for variable in self.variables]
        super().save()

    def restore(self) -> None:
        for variable, value in zip(self.variables, self._values, strict=True):
            variable.assign(value)
        super().restore()

    def sync(self) -> None:
        broadcast_variables(self.variables, root_rank=0)
        super().sync()
        self.save()


class TensorFlowKerasState(TensorFlowState):
    """A model's weights, its optimizer's variables, and plain values by keyword."""

    def __init__(self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any) -> None:
        self.model, self.optimizer = model, optimizer or getattr(model, "optimizer", None)
        if not model.built or self.optimizer is None:
            raise InputError("The state needs a model that is built, and an optimizer. Build and compile it.")
        if not self.optimizer.built:  # After a restart its variables are restored before its first step.
            self.optimizer.build(model.trainable_variables)
        # Not the model's `variables`: those include dropout's seeds, which should differ between ranks.
        super().__init__([*model.weights, *self.optimizer.variables], **kwargs)
