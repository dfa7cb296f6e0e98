"""A Keras model behind the same contract as a torch one.

The master weights keep torch's names and layout. Each compiled step turns them into the Keras model's own
and calls it statelessly, so the gradient comes back in torch's layout, and a checkpoint suits either.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from instep._engines.autograd.flat import FlatWeights
from instep._engines.keras import setup as keras_setup
from instep._models.contract import Batch, ModelSpec, Windows

tf, keras = keras_setup.load()

POLICIES = {
    "fp32": "float32",
    "fp64": "float64",
    "amp": "mixed_bfloat16",
    "bf16": "bfloat16",
    "fp16": "float16",
}

# From tensors by torch's names, to one layer's trainable variables in Keras's order and layout.
Translation = Callable[[Mapping[str, Any]], list[Any]]


@dataclass(frozen=True)
class Twin:
    """A Keras model that equals a plain torch module. `windows_at_once` bounds its activations."""

    model: Any
    translations: list[tuple[Any, Translation]]
    windows_at_once: int = 1024


class KerasNetwork(FlatWeights):
    """The anchor, the loss and the gradient stay in the master precision."""

    engine = "reference"

    def __init__(self, spec: ModelSpec, module: torch.nn.Module, precision: str, twin: Twin) -> None:
        super().__init__(module, precision)
        self.spec = spec
        self._twin = twin
        self._master = tf.float64 if precision == "fp64" else tf.float32

    @cached_property
    def _compiled_forecast(self) -> Any:
        return self._compile(self._forecast)

    @cached_property
    def _compiled_step(self) -> Any:
        targets, scored, scale = [None, self.spec.horizon, self.spec.columns], [None] * 3, ()
        return self._compile(self._step, targets, scored, scale)

    def _compile(self, function: Callable[..., Any], *further_shapes: Any) -> Any:
        """One graph for every batch size. XLA would compile again for each."""
        shapes = [len(self.weights)], [None, self.spec.lookback, self.spec.columns], *further_shapes
        signature = [tf.TensorSpec(shape, self._master) for shape in shapes]
        return tf.function(function, autograph=False).get_concrete_function(*signature)

    def predict(self, inputs: Windows) -> torch.Tensor:
        forecasts = inputs.rows.new_empty(len(inputs), self.spec.horizon, self.spec.columns)
        with tf.device("CPU"):
            flat = tf.constant(self.weights.numpy())
            for some in self._chunks(inputs):
                forecasts[some] = torch.from_numpy(
                    self._compiled_forecast(flat, self._cut(inputs, some)).numpy()
                )
        return forecasts

    def backward(self, batch: Batch, scale: float) -> float:
        self.gradient.zero_()
        total = 0.0
        with tf.device("CPU"):
            flat = tf.constant(self.weights.numpy())
            scored = tf.ones([1, 1, 1], flat.dtype)
            for some in self._chunks(batch.inputs):
                if batch.scored is not None:
                    scored = self._cut(Windows(batch.scored, batch.targets.starts, self.spec.horizon), some)
                windows = self._cut(batch.inputs, some), self._cut(batch.targets, some)
                loss, gradient = self._compiled_step(flat, *windows, scored, tf.constant(scale, flat.dtype))
                self.gradient += torch.from_numpy(gradient.numpy())
                total += float(loss)
        return total

    def _chunks(self, windows: Windows) -> Iterator[slice]:
        size = self._twin.windows_at_once
        return (slice(first, first + size) for first in range(0, len(windows), size))

    def _cut(self, windows: Windows, some: slice) -> Any:
        copied = Windows(windows.rows, windows.starts[some], windows.length).copied_out()
        return tf.constant(copied.to(self.weights.dtype).numpy())

    def _forecast(self, flat: Any, windows: Any) -> Any:
        pieces = tf.split(flat, [value.numel() for value in self.weight.values()])
        named = {
            name: tf.reshape(piece, list(value.shape))
            for (name, value), piece in zip(self.weight.items(), pieces, strict=True)
        }
        values = [
            (variable, tf.cast(value, variable.dtype))
            for layer, translate in self._twin.translations
            for variable, value in zip(layer.trainable_variables, translate(named), strict=True)
        ]
        last = windows[:, -1:] if self.spec.anchor else tf.zeros([], flat.dtype)
        model = self._twin.model
        with keras.StatelessScope(values):
            output = model(tf.cast(windows - last, model.inputs[0].dtype))
        return tf.cast(output, flat.dtype) + last

    def _step(self, flat: Any, windows: Any, targets: Any, scored: Any, scale: Any) -> tuple[Any, Any]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(flat)
            error = (self._forecast(flat, windows) - targets) * scored
            loss = tf.reduce_sum(tf.square(error)) / (self.spec.horizon * self.spec.columns)
            scaled = loss * scale
        return loss, tape.gradient(scaled, flat)
