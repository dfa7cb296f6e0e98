"""Means and scatter matrices in float64, block by block, merged without cancellation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from instep._base.errors import InputError
from instep.dask._blocks.arrays import namespace, tiles, to_host
from instep.dask._blocks.table import BlockSchema


@dataclass(frozen=True)
class Moments:
    """With S = sum of (x - mean)(x - mean)': `squares` is S's diagonal, and `scatter` is S @ basis.

    A basis of None stands for the identity. A basis with no columns asks for the diagonal alone.
    """

    count: int
    mean: np.ndarray
    squares: np.ndarray
    scatter: np.ndarray


def block_moments(block: Any, number: int, *, schema: BlockSchema, basis: np.ndarray | None) -> Moments:
    """Read the block once. It also finds NaN and infinity, which spoil the sums.

    For any shift s, with e = mean - s:  S = sum of (x - s)(x - s)' - count e e'.
    The first tile's mean is near enough to the block's that the subtraction loses little.
    """
    rows = schema.rows(block, number)
    xp, (count, width) = namespace(rows), rows.shape
    shift, total, squares = xp.zeros(width), xp.zeros(width), xp.zeros(width)
    scatter = xp.zeros((width, width if basis is None else basis.shape[1]))
    directions = None if basis is None else xp.asarray(basis)
    with np.errstate(invalid="ignore", over="ignore"):
        for span in tiles(rows, least_rows=1024 if basis is None else 64):
            if span.start == 0:
                shift = rows[span].mean(axis=0, dtype=xp.float64)
            tile = rows[span] - shift
            total += xp.ones(len(tile)) @ tile
            if directions is None:
                scatter += tile.T @ tile
                continue
            squares += xp.einsum("ij,ij->j", tile, tile)
            if directions.size:
                scatter += tile.T @ (tile @ directions)
    shift, total, scatter = to_host(shift), to_host(total), to_host(scatter)
    squares = scatter.diagonal() if basis is None else to_host(squares)
    if not np.isfinite(squares).all() or np.abs(shift).max() > 1e150:
        schema.check_finite(rows, number)
        raise InputError(
            f"Block {number} of X holds {float(abs(rows).max()):g}, which is too large to square. "
            "Scale the data, or drop the value if it stands for a missing one."
        )
    error = total / max(count, 1)
    squares = np.maximum(squares - total * error, 0)
    scatter -= np.outer(total, error if basis is None else error @ basis)
    return Moments(count, shift + error, squares, scatter)


def merge_moments(parts: Sequence[Moments], basis: np.ndarray | None) -> Moments:
    """With e_i = mean_i - mean:  S = sum of (S_i + count_i e_i e_i'). No term cancels another."""
    filled = [part for part in parts if part.count]
    if not filled:
        return parts[0]
    counts = np.array([part.count for part in filled])
    errors = np.array([part.mean - filled[0].mean for part in filled])
    offset = counts @ errors / counts.sum()
    errors -= offset
    squares = counts @ errors**2
    scatter = (errors.T * counts) @ (errors if basis is None else errors @ basis)
    for part in filled:
        squares += part.squares
        scatter += part.scatter
    return Moments(int(counts.sum()), filled[0].mean + offset, squares, scatter)
