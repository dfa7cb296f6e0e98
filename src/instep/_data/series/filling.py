"""Move rows to their places on the calendar, merge those that share one, and fill the empty places."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np

from instep._base.row_blocks import row_blocks
from instep._data.series.survey import Survey


def gather(
    values: np.ndarray,
    rows: np.ndarray,
    times: np.ndarray,
    places: np.ndarray,
    survey: Survey,
    out: np.ndarray,
) -> Counter[str]:
    """Put the mean of the rows `values[rows]` that have each place into `out`, and NaN in other places."""
    counts: Counter[str] = Counter()
    firsts = [block.start for block in row_blocks(0, len(rows), values.shape[1])]
    edges = [*np.unique(np.searchsorted(places, places[firsts])).tolist(), len(rows)]
    for start, stop in pairwise(edges):
        block, where, when = survey.clean(values[rows[start:stop]]), places[start:stop], times[start:stop]
        if (where[1:] == where[:-1]).any():
            block, where = _merge(block, where, when, survey.categories, counts)
        out[where[0] : places[stop] if stop < len(rows) else len(out)] = np.nan
        out[where] = block
    return counts


def _merge(
    block: np.ndarray, where: np.ndarray, when: np.ndarray, categories: list[int], counts: Counter[str]
) -> tuple[np.ndarray, np.ndarray]:
    again = np.append(False, (where[1:] == where[:-1]) & (when[1:] == when[:-1]))
    if again.any():
        shared = np.flatnonzero(again | np.append(again[1:], False))
        # As bytes, so that NaN equals NaN. Sorting also makes the sums independent of the rows' order.
        keys = np.column_stack(
            [np.cumsum(~again)[shared].astype(">i8").view(np.float64), block[shared] + 0.0]
        )
        _, distinct = np.unique(keys.view(f"V{keys.shape[1] * 8}").ravel(), return_index=True)
        keep = np.concatenate([np.setdiff1d(np.arange(len(block)), shared), shared[distinct]])
        keep = keep[np.argsort(np.cumsum(~again)[keep], kind="stable")]
        exact = len(block) - len(keep)
        counts.update(exact_repeats=exact, repeats_averaged=int(again.sum()) - exact)
        block, where = block[keep], where[keep]
    firsts = np.flatnonzero(np.append(True, where[1:] != where[:-1]))
    counts["rows_resampled"] += int(np.count_nonzero(~again)) - len(firsts)
    seen = ~np.isnan(block)
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.where(seen, block, 0), firsts) / np.add.reduceat(
            seen, firsts, dtype=np.int64
        )
    for place in categories:  # which have no mean: the last one stands
        last = np.maximum.reduceat(np.where(seen[:, place], np.arange(len(block)), -1), firsts)
        means[:, place] = np.where(last >= 0, block[last, place], np.nan)
    return means, where[firsts]


def fill(
    values: np.ndarray,
    bounds: np.ndarray,
    observed: np.ndarray,
    known_means: Sequence[float] = (),
    categories: Collection[int] = (),
) -> int:
    """Replace each NaN with the last value before it in its series, mark the rest, and count the first.

    Interpolation would be smoother, but would put a target into the input that forecasts it.
    """
    filled = 0
    begins = np.zeros(len(values), bool)
    begins[bounds[:-1]] = True
    for block in row_blocks(0, *values.shape):
        observed[block] = seen = ~np.isnan(values[block])
        if missing := seen.size - int(np.count_nonzero(seen)):
            filled += missing
            span = slice(max(block.start - 1, 0), block.stop)
            part = values[span]
            latest = (observed[span] | begins[span, None]) * np.arange(len(part))[:, None]
            part[:] = np.take_along_axis(part, np.maximum.accumulate(latest), axis=0)
    for column in np.flatnonzero(~observed[bounds[:-1]].all(axis=0)).tolist():
        own, seen = values[:, column], observed[:, column]
        mean = -1 if column in categories else known_means[column] if known_means else own.mean(where=seen)
        # What is still empty lies before its series' first value, and takes that. A series may have none.
        empty = np.flatnonzero(np.isnan(own))
        series = bounds.searchsorted(empty, side="right") - 1
        first = bounds[series] + np.bincount(series)[series]
        own[empty] = np.where(first < bounds[series + 1], own[np.minimum(first, len(own) - 1)], mean)
    return filled
