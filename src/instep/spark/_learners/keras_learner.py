"""A user's Keras model, optimizer, losses, metrics and callbacks, as the shared loop wants them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch

from instep._base.errors import InputError, suggest
from instep._base.order import derive_seed
from instep.spark._freezing import Frozen, freeze
from instep.spark._learners.feed import Slice, shaped
from instep.spark._learners.keras_network import Graph, KerasNetwork, size_of
from instep.spark._learners.learner import RowLearner, Stop
from instep.spark._settings import one_each

_WRITERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.TensorBoard, keras.callbacks.CSVLogger)


class KerasLearner(RowLearner):
    tallies = 2

    def prepare(self, row_shapes: Mapping[str, list[int]]) -> None:
        objects, settings = self.objects, self.settings
        model = objects["model"]
        keras.utils.set_random_seed(settings.seed % 2**32)
        # `model.layers` would miss those within a layer, to which Keras has no public way.
        if not all(layer.built for layer in model._flatten_layers()):
            # An initializer draws its seed when it is made. Made again now, it is alike on every rank.
            model = freeze(model, objects["custom_objects"]).thaw()
        self._model = model
        self._network = KerasNetwork(model, self.world.device, bool(settings.input_shapes), settings.features)
        with self._network.placed(), keras.saving.custom_object_scope(objects["custom_objects"] or {}):
            self._compile(row_shapes)
        self._scale_rate()
        weights = model.trainable_weights
        self.gradient = torch.zeros(sum(map(size_of, weights)), dtype=getattr(torch, self._network.dtype))
        self._step = Graph(self._loss_and_gradient)
        self._evaluate = Graph(self._validation_loss)
        flat = tf.TensorSpec([len(self.gradient)], self._network.dtype)
        self._apply = tf.function(self._apply_flat, autograph=False).get_concrete_function(flat)
        self._best: list[Any] = []
        self._best_score, self._rows_seen = math.inf, 0
        given = objects["callbacks"] or []
        self._callbacks = keras.callbacks.CallbackList(
            [callback for callback in given if self.world.rank == 0 or not isinstance(callback, _WRITERS)],
            model=model,
            epochs=settings.epochs,
            steps=self.train.steps,
            verbose=0,
        )
        self._began = model.stop_training = False

    def trainable(self) -> dict[str, torch.Tensor]:
        weights = enumerate(self._model.trainable_weights)
        return {f"{weight.path} (weight {place})": torch.tensor(weight.numpy()) for place, weight in weights}

    def load(self, epoch: int, batch: range, part: int, parts: int) -> list[Slice] | None:
        if not self._began:
            self._began = True
            self._callbacks.on_train_begin()
        if batch.start == 0:
            self._begin_epoch(epoch)
        self._callbacks.on_train_batch_begin(batch.start // len(batch))
        return super().load(epoch, batch, part, parts)

    def backward(self, samples: list[Slice], scale: float) -> Sequence[float]:
        total = 0.0
        for place, rows in enumerate(samples):
            with self._network.placed():
                loss, flat = self._step(*self._arrays(rows))
            gradient = torch.from_numpy(flat.numpy())
            self.gradient.add_(gradient) if place else self.gradient.copy_(gradient)
            total += float(loss)
        if scale != 1:
            self.gradient *= scale
        count = sum(map(len, samples))
        self._rows_seen += count
        return total, count

    def update(self, gradient: torch.Tensor, step: int) -> None:
        with self._network.placed():
            self._apply(tf.constant(gradient.numpy()))
        self._callbacks.on_train_batch_end(step % self.train.steps, {})

    def end_epoch(self, epoch: int, totals: Sequence[float]) -> dict[str, Any]:
        self._average_statistics()
        scores = self._metrics_of_all_ranks()
        if self.val.steps:
            with self._network.placed():
                (loss,) = self._validation_means(
                    lambda rows: (float(self._evaluate(*self._arrays(rows))), len(rows))
                )
            validated = {"loss": loss, **self._metrics_of_all_ranks()}
            scores |= {f"val_{name}": value for name, value in validated.items()}
        logs = {"loss": totals[0] / totals[1], **scores}
        self._keep_if_best(logs)
        self._callbacks.on_epoch_end(epoch, logs)
        return {name: np.asarray(value).tolist() for name, value in logs.items() if name != "loss"}

    def state(self) -> dict[str, torch.Tensor]:
        state = {name: torch.tensor(variable.numpy()) for name, variable in self._variables().items()}
        best = {f"best/{place}": torch.tensor(array) for place, array in enumerate(self._best)}
        return state | best | {"choice/best": torch.tensor(self._best_score, dtype=torch.float64)}

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        for name, variable in self._variables().items():
            variable.assign(state[name].numpy())
        kept = sum(name.startswith("best/") for name in state)
        self._best = [state[f"best/{place}"].numpy() for place in range(kept)]
        self._best_score = float(state["choice/best"])

    def finish(self) -> Frozen | None:
        if self._began:
            self._callbacks.on_train_end()
        if self.world.rank:
            return None
        if self._best:
            self._model.set_weights(self._best)
        return freeze({"model": self._model}, self.objects["custom_objects"])

    def _depends_on_batch(self) -> bool:
        return bool(self._seed_states() or self._running_statistics())

    def _seed_states(self) -> list[Any]:
        return [state for state in self._model.non_trainable_variables if "seed_generator" in state.path]

    def _running_statistics(self) -> list[Any]:
        layers = [layer for layer in self._model._flatten_layers() if hasattr(layer, "moving_variance")]
        return [variable for layer in layers for variable in (layer.moving_mean, layer.moving_variance)]

    def _traits(self) -> Iterable[object]:
        layers = [
            (type(layer).__name__, getattr(layer, "rate", None)) for layer in self._model._flatten_layers()
        ]
        optimizer = self._model.optimizer.get_config() | {"name": type(self._model.optimizer).__name__}
        shapes = [tuple(weight.shape) for weight in self._model.weights]
        return layers, shapes, optimizer, self.objects["loss"], self.objects["loss_weights"]

    def _compile(self, row_shapes: Mapping[str, list[int]]) -> None:
        """Build everything on every rank alike, from a row of zeros: some ranks may hold no row."""
        objects, settings, model = self.objects, self.settings, self._model
        if not objects["transformation_fn"]:
            zeros = {name: np.zeros((1, *shape), self._network.dtype) for name, shape in row_shapes.items()}
            features = shaped(zeros, settings.features, settings.input_shapes, "input_shapes")
            row = Slice(
                features, shaped(zeros, settings.labels, settings.label_shapes, "label_shapes"), None, 1
            )
        else:
            row = self._transformed_zeros()
        inputs = self._network.inputs(row.features)
        outputs = model(self._network.packed([tf.constant(array) for array in inputs]), training=False)
        if not model.trainable_weights:
            raise InputError("The model has no trainable weights.")
        self._structure = outputs
        self._output_shapes = [tuple(output.shape) for output in keras.tree.flatten(outputs)]
        self._note_outputs(self._output_shapes, 1)
        several = len(settings.labels) > 1
        loss, metrics = objects["loss"], objects["metrics"]
        if not isinstance(loss, dict):
            losses = one_each("loss", loss, settings.labels)
            loss = losses if several else losses[0]
        if (
            several
            and isinstance(metrics, list)
            and not any(isinstance(item, list | tuple) for item in metrics)
        ):
            metrics = [[_fresh(metric) for metric in metrics] for _ in settings.labels]
        model.compile(objects["optimizer"], loss, objects["loss_weights"], metrics, jit_compile=False)
        model.optimizer.build(model.trainable_weights)
        self._loss(inputs, self._arrays(row)[1], [], training=False)
        model.reset_metrics()

    def _transformed_zeros(self) -> Slice:
        """Only a real row tells what `transformation_fn` makes of it."""
        shapes = [
            [[array.shape[1:] for array in arrays] for arrays in (rows.features, rows.labels)]
            for rows in self.train.slices(0, self.train.positions(0))[:1]
        ]
        found = next(theirs[0] for theirs in self.world.gather_values(shapes, name="row shapes") if theirs)
        features, labels = ([np.zeros((1, *shape), self._network.dtype) for shape in side] for side in found)
        return Slice(features, labels, None, 1)

    def _arrays(self, rows: Slice) -> tuple[list[Any], list[Any], list[Any]]:
        dtype, labels = self._network.dtype, []
        for label, shape in zip(rows.labels, self._output_shapes, strict=True):
            fits = label[0].size == math.prod(shape) and not self.settings.label_shapes
            labels.append(
                (label.reshape(len(label), *shape[1:]) if fits else label).astype(dtype, copy=False)
            )
        weights = [] if rows.weights is None else [rows.weights.astype(dtype, copy=False)]
        return self._network.inputs(rows.features), labels, weights

    def _loss(self, inputs: list[Any], labels: list[Any], weights: list[Any], *, training: bool) -> Any:
        """Summed over the rows, each of which carries the penalties on the weights once."""
        model, weight = self._model, weights[0] if weights else None
        x, y = self._network.packed(inputs), keras.tree.pack_sequence_as(self._structure, labels)
        predicted = model(x, training=training)
        mean = model.compute_loss(x, y, predicted, weight, training=training)
        model.compute_metrics(x, y, predicted, weight)
        return mean * tf.cast(tf.shape(inputs[0])[0], mean.dtype)

    def _validation_loss(self, inputs: list[Any], labels: list[Any], weights: list[Any]) -> Any:
        return self._loss(inputs, labels, weights, training=False)

    def _loss_and_gradient(self, inputs: list[Any], labels: list[Any], weights: list[Any]) -> tuple[Any, Any]:
        with tf.GradientTape() as tape:
            loss = self._loss(inputs, labels, weights, training=True)
        variables = [weight.value for weight in self._model.trainable_weights]
        gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
        pieces = [tf.cast(tf.reshape(piece, [-1]), self._network.dtype) for piece in gradients]
        return loss, tf.concat(pieces, 0)

    def _apply_flat(self, flat: Any) -> None:
        weights = self._model.trainable_weights
        pieces = zip(tf.split(flat, list(map(size_of, weights))), weights, strict=True)
        self._model.optimizer.apply([tf.cast(tf.reshape(p, w.shape), w.dtype) for p, w in pieces], weights)

    def _scale_rate(self) -> None:
        """A schedule is left as it is: it has no one rate to multiply."""
        optimizer = self._model.optimizer
        if isinstance(optimizer.get_config()["learning_rate"], float):
            optimizer.learning_rate = optimizer.learning_rate * self.settings.lr_scale

    def _begin_epoch(self, epoch: int) -> None:
        if self.world.allreduce(int(self._model.stop_training), name="stop", op="max"):
            raise Stop
        for place, state in enumerate(self._seed_states()):
            seed = derive_seed(self.settings.seed, epoch, self.world.rank, place) % 2**31
            state.assign(np.array([seed, 0], state.dtype))
        self._callbacks.on_epoch_begin(epoch)

    def _metrics_of_all_ranks(self) -> dict[str, Any]:
        """A Keras metric's variables are sums, so adding the ranks' gives the metric of all the rows."""
        model = self._model
        variables = [variable for metric in model.metrics for variable in metric.variables]
        self._assign(variables, self.world.allreduce_(self._flat(variables), name="metrics"))
        results = model.get_metrics_result()
        model.reset_metrics()
        return {name: np.asarray(value).tolist() for name, value in results.items() if name != "loss"}

    def _average_statistics(self) -> None:
        variables = self._running_statistics()
        if variables and self.world.size > 1:
            weighted = np.append(self._flat(variables), 1) * self._rows_seen
            sums = self.world.allreduce_(weighted, name="running statistics")
            self._assign(variables, sums[:-1] / sums[-1])

    def _keep_if_best(self, logs: Mapping[str, Any]) -> None:
        chooser = self.objects["checkpoint_callback"]
        if chooser is None or not chooser.save_best_only:
            return
        if chooser.monitor not in logs:
            raise InputError(
                f"checkpoint_callback monitors {chooser.monitor!r}. {suggest(chooser.monitor, logs)}"
            )
        metrics = [inner for metric in self._model.metrics for inner in getattr(metric, "metrics", [metric])]
        # Keras keeps a metric's direction to itself, and its own ModelCheckpoint reads it so.
        rising = {metric.name for metric in metrics if getattr(metric, "_direction", None) == "up"}
        up = chooser.mode == "max" or (
            chooser.mode != "min" and chooser.monitor.removeprefix("val_") in rising
        )
        score = -logs[chooser.monitor] if up else logs[chooser.monitor]
        if score < self._best_score:
            self._best_score, self._best = score, self._model.get_weights()

    def _variables(self) -> dict[str, Any]:
        groups = {"weights": self._model.weights, "optimizer": self._model.optimizer.variables}
        return {f"{name}/{place}": item for name, items in groups.items() for place, item in enumerate(items)}

    @staticmethod
    def _flat(variables: list[Any]) -> Any:
        return np.concatenate([np.ravel(variable.numpy()) for variable in variables], dtype=np.float64)

    @staticmethod
    def _assign(variables: list[Any], flat: Any) -> None:
        pieces = np.split(flat, np.cumsum(list(map(size_of, variables)))[:-1])
        for variable, piece in zip(variables, pieces, strict=True):
            variable.assign(piece.reshape(variable.shape).astype(variable.dtype))


def _fresh(metric: Any) -> Any:
    return type(metric).from_config(metric.get_config()) if isinstance(metric, keras.Metric) else metric
