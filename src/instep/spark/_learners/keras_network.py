"""A user's Keras model, called on NumPy rows."""

import math
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from instep._base.errors import InputError
from instep.spark._columns import fitted_shape


def precision_of(model: Any) -> str:
    if not isinstance(model, keras.Model):
        raise InputError(f"model is a {type(model).__name__}. Give a Keras 3 Model.")
    if keras.backend.backend() != "tensorflow":
        raise InputError(f"Keras runs on {keras.backend.backend()} here. Set KERAS_BACKEND=tensorflow.")
    return "float64" if any(weight.dtype == "float64" for weight in model.weights) else "float32"


class KerasNetwork:
    def __init__(self, model: Any, device: str, shaped: bool, columns: list[str]) -> None:
        """Unless the rows come `shaped`, they take the shapes of the model's inputs."""
        self.model, self._shaped, self._columns = model, shaped, columns
        self.dtype = precision_of(model)
        self._device = "CPU" if device == "cpu" else f"GPU:{device.partition(':')[2]}"
        self._specs = getattr(model, "inputs", None) or []
        if self._specs and len(self._specs) != len(columns):
            raise InputError(
                f"The model has {len(self._specs)} inputs for the {len(columns)} feature columns {columns}. "
                "Give one column for each input."
            )

    def placed(self) -> Any:
        return tf.device(self._device)

    def inputs(self, features: list[NDArray[Any]]) -> list[NDArray[Any]]:
        arrays = []
        for place, (name, array) in enumerate(zip(self._columns, features, strict=True)):
            spec = self._specs[place] if self._specs else None
            if spec is not None and None not in spec.shape[1:]:
                setting = "input_shapes, or in the model's input" if self._shaped else "the model's input"
                wanted = None, *spec.shape[1:]  # A model that its first call built has that call's batch.
                array = array.reshape(len(array), *fitted_shape(name, array.shape[1:], wanted, setting))
            elif array.ndim == 1 and not self._shaped:
                array = array[:, None]
            arrays.append(array.astype(self.dtype if spec is None else spec.dtype, copy=False))
        return arrays

    def packed(self, inputs: list[Any]) -> Any:
        """In the structure that the model takes."""
        structure = self.model.input if isinstance(self.model, keras.Function) else None
        if isinstance(structure, dict):
            if set(structure) == set(self._columns):
                return dict(zip(self._columns, inputs, strict=True))
            return keras.tree.pack_sequence_as(structure, inputs)
        return inputs if len(inputs) > 1 or isinstance(structure, list) else inputs[0]

    def predict(self, features: list[NDArray[Any]]) -> list[NDArray[Any]]:
        with self.placed():
            return [np.asarray(output, np.float64) for output in self._compiled(self.inputs(features))]

    @cached_property
    def _compiled(self) -> Any:
        return Graph(lambda inputs: keras.tree.flatten(self.model(self.packed(inputs), training=False)))


class Graph:
    """A function of lists of arrays, traced once for any number of rows."""

    def __init__(self, function: Any) -> None:
        self._function = tf.function(function)
        self._traced: dict[Any, Any] = {}

    def __call__(self, *lists: list[NDArray[Any]]) -> Any:
        key = tuple((array.shape[1:], array.dtype) for arrays in lists for array in arrays)
        if key not in self._traced:
            specs = [[tf.TensorSpec((None, *a.shape[1:]), a.dtype) for a in arrays] for arrays in lists]
            self._traced[key] = self._function.get_concrete_function(*specs)
        return self._traced[key](*([tf.constant(array) for array in arrays] for arrays in lists))


def size_of(variable: Any) -> int:
    return math.prod(variable.shape)
