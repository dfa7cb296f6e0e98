"""TensorFlow's collectives. They work under tf.function, and have Horovod's gradients."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from instep._base.errors import InputError
from instep.compat.horovod import _basics
from instep.compat.horovod._compression import Compression
from instep.compat.horovod._operations import (
    Allgather,
    Allreduce,
    Alltoall,
    Broadcast,
    ReduceOp,
    ReduceScatter,
    reduce_op,
)
from instep.compat.horovod._session import (
    ProcessSet,
    channel_of,
    check_root,
    global_process_set,
    set_numbered,
)
from instep.compat.horovod.tensorflow._bridge import as_written, call, like, tf, with_any_rows


def _apply(
    forward: Callable[[list[Any]], list[Any]],
    backward: Callable[[list[Any], list[Any]], list[Any]],
    tensors: Sequence[Any],
    compression: Any = Compression.none,
) -> list[Any]:
    """`forward` gives a result for each tensor, and then whatever counts `backward` needs."""
    packed = [compression.compress(tf.convert_to_tensor(tensor)) for tensor in tensors]
    if not (count := len(packed)):
        return []

    @tf.custom_gradient
    def differentiable(*own: Any) -> Any:
        results = forward(list(own))
        return results, lambda *back: backward(
            [tf.convert_to_tensor(g) for g in back[:count]], results[count:]
        )

    results = differentiable(*(small for small, _ in packed))
    whole = [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, packed, strict=False)]
    return whole + list(results[count:])


def _back(name: str | None) -> str | None:
    return name and f"{name} (backward)"


@as_written
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """The mean over the ranks, unless `op` says otherwise. IndexedSlices are gathered."""
    factors = prescale_factor, postscale_factor
    return grouped_allreduce([tensor], average, "", "", compression, op, *factors, process_set, name=name)[0]


@as_written
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    how = reduce_op(op, average), prescale_factor, postscale_factor

    def run(own: list[torch.Tensor]) -> list[torch.Tensor]:
        return channel_of(process_set).run(Allreduce(own, name, *how))

    dense = _apply(
        lambda own: call(run, own, list(map(like, own))),
        lambda back, _: grouped_allreduce(
            back, None, "", "", Compression.none, *how, process_set, name=_back(name)
        ),
        [tensor for tensor in tensors if not isinstance(tensor, tf.IndexedSlices)],
        compression,
    )
    return [
        gather_slices(tensor, name and f"{name}, sparse {place}", *how, process_set)
        if isinstance(tensor, tf.IndexedSlices)
        else dense.pop(0)
        for place, tensor in enumerate(tensors)
    ]


def gather_slices(
    slices: Any, name: str | None, op: ReduceOp, prescale: float, postscale: float, process_set: ProcessSet
) -> Any:
    if op > ReduceOp.Sum:
        raise InputError(f"IndexedSlices have no {op.name}. Make them dense, as sparse_as_dense=True does.")
    values, indices = _gather([slices.values, slices.indices], name, process_set, summed=True)
    factor = prescale * postscale / (len(process_set.ranks) if op == ReduceOp.Average else 1)
    return tf.IndexedSlices(values if factor == 1 else values * factor, indices, slices.dense_shape)


@as_written
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Every rank's rows, in order. The first dimensions may differ."""
    return grouped_allgather([tensor], name, process_set=process_set)[0]


@as_written
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    return _gather(tensors, name, process_set, summed=False)


def _gather(tensors: Sequence[Any], name: str | None, process_set: ProcessSet, summed: bool) -> list[Any]:
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]

    def run(own: list[torch.Tensor]) -> list[torch.Tensor]:
        gathered = channel_of(process_set).run(gathering := Allgather(own, name, summed))
        return [*gathered, torch.tensor(gathering.lengths)]

    def backward(back: list[Any], counts: list[Any]) -> list[Any]:
        here, parts = channel_of(process_set).group.rank, []
        for place, mean in enumerate(grouped_allreduce(back, process_set=process_set, name=_back(name))):
            first = tf.reduce_sum(counts[0][place, :here])
            parts.append(tf.reshape(mean[first : first + counts[0][place, here]], tf.shape(tensors[place])))
        return parts

    outputs = [*map(with_any_rows, tensors), (tf.int64, [len(tensors), None])]
    return _apply(lambda own: call(run, own, outputs), backward, tensors)[: len(tensors)]


@as_written
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    def backward(back: list[Any], _: list[Any]) -> list[Any]:
        mean = allreduce(back[0], name=_back(name), process_set=process_set)
        return [mean if _basics.rank() == root_rank else tf.zeros_like(mean)]

    return _apply(lambda own: _broadcast(own, root_rank, name, process_set), backward, [tensor])[0]


@as_written
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Give the variables the root's values, and return them."""
    variables = list(variables)
    values = [tf.convert_to_tensor(variable) for variable in variables]
    for variable, value in zip(variables, _broadcast(values, root_rank, name, process_set), strict=True):
        variable.assign(value)
    return variables


@as_written
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> None:
    broadcast_(variables, root_rank, "broadcast_variables", process_set)


def _broadcast(tensors: list[Any], root_rank: int, name: str | None, process_set: ProcessSet) -> list[Any]:
    root = check_root(root_rank, process_set)

    def run(own: list[torch.Tensor]) -> list[torch.Tensor]:
        return channel_of(process_set).run(Broadcast(own, root, name))

    return call(run, tensors, list(map(like, tensors))) if tensors else []


@as_written
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Deal rows out to the ranks. With `splits`, also returns how many rows came from each."""
    size, given = len(process_set.ranks), [] if splits is None else [tf.convert_to_tensor(splits)]

    def run(own: list[torch.Tensor]) -> list[torch.Tensor]:
        return channel_of(process_set).run(Alltoall(own[0], own[1] if given else None, name, size))

    rows, received = _apply(
        lambda own: call(run, own + given, [with_any_rows(own[0]), (tf.int32, [size])]),
        lambda back, counts: [alltoall(back[0], counts[0], _back(name), process_set=process_set)[0]],
        [tensor],
    )
    return rows if splits is None else (rows, received)


@as_written
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: ReduceOp = ReduceOp.Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """This rank's share of the rows of the reduction."""
    return grouped_reducescatter(
        [tensor], "", compression, op, process_set, prescale_factor, postscale_factor, name
    )[0]


@as_written
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: ReduceOp = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
) -> list[Any]:
    how = reduce_op(op), prescale_factor, postscale_factor
    factor = prescale_factor * postscale_factor * (len(process_set.ranks) if op == ReduceOp.Sum else 1)

    def run(own: list[torch.Tensor]) -> list[torch.Tensor]:
        return channel_of(process_set).run(ReduceScatter(own, name, *how))

    return _apply(
        lambda own: call(run, own, list(map(with_any_rows, own))),
        lambda back, _: grouped_allgather([g * factor for g in back], _back(name), process_set=process_set),
        tensors,
        compression,
    )


@as_written
def join() -> Any:
    """Say that this rank has no more data, and stand in for it until all have. Returns the last to join."""
    return call(lambda _: [torch.tensor(_basics.join(), dtype=torch.int32)], [], [(tf.int32, [])])[0]


def rank_op(name: str | None = None) -> Any:
    return tf.constant(_basics.rank(), name=name)


def local_rank_op(name: str | None = None) -> Any:
    return tf.constant(_basics.local_rank(), name=name)


def local_size_op(name: str | None = None) -> Any:
    return tf.constant(_basics.local_size(), name=name)


def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    return tf.constant(len(set_numbered(process_set_id).ranks), name=name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    return tf.constant(int(set_numbered(process_set_id).included()), name=name)
