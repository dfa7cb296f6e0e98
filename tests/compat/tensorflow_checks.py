"""A script for `instep run --horovod`. Each rank checks its results against NumPy and plain Keras."""

from pathlib import Path

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import keras
import numpy as np
import pytest
import tensorflow as tf
from horovod.keras.callbacks import MetricAverageCallback
from horovod.tensorflow.keras import elastic
from numpy.testing import assert_allclose

hvd.init()
rank, size = hvd.rank(), hvd.size()


def everyone(*shape):
    return np.random.default_rng(0).standard_normal((size, *shape), np.float32)


def close(actual, expected):
    for ours, theirs in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        assert_allclose(tf.convert_to_tensor(ours), tf.convert_to_tensor(theirs), rtol=1e-4, atol=1e-5)


def check_collectives(wrap):
    """Gradients against those of the sum of all ranks' losses. Horovod's rules differ by a factor."""
    cases = [
        (hvd.allreduce, lambda x, r: tf.reduce_mean(x, 0), 1),
        (
            lambda x: hvd.allgather(x[: rank + 1]),
            lambda x, r: tf.concat([x[q, : q + 1] for q in range(size)], 0),
            1 / size,
        ),
        (lambda x: hvd.broadcast(x, 1), lambda x, r: x[1], 1 / size),
        (lambda x: hvd.alltoall(x, [1] * size)[0], lambda x, r: x[:, r], 1),
        (hvd.reducescatter, lambda x, r: tf.reduce_mean(x, 0)[r : r + 1], size),
    ]
    values = tf.constant(everyone(size, 2))

    @wrap
    def results(own):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(own)
            outputs = [collective(own) for collective, *_ in cases]
            losses = [tf.sin((rank + 1) * output) for output in outputs]
        return outputs, [tape.gradient(loss, own) for loss in losses]

    for (_, oracle, factor), output, gradient in zip(cases, *results(values[rank]), strict=True):
        with tf.GradientTape() as tape:
            tape.watch(values)
            loss = sum(tf.reduce_sum(tf.sin((r + 1) * oracle(values, r))) for r in range(size))
        close([output, gradient], [oracle(values, rank), factor * tape.gradient(loss, values)[rank]])
    mixed = [tf.constant(rank), tf.constant([rank], tf.bfloat16)]
    assert [int(tf.squeeze(x)) for x in wrap(lambda: hvd.grouped_allreduce(mixed, op=hvd.Max))()] == [
        size - 1
    ] * 2
    if rank == 0:
        assert hvd.allreduce(1.0, compression=hvd.Compression.fp16) == 1 / size
    assert int(wrap(hvd.join)()) in range(size)


def check_tape(wrap):
    """Several buckets, a sparse gradient and an unused variable."""
    shapes = {"table": (4, 600), "wide": (600, 600), "bias": (600,), "unused": (2,)}
    weights = {name: tf.Variable(everyone(*shape)[rank] / 20) for name, shape in shapes.items()}
    wrap(lambda: hvd.broadcast_variables(weights.values(), root_rank=1))()
    close(weights["wide"], everyone(600, 600)[1] / 20)

    def gradients(tape, rows):
        with tape:
            hidden = tf.gather(weights["table"], rows) @ weights["wide"] + weights["bias"]
            loss = tf.reduce_sum(hidden**2) / len(rows)
        return tape.gradient(loss, weights)

    ours = wrap(lambda: gradients(hvd.DistributedGradientTape(tf.GradientTape()), [rank]))()
    expected = gradients(tf.GradientTape(), list(range(size)))
    assert ours.pop("unused") is expected.pop("unused") is None and isinstance(
        ours["table"], tf.IndexedSlices
    )
    close(ours, expected)


def check_mixed_gradients(wrap):
    """Three dtypes, with a scalar and an empty tensor among them."""
    kinds = [
        ((), tf.float32),
        ((3,), tf.bfloat16),
        ((0, 2), tf.float32),
        ((2, 3), tf.float64),
        ((5,), tf.float32),
    ]
    weights = [tf.Variable(tf.ones(shape, dtype)) for shape, dtype in kinds]

    @wrap
    def gradients():
        with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
            loss = sum((i + rank) * tf.cast(tf.reduce_sum(w), tf.float64) for i, w in enumerate(weights))
        return tape.gradient(loss, weights)

    for i, (gradient, (shape, dtype)) in enumerate(zip(gradients(), kinds, strict=True)):
        assert (gradient.shape, gradient.dtype) == (shape, dtype)
        assert bool(tf.reduce_all(gradient == sum(i + r for r in range(size))))


def network(optimizer):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


