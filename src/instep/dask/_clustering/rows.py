"""The rows that k-means passes over many times: checked, numbered, and held on the workers."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np

from instep._base.errors import InputError
from instep.dask._blocks.arrays import Array, namespace, on_device, to_host
from instep.dask._blocks.moments import Moments, block_moments, merge_moments
from instep.dask._blocks.passes import Passes, per_block
from instep.dask._blocks.table import BlockSchema, Table, is_dask_frame

# A task costs the scheduler about as long as the kernel needs for 4 MB, so smaller blocks are joined.
JOINED_BYTES = 16 << 20


class Rows:
    """`blocks`, `weights` and `starts` (the number of a block's first row) go together. No block is empty."""

    def __init__(self, passes: Passes, table: Table, sample_weight: Any) -> None:
        self.passes = passes
        schema = table.schema
        given = passes.hold(table.blocks())
        surveys = passes.reduce(per_block(_survey, given, range(len(given)), schema=schema), _merge_surveys)
        moments, self.given_sizes, ready = surveys
        self.count = moments.count
        if self.count == 0:
            raise InputError("X has no rows. Check the filters that made it.")
        self.variance = float(moments.squares.mean() / self.count)

        groups = _groups(self.given_sizes, JOINED_BYTES // (schema.width * schema.dtype.itemsize))
        self.blocks = passes.hold(
            [
                given[group[0]]
                if len(group) == 1 and ready[group[0]]
                else per_block(_join, [[given[number] for number in group]], schema=schema)[0]
                for group in groups
            ]
        )
        given.clear()
        sizes = [sum(self.given_sizes[number] for number in group) for group in groups]
        self.starts = [0, *accumulate(sizes[:-1])]
        self.weights: list[Any] = [None] * len(sizes)
        self.weighted_count = self.count  # rows whose weight is above zero
        if sample_weight is not None:
            self.weights = passes.hold(_cut_weights(passes, sample_weight, sizes))
            self.weighted_count = passes.reduce(per_block(_check_weights, self.weights, self.starts), sum)


Survey = tuple[Moments, list[int], list[bool]]


def _survey(block: Any, number: int, *, schema: BlockSchema) -> Survey:
    moments = block_moments(block, number, schema=schema, basis=np.empty((schema.width, 0)))
    is_array = type(block) is np.ndarray or on_device(block)
    return moments, [moments.count], [is_array and block.dtype == schema.dtype and block.flags.c_contiguous]


def _merge_surveys(parts: Sequence[Survey]) -> Survey:
    moments = merge_moments([part[0] for part in parts], np.empty((len(parts[0][0].mean), 0)))
    return moments, [size for part in parts for size in part[1]], [flag for part in parts for flag in part[2]]


def _groups(sizes: list[int], most_rows: int) -> list[list[int]]:
    groups: list[list[int]] = []
    room = 0
    for number, size in enumerate(sizes):
        if size > room:
            groups.append([])
            room = most_rows
        if size:
            groups[-1].append(number)
            room = max(0, room - size)
    return groups


def _join(blocks: list[Any], *, schema: BlockSchema) -> Array:
    parts = [schema.rows(block, None) for block in blocks]
    xp = namespace(parts[0])
    return xp.ascontiguousarray(xp.concatenate(parts) if len(parts) > 1 else parts[0])


def _cut_weights(passes: Passes, weights: Any, sizes: list[int]) -> list[Any]:
    """The weights, cut as the rows are. They are matched to rows by position."""
    if is_dask_frame(weights):
        weights = weights.to_dask_array()
    elif not isinstance(weights, da.Array):
        try:
            weights = to_host(weights).astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"sample_weight must hold numbers: {error}.") from None
        if weights.ndim == 0:
            weights = da.full(sum(sizes), float(weights))
    if weights.ndim == 1 and np.isnan(weights.shape[0]):
        lengths = passes.gather(per_block(len, weights.to_delayed()))
        weights = da.Array(weights.dask, weights.name, (tuple(lengths),), meta=weights)
    if weights.shape != (sum(sizes),):
        raise InputError(
            f"sample_weight has the shape {weights.shape}, but X has {sum(sizes)} rows. Give one a row."
        )
    if isinstance(weights, np.ndarray):
        return per_block(np.asarray, np.split(weights, list(accumulate(sizes[:-1]))))
    return list(weights.astype(np.float64).rechunk((tuple(sizes),)).to_delayed())


def _check_weights(weights: Array, start: int) -> int:
    weights = to_host(weights)
    bad = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if len(bad):
        raise InputError(
            f"sample_weight is {weights[bad[0]]} for row {start + bad[0]}. It must be finite, and 0 or more."
        )
    return int(np.count_nonzero(weights))
