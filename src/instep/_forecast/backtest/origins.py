"""Where a backtest cuts the data."""

import logging
from dataclasses import dataclass

import numpy as np

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._data.dataset import Dataset
from instep._data.shares.whole import Whole
from instep._forecast.problem.folds import history_ends
from instep._forecast.problem.members import HORIZON

logger = logging.getLogger(__name__)

_FEWEST_ROWS = 3  # before the first origin


@dataclass(frozen=True, eq=False)
class Origin:
    """Each array has an entry for each series."""

    label: str
    stops: np.ndarray  # the row after its last reading up to the origin, or its first row if it has none
    stale: np.ndarray  # the steps from that reading to the origin
    due: np.ndarray  # whether it is forecast: it has a recent reading, and has not ended


def default_horizon(targets: Dataset, whole: Whole, folds: int) -> int:
    """That of `train`, where the origins leave room for it."""
    ends, bounds = history_ends(targets), targets.series_bounds()
    if future := int(whole.joined([(bounds[1:] - ends).min()], "future").min()) + targets.empty_tail:
        return future
    longest = _most(ends - bounds[:-1], whole)
    if (horizon := min(HORIZON, max(1, longest // (folds + 4)))) < HORIZON:
        logger.warning(
            "With %d rows and %d folds, the horizon is %d and not %d.", longest, folds, horizon, HORIZON
        )
    return horizon


def origins_of(targets: Dataset, whole: Whole, folds: int, horizon: int, step: int) -> list[Origin]:
    """The last lies one horizon before the data's end.

    Series with dates share each origin, or a model would learn one's future from another. Series with none
    share no clock, so each is counted from its own end.
    """
    bounds, calendar = targets.series_bounds(), targets.calendar
    firsts, times = bounds[:-1], targets.times(np.arange(len(targets.values)))
    ends = own_ends = times[history_ends(targets) - 1]
    if calendar.has_dates:
        ends = np.full_like(ends, _most(ends, whole))
    rows = _most(calendar.steps_between(times[firsts], ends), whole) + 1
    if rows < horizon + (folds - 1) * step + _FEWEST_ROWS:
        raise InputError(
            f"{targets.source} has {rows:,} rows, and {folds:,} folds with a horizon of {horizon:,} and a "
            "step "
            f"of {step:,} take {horizon + (folds - 1) * step:,}, which leaves too few to learn from. "
            f"Lower {setting('folds')}, {setting('horizon')} or {setting('step')}."
        )
    read = np.arange(1, len(times) + 1) * (True if targets.observed is None else targets.observed.any(axis=1))
    origins = []
    for back in horizon + step * np.arange(folds)[::-1]:
        cutoffs = calendar.advance(ends, np.full(len(ends), -back))
        stops = np.maximum.reduceat(read * (times <= cutoffs.repeat(np.diff(bounds))), firsts).clip(firsts)
        stale = calendar.steps_between(times[np.maximum(stops - 1, firsts)], cutoffs)
        due = (stops > firsts) & (stale <= horizon) & (own_ends > cutoffs)
        shared = _most(cutoffs, whole) == -_most(-cutoffs, whole)
        label = calendar.labels(cutoffs[:1])[0] if shared else f"{back:,} rows before the end"
        if _most(due, whole):
            origins.append(Origin(label, stops, stale, due))
        else:
            logger.warning(
                "The origin %s is left out: no series has a reading in the horizon before it.", label
            )
    if not origins:
        raise InputError(
            f"every origin lies in a gap of {targets.source}. "
            f"Raise {setting('folds')}, or change {setting('step')}."
        )
    if never := whole.total((~np.any([origin.due for origin in origins], axis=0)).sum(), "never due"):
        logger.warning(
            "%d of %d series end before the origins or begin after them, so they are not forecast.",
            *(never, whole.series),
        )
    return origins


def _most(numbers: np.ndarray, whole: Whole) -> int:
    return int(whole.joined([int(numbers.max())], "origins").max())
