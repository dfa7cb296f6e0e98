"""A Keras 3 optimizer of the user's own class, which applies every rank's gradients."""

from collections.abc import Sequence
from typing import Any

from instep._base.errors import InputError
from instep._base.extras import require
from instep.compat.horovod._compression import Compression
from instep.compat.horovod._operations import ReduceOp
from instep.compat.horovod._session import ProcessSet, global_process_set
from instep.compat.horovod._settings import Reduction, check_passes
from instep.compat.horovod.tensorflow._bridge import as_written, tf
from instep.compat.horovod.tensorflow._gradients import reduce_gradients

keras = require("keras", extra="tensorflow", purpose="Horovod's API for Keras")


class _Accumulator:
    """The gradients of the passes since the last step. A saved model does not hold them."""

    def __init__(self, passes: int, average: bool) -> None:
        self.passes, self._divisor = passes, passes if average else 1
        self._sums: dict[int, Any] = {}
        with tf.init_scope():
            self._count = tf.Variable(0, trainable=False)

    def add(self, gradients: Sequence[Any], variables: Sequence[Any]) -> Any:
        """Whether a step is due."""
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is not None:
                if id(variable) not in self._sums:
                    with tf.init_scope():
                        zeros = tf.zeros(variable.shape, variable.dtype)
                        self._sums[id(variable)] = tf.Variable(zeros, trainable=False)
                self._sums[id(variable)].assign_add(tf.convert_to_tensor(gradient))
        return self._count.assign_add(1) % self.passes == 0

    def take(self, variables: Sequence[Any]) -> list[Any]:
        sums = [self._sums.get(id(variable)) for variable in variables]
        taken = [None if total is None else total / self._divisor for total in sums]
        for total in sums:
            if total is not None:
                total.assign(tf.zeros_like(total))
        return taken


def distributed_class(optimizer: Any, how: Reduction, passes: int = 1, average: bool = False) -> Any:
    """It has the name and module of the plain class, so a saved model loads without instep."""
    plain = type(optimizer)
    if not isinstance(optimizer, keras.optimizers.Optimizer) or hasattr(plain, "plain_class"):
        raise InputError(f"This {plain.__name__} is not a plain Keras 3 optimizer. Wrap one, once.")
    if keras.backend.backend() != "tensorflow":
        raise InputError(f"Keras is running on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    if how.op > ReduceOp.Sum:
        raise InputError(f"op is {how.op.name}, and a Keras optimizer takes only hvd.Average or hvd.Sum.")
    if check_passes(passes) > 1 and optimizer.gradient_accumulation_steps:
        raise InputError("Give backward_passes_per_step or gradient_accumulation_steps, not both.")
    held = _Accumulator(passes, average) if passes > 1 else None

    @as_written
    def apply(self: Any, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if not held:
            plain.apply(self, reduce_gradients(grads, how), trainable_variables)
            return
        variables = list(self._trainable_variables if trainable_variables is None else trainable_variables)
        if not self.built:  # Variables cannot be made inside a branch.
            with keras.name_scope(self.name):
                self.build(variables)

        def step() -> None:
            plain.apply(self, reduce_gradients(held.take(variables), how), variables)

        def count() -> None:
            self.iterations.assign_add(1)  # As in Horovod, where schedules count passes.

        tf.cond(held.add(grads, variables), step, count)

    return type(
        plain.__name__, (plain,), {"apply": apply, "plain_class": plain, "__module__": plain.__module__}
    )


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: ReduceOp = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """A new optimizer with `optimizer`'s settings, which reduces gradients before it applies them."""
    how = Reduction(compression, op, gradient_predivide_factor, sparse_as_dense, process_set)
    kind = distributed_class(optimizer, how, backward_passes_per_step, average_aggregated_gradients)
    return kind.from_config(optimizer.get_config())
