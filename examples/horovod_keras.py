"""A Horovod script for Keras, as it is: instep run --horovod -np 2 python horovod_keras.py"""

import horovod.keras as hvd
import keras
import numpy as np

hvd.init()
keras.utils.set_random_seed(hvd.rank())
states = np.random.default_rng(hvd.rank()).standard_normal((2048, 2))  # A pendulum's angle and speed.
accelerations = -np.sin(states[:, :1]) - 0.1 * states[:, 1:]

rate = 0.02 * hvd.size()
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(rate, momentum=0.9)), "mse")
callbacks = [
    hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
    hvd.callbacks.MetricAverageCallback(),
    hvd.callbacks.LearningRateWarmupCallback(initial_lr=rate, warmup_epochs=2),
]
model.fit(states, accelerations, batch_size=32, epochs=5, callbacks=callbacks, verbose=2 * (hvd.rank() == 0))