def check_fit():
    """Against SGD whose velocity has no rate in it, which is what momentum correction is to equal."""
    batches = everyone(2, 4, 3)
    model = network(hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.5)))
    alone, own = network("sgd"), batches[rank].reshape(8, 3)
    callbacks = [
        MetricAverageCallback(),
        hvd_keras.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2),
        hvd_keras.callbacks.LearningRateScheduleCallback(0.1, 0.5, start_epoch=2),
    ]
    history = model.fit(own, own[:, :1], 4, 4, verbose=0, callbacks=callbacks, shuffle=False).history
    rates = [*np.linspace(0.1 / size, 0.1, 5)[1:], 0.1, 0.1, 0.05, 0.05]
    velocities, losses = [0] * 4, []
    for step, rate in enumerate(rates):
        batch = batches[:, step % 2].reshape(-1, 3)
        with tf.GradientTape() as tape:
            losses.append(tf.reduce_mean((alone(batch) - batch[:, :1]) ** 2))
        for i, gradient in enumerate(tape.gradient(losses[-1], alone.weights)):
            velocities[i] = 0.5 * velocities[i] + gradient
            alone.weights[i].assign_sub(np.float32(rate) * velocities[i])
    close(model.get_weights(), alone.get_weights())
    assert_allclose(
        [history["loss"], history["lr"]], [np.reshape(losses, (4, 2)).mean(1), rates[1::2]], rtol=1e-4
    )

    model.save(path := f"rank-{rank}.keras")
    assert type(keras.models.load_model(path).optimizer) is keras.optimizers.SGD
    loaded = hvd_keras.load_model(path)
    for each in (model, loaded):
        each.train_on_batch(own, own[:, :1])
    close(loaded.get_weights(), model.get_weights())


def check_accumulation_and_broadcast():
    rows = everyone(4, 3)
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    model, alone = (
        network(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), **options)),
        network(keras.optimizers.SGD(0.1)),
    )
    model.set_weights([weight + rank for weight in model.get_weights()])
    callbacks = [hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0)]
    model.fit(rows[rank, :1], rows[rank, :1, :1], verbose=0, callbacks=callbacks)
    close(model.get_weights(), alone.get_weights())  # One pass is no step yet.
    model.train_on_batch(rows[rank, :1], rows[rank, :1, :1])
    alone.set_weights(model.get_weights())
    model.fit(rows[rank], rows[rank, :, :1], 2, verbose=0, shuffle=False)
    alone.train_on_batch(rows.reshape(-1, 3), rows.reshape(-1, 3)[:, :1])
    close(model.get_weights(), alone.get_weights())


def check_batch_norm(wrap):
    """Rank r has r + 2 rows, and some of their steps are masked."""
    lengths = [r + 2 for r in range(size)]
    values = tf.constant(50 + everyone(size + 2, 3, 2).reshape(-1, 3, 2)[: sum(lengths)], tf.float64)
    for mask in (None, values[..., 0] > 49.5):
        layers = (
            kind(dtype="float64") for kind in (hvd.SyncBatchNormalization, keras.layers.BatchNormalization)
        )
        synced, whole = layers

        def results(layer, x, mask):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.exp(output := layer(x, training=True, mask=mask))
            return output, tape.gradient(loss, x)

        def own(x):
            return None if x is None else tf.split(x, lengths)[rank]

        synced.build(values.shape)
        close(wrap(results)(synced, own(values), own(mask)), tuple(map(own, results(whole, values, mask))))
        close(synced.get_weights(), whole.get_weights())


def check_best_checkpoint_and_commits():
    """The rate grows until the loss does, so the best epoch is not the last."""
    rows, model = (
        everyone(4, 3)[rank],
        network(hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.1, 0.5))),
    )
    best, state = hvd_keras.callbacks.BestModelCheckpoint("loss"), elastic.KerasState(model, epoch=0, batch=0)
    with pytest.raises(ValueError, match="Set its filepath"):
        best.on_train_begin()
    best.filepath, weights = f"best-{rank}.keras", []
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, _: 0.05 * 5.0**epoch),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: weights.append(model.get_weights())),
        elastic.UpdateBatchStateCallback(state),
        elastic.UpdateEpochStateCallback(state),
        elastic.CommitStateCallback(state),
        best,
    ]
    history = elastic.run(lambda _: model.fit(rows, rows[:, :1], 2, 4, 0, callbacks))(state).history
    assert Path(best.filepath).exists() == (rank == 0) and np.argmin(history["loss"]) < 3
    if rank == 0:
        close(keras.models.load_model(best.filepath).get_weights(), weights[np.argmin(history["loss"])])

    fresh = network(keras.optimizers.SGD(0.1, 0.5))  # As a rank that has been started again has it.
    resumed = elastic.KerasState(fresh, epoch=0, batch=0)
    assert state._commits.read(resumed)
    resumed.restore()
    assert (resumed.epoch, resumed.batch, int(fresh.optimizer.iterations)) == (4, 0, 8)
    close([fresh.get_weights(), fresh.optimizer.momentums], [weights[-1], model.optimizer.momentums])


for wrap in (lambda function: function, tf.function):
    check_collectives(wrap)
    check_tape(wrap)
    check_batch_norm(wrap)
    check_mixed_gradients(wrap)
check_fit()
check_best_checkpoint_and_commits()
check_accumulation_and_broadcast()
with pytest.raises(ValueError, match="jit_compile=False"):
    tf.function(hvd.allreduce, jit_compile=True)(tf.ones(1))
with pytest.raises(hvd.HorovodInternalError, match="The ranks differ"):
    hvd.allreduce(tf.ones(rank + 1))
print("checked", flush=True)
tf.function(lambda x: hvd.allreduce(x, name="ragged"))(tf.ones(rank + 1))
