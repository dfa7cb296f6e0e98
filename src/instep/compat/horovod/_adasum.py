"""Adaptive summation (Maleki and others, 2021): orthogonal updates add, and parallel ones average.

    adasum(a, b) = (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b

is applied to neighbouring ranks, then to neighbouring pairs, and so on. Every value on the way is a linear
combination of the ranks' tensors, so the weights follow from their Gram matrix, and the result is one sum.
"""

import torch
from torch import Tensor

from instep._ranks.world.groups import Group

_ROWS_AT_ONCE = 1 << 18


def adasum_(flat: Tensor, lengths: list[int], group: Group) -> None:
    """`flat` holds tensors of these lengths, and each has weights of its own."""
    weights = adasum_weights(_gram_matrices(flat, lengths, group))[:, group.rank]
    for part, weight in zip(flat.split(lengths), weights.tolist(), strict=True):
        part.mul_(weight)
    group.transport.allreduce(flat, "sum")
    group.moved(2 * flat.nbytes)


def adasum_weights(grams: Tensor) -> Tensor:
    """From [tensors, ranks, ranks] to [tensors, ranks]. A block with no neighbour goes up as it is."""
    weights, size = torch.ones_like(grams[:, 0]), grams.shape[1]

    def dot(a: slice, b: slice) -> Tensor:
        return torch.einsum("ti,tij,tj->t", weights[:, a], grams[:, a, b], weights[:, b])

    for width in (1 << level for level in range((size - 1).bit_length())):
        for first in range(0, size - width, 2 * width):
            a, b = slice(first, first + width), slice(first + width, first + 2 * width)
            shared = dot(a, b)
            for side in (a, b):
                square = dot(side, side)
                weights[:, side] *= torch.where(square > 0, 1 - shared / (2 * square), 1.0)[:, None]
    return weights


def _gram_matrices(flat: Tensor, lengths: list[int], group: Group) -> Tensor:
    """Each rank takes one stretch of every rank's values, so that none has to hold them all."""
    shares = [len(share) for share in flat.tensor_split(group.size)]
    own, offset = shares[group.rank], sum(shares[: group.rank])
    stretch = flat.new_empty(group.size, own)
    group.transport.alltoall(stretch.view(-1), flat, [own] * group.size, shares)
    grams, start = torch.zeros(len(lengths), group.size, group.size, dtype=torch.float64), -offset
    for gram, length in zip(grams, lengths, strict=True):
        for columns in stretch[:, max(start, 0) : max(start + length, 0)].split(_ROWS_AT_ONCE, dim=1):
            exact = columns.double()
            gram += (exact @ exact.T).cpu()
        start += length
    group.transport.allreduce(grams, "sum")
    return grams
