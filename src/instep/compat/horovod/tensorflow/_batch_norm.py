"""Batch normalization over the batches of all ranks, for Keras 3."""

from typing import TYPE_CHECKING, Any

from instep.compat.horovod._basics import size
from instep.compat.horovod._operations import ReduceOp
from instep.compat.horovod._session import is_initialized
from instep.compat.horovod.tensorflow._bridge import tf
from instep.compat.horovod.tensorflow._collectives import allreduce
from instep.compat.horovod.tensorflow._optimizer import keras

_BatchNormalization: Any = object if TYPE_CHECKING else keras.layers.BatchNormalization


@keras.saving.register_keras_serializable("horovod")
class SyncBatchNormalization(_BatchNormalization):
    """As BatchNormalization on the ranks' batches joined together. They may differ in size, or be empty."""

    def __init__(self, fused: bool | None = False, **settings: Any) -> None:
        super().__init__(**settings)
        self.supports_jit = False

    def _moments(self, inputs: Any, mask: Any) -> Any:
        if not is_initialized() or size() == 1:
            return super()._moments(inputs, mask)
        values = tf.cast(inputs, tf.float64)  # In float32, sums of squares would lose a small variance.
        counted = tf.ones_like(values, tf.bool)
        if mask is not None:
            counted &= tf.cast(mask, tf.bool)[..., None]
        values = tf.where(counted, values, 0)
        terms = tf.cast(counted, tf.float64), values, values * values
        own = tf.stack([tf.reduce_sum(term, self._reduction_axes) for term in terms])
        count, total, squares = tf.unstack(allreduce(own, op=ReduceOp.Sum, name="SyncBatchNormalization"))
        mean, square = (tf.math.divide_no_nan(each, count) for each in (total, squares))
        return tf.cast(mean, inputs.dtype), tf.cast(tf.maximum(square - mean * mean, 0), inputs.dtype)
