"""Reduce a list of gradients in buckets, and the tape that does so."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, count
from typing import Any

import numpy as np

from instep.compat.horovod._compression import Compression
from instep.compat.horovod._operations import Allreduce, ReduceOp, digest
from instep.compat.horovod._packing import buckets, by_kind
from instep.compat.horovod._session import ProcessSet, channel_of, global_process_set
from instep.compat.horovod._settings import Reduction
from instep.compat.horovod._unsupported import refusal
from instep.compat.horovod.tensorflow._bridge import as_written, call_on_arrays, like, tf, to_numpy, to_torch
from instep.compat.horovod.tensorflow._collectives import gather_slices


class _Bucket(Allreduce):
    """Gradients of one dtype. The one copy that takes them from TensorFlow also joins them."""

    def __init__(self, number: int, variables: str, arrays: list[Any], how: Reduction) -> None:
        self._shapes = [array.shape for array in arrays]
        joined = to_torch(np.concatenate(arrays, axis=None))
        contents = f" for {variables} (shapes {digest(str(self._shapes)):x})"
        super().__init__([joined], f"gradients, bucket {number}", how.op, *how.factors, contents)

    def arrays(self) -> list[Any]:
        parts = np.split(to_numpy(self.result[0]), list(accumulate(map(math.prod, self._shapes[:-1]))))
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]


# A graph can carry only tensors from one node to the next, so it carries a ticket for each started bucket.
_started: dict[int, _Bucket] = {}
_tickets = count()


def reduce_gradients(gradients: Sequence[Any], how: Reduction) -> list[Any]:
    """In a graph, a bucket's node needs only its own gradients, so it can start ahead of the rest."""
    gradients = [
        tf.convert_to_tensor(g) if g is not None and (how.sparse_as_dense or not _is_sparse(g)) else g
        for g in gradients
    ]
    if not how.has_peers:
        return gradients
    packed = {
        i: how.compression.compress(g) for i, g in enumerate(gradients) if g is not None and not _is_sparse(g)
    }
    by_dtype = by_kind(reversed(packed), lambda i: packed[i][0].dtype)
    groups = [group for alike in by_dtype for group in buckets(alike, lambda i: _bytes(packed[i][0]))]

    def bucket(number: int, arrays: list[Any]) -> _Bucket:
        return _Bucket(number, f"variables {groups[number][-1]} to {groups[number][0]}", arrays, how)

    def start(number: int, arrays: list[Any]) -> list[Any]:
        _started[ticket := next(_tickets)] = started = bucket(number, arrays)
        channel_of(how.process_set).start(started, hold_name=False)
        return [np.array(ticket, np.int64)]

    def finish(arrays: list[Any]) -> list[Any]:
        channel, number = channel_of(how.process_set), len(groups) - 1
        channel.run(last := bucket(number, arrays[number:]))
        earlier = [_started.pop(int(ticket)) for ticket in arrays[:number]]
        for each in earlier:
            channel.wait(each)
        return [array for each in (*earlier, last) for array in each.arrays()]

    if groups:
        inputs = [[packed[i][0] for i in group] for group in groups]
        tickets = [
            call_on_arrays(partial(start, n), each, [(tf.int64, [])])[0] for n, each in enumerate(inputs[:-1])
        ]
        order = [i for group in groups for i in group]
        reduced = call_on_arrays(finish, tickets + inputs[-1], [like(packed[i][0]) for i in order])
        for i, small in zip(order, reduced, strict=True):
            gradients[i] = how.compression.decompress(small, packed[i][1])
    return [
        gather_slices(g, f"gradients, sparse {i}", how.op, *how.factors, how.process_set)
        if _is_sparse(g)
        else g
        for i, g in enumerate(gradients)
    ]


def _is_sparse(gradient: Any) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def _bytes(tensor: Any) -> int:
    return (tensor.shape.num_elements() or 0) * tensor.dtype.size


class DistributedGradientTape:
    """Wraps a tape, before or after it records, so that `gradient` gives the mean over the ranks."""

    def __init__(
        self,
        gradtape: Any,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = Compression.none,
        sparse_as_dense: bool = False,
        op: ReduceOp = ReduceOp.Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        self._plain = gradtape
        self._how = Reduction(compression, op, gradient_predivide_factor, sparse_as_dense, process_set)

    def __getattr__(self, name: str) -> Any:
        if name == "register_local_source":
            raise AttributeError(refusal(name))
        return getattr(self._plain, name)

    def __enter__(self) -> "DistributedGradientTape":
        self._plain.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._plain.__exit__(*error)

    @as_written
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        **options: Any,
    ) -> Any:
        own = self._plain.gradient(target, sources, output_gradients, **options)
        return tf.nest.pack_sequence_as(own, reduce_gradients(tf.nest.flatten(own), self._how))
