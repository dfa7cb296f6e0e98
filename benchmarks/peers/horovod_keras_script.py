"""A script for Horovod's TensorFlow and Keras APIs: python horovod_keras_script.py OUT.npz

It runs on Keras 2 and 3, and saves what horovod_torch_script.py saves.
"""

import sys
from time import perf_counter

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import tensorflow as tf
from tensorflow import keras

hvd.init()
RANK, SIZE, BATCH, STEPS = hvd.rank(), hvd.size(), 64, 20
random = np.random.default_rng(RANK)
same, seconds = {}, {}


def draw(*shape):
    return random.standard_normal(shape, np.float32)


def perceptron(width=256):
    hidden = [keras.layers.Dense(width, "tanh") for _ in range(6)]
    model = keras.Sequential([keras.Input((width,)), *hidden, keras.layers.Dense(10)])
    model.set_weights([draw(*weight.shape) / width**0.5 for weight in model.get_weights()])
    return model, draw(BATCH * STEPS, width)


def collectives():
    calls = {
        "allreduce": hvd.allreduce,
        "allgather": lambda x: hvd.allgather(x[: RANK + 1]),
        "broadcast": lambda x: hvd.broadcast(x, SIZE - 1),
        "alltoall": lambda x: hvd.alltoall(x, [0] * (SIZE - 2) + [RANK, 5 - RANK])[0],
        "reducescatter": lambda x: hvd.reducescatter(x, op=hvd.Sum),
    }
    for name, call in calls.items():
        x = tf.Variable(draw(5, 3))
        with tf.GradientTape() as tape:
            same[name] = y = call(x)
            loss = tf.reduce_sum(y * draw(*y.shape))
        same[f"{name} gradient"] = tape.gradient(loss, x)


def taped():
    (model, inputs), optimizer = perceptron(), keras.optimizers.SGD(0.05, momentum=0.9)
    hvd.broadcast_variables(model.weights, root_rank=0)

    @tf.function
    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(batch) - batch[:, :10]) ** 2)
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))  # noqa: B905
        return loss

    for _ in range(4):
        began = perf_counter()
        for batch in np.split(inputs, STEPS):
            step(batch).numpy()
        seconds["tape"] = min(seconds.get("tape", np.inf), (perf_counter() - began) / STEPS)
    same["weights of tape"] = np.concatenate([weight.ravel() for weight in model.get_weights()])


def fitted(name, **options):
    (model, inputs), marks, steps = perceptron(), [], []
    model.compile(hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.05), **options), "mse")
    callbacks = [
        hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd_keras.callbacks.MetricAverageCallback(),
        hvd_keras.callbacks.LearningRateWarmupCallback(0.05, warmup_epochs=2, momentum_correction=False),
        hvd_keras.callbacks.LearningRateScheduleCallback(0.05, 0.5, start_epoch=2, momentum_correction=False),
        keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: marks.append(perf_counter()),
            on_train_batch_end=lambda batch, logs=None: steps.append(perf_counter()),
        ),
    ]
    history = model.fit(
        inputs, inputs[:, :10], BATCH, 5, verbose=0, callbacks=callbacks, shuffle=False
    ).history
    same[f"weights of {name}"] = np.concatenate([weight.ravel() for weight in model.get_weights()])
    same[f"rates of {name}"], same[f"losses of {name}"] = history["lr"], history["loss"][1:]
    return np.diff(marks).min() / STEPS, np.diff(np.reshape(steps, (-1, STEPS))[1:]).mean(1).min()


collectives()
taped()
seconds["fit"], seconds["within"] = fitted("fit")
everyone = hvd.allgather_object({name: np.asarray(value) for name, value in same.items()})
if RANK == 0:
    saved = {
        f"same/{name}, rank {r}": value for r, each in enumerate(everyone) for name, value in each.items()
    }
    np.savez(sys.argv[1], **saved, **{f"seconds/{name}": value for name, value in seconds.items()})
