"""Each neural model again, in Keras layers, with the way from torch's weights to theirs."""

from collections.abc import Callable
from typing import Any

import torch

from instep._engines.keras.network import POLICIES, KerasNetwork, Translation, Twin, keras, tf
from instep._models.contract import ModelSpec
from instep._models.networks.cnn import FILTERS, WIDTH, Cnn
from instep._models.networks.cnn2d import CHANNELS, Cnn2d
from instep._models.networks.lstm import Lstm
from instep._models.networks.stgcn import GRAPH_PASSES, NORM_EPSILON, Block, Stgcn


class _Builder:
    """Makes Keras layers in one precision, and notes which torch layer each takes its weights from."""

    def __init__(self, spec: ModelSpec, precision: str) -> None:
        self.spec, self.precision = spec, precision
        self.policy = keras.DTypePolicy(POLICIES[precision])
        self.input = keras.Input((spec.lookback, spec.columns), dtype=self.policy.compute_dtype)
        self._translations: list[tuple[Any, Translation]] = []

    def affine(self, kind: Any, name: str, *args: Any, **options: Any) -> Any:
        """A dense layer or a convolution: (out, in, *taps) in torch, and (*taps, in, out) in Keras."""

        def translate(named: Any) -> list[Any]:
            weight = named[f"{name}.weight"]
            return [tf.transpose(weight, [*range(2, len(weight.shape)), 1, 0]), named[f"{name}.bias"]]

        return self._add(kind(*args, kernel_initializer="zeros", dtype=self.policy, **options), translate)

    def lstm(self, name: str, width: int, *, last: bool) -> Any:
        """Both frameworks order the gates i, f, g, o. torch has two biases, where Keras has their sum."""

        def translate(named: Any) -> list[Any]:
            kernels = [tf.transpose(named[f"{name}.weight_{part}_l0"]) for part in ("ih", "hh")]
            return [*kernels, named[f"{name}.bias_ih_l0"] + named[f"{name}.bias_hh_l0"]]

        unused = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
        layer = keras.layers.LSTM(width, return_sequences=not last, dtype=self.policy, **unused)
        return self._add(layer, translate)

    def norm(self, name: str) -> Any:
        layer = keras.layers.LayerNormalization(epsilon=NORM_EPSILON, dtype=self.policy)
        return self._add(layer, lambda named: [named[f"{name}.weight"], named[f"{name}.bias"]])

    def function(self, function: Callable[[Any], Any], x: Any) -> Any:
        return _Function(function, dtype=self.policy)(x)

    def dense_head(self, x: Any) -> Any:
        horizon, columns = self.spec.horizon, self.spec.columns
        x = self.affine(keras.layers.Dense, "head", horizon * columns)(self.reshape((-1,), x))
        return self.reshape((horizon, columns), x)

    def reshape(self, shape: tuple[int, ...], x: Any) -> Any:
        return keras.layers.Reshape(shape, dtype=self.policy)(x)

    def network(self, module: torch.nn.Module, output: Any, **options: Any) -> KerasNetwork:
        twin = Twin(keras.Model(self.input, output), self._translations, **options)
        return KerasNetwork(self.spec, module, self.precision, twin)

    def _add(self, layer: Any, translate: Translation) -> Any:
        self._translations.append((layer, translate))
        return layer


class _Function(keras.layers.Layer):
    """`Lambda` infers its output's type as float32, whatever the precision."""

    def __init__(self, function: Callable[[Any], Any], **options: Any) -> None:
        super().__init__(**options)
        self.function = function

    def call(self, x: Any) -> Any:
        return self.function(x)


def lstm(spec: ModelSpec, module: Lstm, precision: str) -> KerasNetwork:
    make = _Builder(spec, precision)
    x = make.input
    for index, layer in enumerate(module.layers):
        assert isinstance(layer, torch.nn.LSTM)
        x = make.lstm(f"layers.{index}", layer.hidden_size, last=index == len(module.layers) - 1)(x)
    return make.network(module, make.dense_head(x))


def cnn(spec: ModelSpec, module: Cnn, precision: str) -> KerasNetwork:
    make = _Builder(spec, precision)
    x = make.function(lambda windows: windows[:, -WIDTH:], make.input)
    x = make.affine(keras.layers.Conv1D, "conv", FILTERS, WIDTH, activation="relu")(x)
    return make.network(module, make.dense_head(x))


def cnn2d(spec: ModelSpec, module: Cnn2d, precision: str) -> KerasNetwork:
    make = _Builder(spec, precision)
    x = make.function(lambda windows: tf.stack([windows] * CHANNELS, axis=-1), make.input)
    x = make.affine(keras.layers.Conv2D, "conv", 1, module.conv.kernel_size)(x)
    return make.network(module, make.dense_head(x), windows_at_once=256)


def stgcn(spec: ModelSpec, module: Stgcn, precision: str) -> KerasNetwork:
    make, plan = _Builder(spec, precision), module.plan
    graph = tf.cast(module.graph.numpy(), make.policy.compute_dtype)

    def temporal(name: str, block: Block, **options: Any) -> Any:
        shape = block.channels_out, (block.taps, 1)
        return make.affine(keras.layers.Conv2D, name, *shape, dilation_rate=(block.dilation, 1), **options)

    def to_image(windows: Any) -> Any:
        if spec.anchor:
            windows = (windows[:, 1:] - windows[:, :-1]) * spec.horizon
        return tf.linalg.matrix_transpose(
            tf.reshape(windows, [-1, windows.shape[1], plan.features, plan.nodes])
        )

    def to_rows(image: Any) -> Any:
        rows = tf.reshape(tf.linalg.matrix_transpose(image), [-1, spec.horizon, spec.columns])
        return tf.cumsum(rows / spec.horizon, axis=1) if spec.anchor else rows

    x = make.function(to_image, make.input)
    for index, block in enumerate(plan.blocks):
        name = f"blocks.{index}"
        if block.letter == "T":
            x = temporal(name, block, activation="relu")(x)
        elif block.letter == "N":
            x = make.norm(name)(x)
        else:
            mix = make.affine(keras.layers.Dense, name, block.channels_out, activation="relu")
            for _ in range(GRAPH_PASSES[block.letter]):
                x = mix(make.function(lambda image: tf.matmul(graph, image), x))
    x = make.norm("norm")(temporal("closing", plan.closing)(x))
    x = make.affine(keras.layers.Conv2D, "head", plan.features, 1)(x)
    return make.network(module, make.function(to_rows, x), windows_at_once=16)
