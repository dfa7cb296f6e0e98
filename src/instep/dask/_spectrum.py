"""Singular values and vectors of tall data, from its moments alone."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from instep._base.errors import InputError
from instep.dask._blocks.moments import Moments, block_moments, merge_moments
from instep.dask._blocks.passes import Passes, per_block
from instep.dask._blocks.table import BlockSchema


@dataclass(frozen=True)
class Spectrum:
    """`vectors` are rows. `spread` is the sum of squares about the mean along each of them."""

    moments: Moments
    values: np.ndarray
    vectors: np.ndarray
    spread: np.ndarray


def exact_spectrum(
    passes: Passes, blocks: list[Any], schema: BlockSchema, centred: bool, wanted: int
) -> Spectrum:
    """One pass, in which each block is dropped as soon as it has been read."""
    return _solve(_measure(passes, blocks, schema, None, wanted), None, centred)


def randomized_spectrum(
    passes: Passes,
    blocks: list[Any],
    schema: BlockSchema,
    centred: bool,
    wanted: int,
    *,
    extra: int,
    iterations: int,
    seed: int,
) -> Spectrum:
    """Subspace iteration, which sends width x (wanted + extra) numbers in place of width x width.

    Without centring the matrix is S + count mean mean'. Its product with Q lies in the span of
    [mean, S Q], so that span is used, and the large mean is never added to the small scatter.
    """
    blocks = passes.hold(blocks)
    span = np.random.default_rng(seed).standard_normal((schema.width, min(wanted + extra, schema.width)))
    for _ in range(iterations + 2):
        basis = np.linalg.qr(span)[0]
        moments = _measure(passes, blocks, schema, basis, wanted)
        span = moments.scatter if centred else np.column_stack([moments.mean, moments.scatter])
    return _solve(moments, basis, centred)


def _measure(
    passes: Passes, blocks: list[Any], schema: BlockSchema, basis: np.ndarray | None, wanted: int
) -> Moments:
    parts = per_block(block_moments, blocks, range(len(blocks)), schema=schema, basis=basis)
    moments = passes.reduce(parts, partial(merge_moments, basis=basis), fan_in=4)
    if moments.count < wanted:
        raise InputError(
            f"X has {moments.count} samples (rows), and at least {wanted} are needed. "
            "Give more rows, or lower n_components."
        )
    return moments


def _solve(moments: Moments, basis: np.ndarray | None, centred: bool) -> Spectrum:
    """Find a small R with R'R = S, which has the centred data's singular values and right vectors.

    S is factored with its diagonal scaled to 1, so that a column in large units does not drown the
    others. Without centring, the row sqrt(count) mean joins R; adding its square to S would lose S.
    """
    scatter = moments.scatter if basis is None else basis.T @ moments.scatter
    scale = np.sqrt(np.maximum(scatter.diagonal(), 0))
    # A direction of the basis in which the data has no spread holds only rounding errors.
    flat = scale <= (0 if basis is None else 1e-8 * scale.max())
    inverse = np.divide(1, scale, out=np.zeros_like(scale), where=~flat)
    variances, axes = np.linalg.eigh(scatter * inverse * inverse[:, None])
    variances[variances < 4 * np.finfo(float).eps * variances[-1]] = 0
    root = np.sqrt(variances)[:, None] * axes.T * scale
    mean = moments.mean if basis is None else moments.mean @ basis
    stacked = root if centred else np.vstack([np.sqrt(moments.count) * mean, root])
    _, values, vectors = np.linalg.svd(stacked, full_matrices=False)
    spread = values**2 if centred else ((root @ vectors.T) ** 2).sum(axis=0)
    if basis is not None:
        vectors = vectors @ basis.T
    # scikit-learn's signs: the largest entry of each vector is positive.
    vectors *= np.sign(np.take_along_axis(vectors, np.abs(vectors).argmax(axis=1)[:, None], axis=1))
    return Spectrum(moments, values, vectors, spread)
