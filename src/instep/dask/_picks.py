"""The rows of highest priority in all blocks. Ties go to the earlier row, so the blocks do not matter."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from instep.dask._arrays import Array, namespace, to_host
from instep.dask._passes import Passes


class Picks(NamedTuple):
    priorities: np.ndarray
    rows: np.ndarray
    weights: np.ndarray


def pick(rows: Array, weights: Array | None, priorities: Array, count: int) -> Picks:
    """At most `count` of one block's rows, in order of priority. A priority of 0 is never picked."""
    xp = namespace(rows)
    least = float(xp.partition(priorities, len(rows) - count)[-count]) if count < len(rows) else 0.0
    chosen = xp.flatnonzero(priorities >= least if least > 0 else priorities > 0)
    chosen = chosen[xp.argsort(-priorities[chosen], kind="stable")[:count]]
    chosen_weights = np.ones(len(chosen)) if weights is None else to_host(xp.asarray(weights)[chosen])
    return Picks(to_host(priorities[chosen]), to_host(rows[chosen]).astype(np.float64), chosen_weights)


def best_picks(passes: Passes, parts: list[Any], count: int) -> Picks:
    return passes.reduce(parts, partial(_merge_picks, count=count))


def _merge_picks(parts: Sequence[Picks], count: int) -> Picks:
    fields = [np.concatenate(field) for field in zip(*parts, strict=True)]
    order = np.argsort(-fields[0], kind="stable")[:count]
    return Picks(*(field[order] for field in fields))
