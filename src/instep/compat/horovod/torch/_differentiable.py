"""Collectives that wait for their result, and that autograd can go back through.

The gradients are Horovod's: those of allgather and broadcast are averaged over the ranks, not added.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from instep.compat.horovod._compression import Compression
from instep.compat.horovod._operations import (
    Allgather,
    Allreduce,
    Alltoall,
    ReduceOp,
    ReduceScatter,
    check_dense,
    copy_of,
    reduce_op,
)
from instep.compat.horovod._session import ProcessSet, channel_of, global_process_set
from instep.compat.horovod.torch._handles import broadcast_

Step = Callable[[list[Tensor]], Sequence[Tensor]]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Step, backward: Step, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.step_back = backward
        return tuple(forward(list(tensors)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.step_back(list(gradients))


def _apply(
    forward: Step, backward: Step, tensors: Sequence[Tensor], compression: Any = Compression.none
) -> list[Tensor]:
    check_dense(tensors)
    packed = [compression.compress(tensor) for tensor in tensors]
    small = [tensor for tensor, _ in packed]
    tracked = any(tensor.requires_grad for tensor in small)
    results = _Collective.apply(forward, backward, *small) if tracked else forward(small)
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, packed, strict=True)]


def _back(name: str | None) -> str | None:
    return name and f"{name} (backward)"


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """The mean over the ranks, unless `op` says otherwise."""
    how = reduce_op(op, average), prescale_factor, postscale_factor
    return _apply(
        lambda own: [channel_of(process_set).run(Allreduce(copy_of(own[0]), name, *how))],
        lambda back: [allreduce(back[0], None, _back(name), Compression.none, *how, process_set)],
        [tensor],
        compression,
    )[0]


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    how = reduce_op(op, average), prescale_factor, postscale_factor
    return _apply(
        lambda own: channel_of(process_set).run(Allreduce(list(map(copy_of, own)), name, *how)),
        lambda back: grouped_allreduce(back, None, _back(name), Compression.none, *how, process_set),
        list(tensors),
        compression,
    )


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Every rank's rows, in order. The first dimensions may differ."""
    return grouped_allgather([tensor], name, process_set)[0]


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    return gather(tensors, name, process_set, summed=False)


def gather(
    tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet, summed: bool
) -> list[Tensor]:
    channel = channel_of(process_set)
    places: list[tuple[list[int], torch.Size]] = []

    def forward(own: list[Tensor]) -> list[Tensor]:
        gathered = channel.run(gathering := Allgather(own, name, summed))
        places[:] = zip(gathering.lengths, (tensor.shape for tensor in own), strict=True)
        return gathered

    def backward(back: list[Tensor]) -> list[Tensor]:
        means = grouped_allreduce(back, name=_back(name), process_set=process_set)
        return [
            mean.split(lengths)[channel.group.rank].reshape(shape)
            for mean, (lengths, shape) in zip(means, places, strict=True)
        ]

    return _apply(forward, backward, list(tensors))


def broadcast(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    def backward(back: list[Tensor]) -> list[Tensor]:
        group, mean = (
            channel_of(process_set).group,
            allreduce(back[0], name=_back(name), process_set=process_set),
        )
        return [mean * (group.ranks[group.rank] == root_rank)]

    return _apply(
        lambda own: [broadcast_(copy_of(own[0]), root_rank, name, process_set)], backward, [tensor]
    )[0]


def alltoall(
    tensor: Tensor, splits: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Deal rows out to the ranks. With `splits`, also returns how many rows came from each."""
    channel, received = channel_of(process_set), []

    def forward(own: list[Tensor]) -> list[Tensor]:
        rows, counts = channel.run(Alltoall(own[0], splits, name, channel.group.size))
        received.append(counts)
        return [rows]

    (rows,) = _apply(
        forward, lambda back: alltoall(back[0], received[0], _back(name), process_set)[:1], [tensor]
    )
    return rows if splits is None else (rows, received[0])


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: ReduceOp = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """This rank's share of the rows of the reduction."""
    return grouped_reducescatter(
        [tensor], name, compression, op, process_set, prescale_factor, postscale_factor
    )[0]


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: ReduceOp = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    channel = channel_of(process_set)
    factor = prescale_factor * postscale_factor * (channel.group.size if op == ReduceOp.Sum else 1)
    return _apply(
        lambda own: channel.run(ReduceScatter(own, name, reduce_op(op), prescale_factor, postscale_factor)),
        lambda back: grouped_allgather([part * factor for part in back], _back(name), process_set),
        list(tensors),
        compression,
    )
