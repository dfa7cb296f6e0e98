"""Collectives that return a handle at once, and those that work in place. Autograd sees none of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._base.errors import InputError
from instep.compat.horovod._operations import (
    Allgather,
    Allreduce,
    Alltoall,
    Broadcast,
    Operation,
    ReduceOp,
    ReduceScatter,
    check_dense,
    copy_of,
    reduce_op,
)
from instep.compat.horovod._session import ProcessSet, channel_of, check_root, global_process_set


def poll(handle: Operation) -> bool:
    """Whether `synchronize` would return without waiting."""
    return _checked(handle).channel.poll(handle)


def synchronize(handle: Operation) -> Any:
    """Wait for an asynchronous operation, and return its result."""
    result = _checked(handle).channel.wait(handle)
    return result[0] if handle.single else result


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Operation:
    (copy,) = copies([tensor])
    return allreduce_async_(copy, average, name, op, prescale_factor, postscale_factor, process_set)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Operation:
    check_dense([tensor])
    operation = Allreduce(tensor, name, reduce_op(op, average), prescale_factor, postscale_factor)
    return channel_of(process_set).start(operation)


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    check_dense([tensor])
    operation = Allreduce(tensor, name, reduce_op(op, average), prescale_factor, postscale_factor)
    return channel_of(process_set).run(operation)


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Operation:
    factors = prescale_factor, postscale_factor
    return grouped_allreduce_async_(copies(tensors), average, name, op, *factors, process_set)


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Operation:
    check_dense(tensors)
    operation = Allreduce(list(tensors), name, reduce_op(op, average), prescale_factor, postscale_factor)
    return channel_of(process_set).start(operation)


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    factors = prescale_factor, postscale_factor
    return synchronize(grouped_allreduce_async_(tensors, average, name, op, *factors, process_set))


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: ReduceOp, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Call what this returns, for the Sum or Average of a sparse COO tensor."""
    if reduce_op(op) > ReduceOp.Sum or not tensor.is_sparse:
        raise InputError("Sparse tensors must be COO, and have only a Sum or Average. Use to_dense().")
    terms = Allgather([tensor._indices().T, tensor._values()], name, summed=True)
    handle = channel_of(process_set).start(terms)

    def finish() -> Tensor:
        indices, values = synchronize(handle)
        values = values / len(process_set.ranks) if op == ReduceOp.Average else values
        return torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=True)

    return finish


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Operation:
    return _single(grouped_allgather_async([tensor], name, process_set))


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> Operation:
    check_dense(tensors)
    return channel_of(process_set).start(Allgather(list(tensors), name))


def broadcast_async(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Operation:
    return broadcast_async_(copies([tensor])[0], root_rank, name, process_set)


def broadcast_async_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Operation:
    check_dense([tensor])
    return _single(
        channel_of(process_set).start(Broadcast([tensor], check_root(root_rank, process_set), name))
    )


def broadcast_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    check_dense([tensor])
    return channel_of(process_set).run(Broadcast([tensor], check_root(root_rank, process_set), name))[0]


def alltoall_async(
    tensor: Tensor, splits: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Operation:
    """Its result is the rows received, and how many came from each rank."""
    check_dense([tensor])
    return channel_of(process_set).start(Alltoall(tensor, splits, name, len(process_set.ranks)))


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: ReduceOp = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Operation:
    return _single(
        grouped_reducescatter_async([tensor], name, op, process_set, prescale_factor, postscale_factor)
    )


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: ReduceOp = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Operation:
    check_dense(tensors)
    operation = ReduceScatter(list(tensors), name, reduce_op(op), prescale_factor, postscale_factor)
    return channel_of(process_set).start(operation)


def copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    check_dense(tensors)
    return [copy_of(tensor) for tensor in tensors]


def _single(handle: Operation) -> Operation:
    handle.single = True
    return handle


def _checked(handle: Any) -> Operation:
    if not isinstance(handle, Operation):
        raise InputError(f"A {type(handle).__name__} is not a handle. Pass what an _async function returned.")
    return handle
