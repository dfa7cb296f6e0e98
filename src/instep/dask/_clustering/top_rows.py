"""The rows of highest priority in all blocks. Ties go to the earlier row, so the blocks do not matter."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from instep.dask._blocks.arrays import Array, namespace, to_host
from instep.dask._blocks.passes import Passes


class TopRows(NamedTuple):
    priorities: np.ndarray
    rows: np.ndarray
    weights: np.ndarray


def top_of_block(rows: Array, weights: Array | None, priorities: Array, count: int) -> TopRows:
    """At most `count` of one block's rows, in order of priority. A priority of 0 is never chosen."""
    xp = namespace(rows)
    least = float(xp.partition(priorities, len(rows) - count)[-count]) if count < len(rows) else 0.0
    chosen = xp.flatnonzero(priorities >= least if least > 0 else priorities > 0)
    chosen = chosen[xp.argsort(-priorities[chosen], kind="stable")[:count]]
    chosen_weights = np.ones(len(chosen)) if weights is None else to_host(xp.asarray(weights)[chosen])
    return TopRows(to_host(priorities[chosen]), to_host(rows[chosen]).astype(np.float64), chosen_weights)


def top_of_all(passes: Passes, parts: list[Any], count: int) -> TopRows:
    return passes.reduce(parts, partial(_merge, count=count))


def _merge(parts: Sequence[TopRows], count: int) -> TopRows:
    fields = [np.concatenate(field) for field in zip(*parts, strict=True)]
    order = np.argsort(-fields[0], kind="stable")[:count]
    return TopRows(*(field[order] for field in fields))
