"""Readings that a forecast should not build on: a wild one, and those of a sensor that has stopped."""

from collections.abc import Callable

import numpy as np

from instep._forecast.serve.recent import Recent

RECENT_ROWS = 48  # that are screened, at most
LASTING = 3  # a departure of this many rows is believed
_JUMP = 3.0  # times the window's largest ordinary step
_OUTSIDE = 2.5  # times the reach of the 99% band
_FEWEST_ROWS = 20
_STUCK = 4  # times the longest earlier stretch with no change

# From rows and where in them to forecast: the next row's forecast, and the reach of its 99% band below and
# above.
NextRow = Callable[[Recent, np.ndarray], tuple[np.ndarray, np.ndarray]]


def drop_wild_readings(
    recent: Recent, next_row: NextRow
) -> list[tuple[np.ndarray, int, np.ndarray, np.ndarray]]:
    """Make each absent, with its forecast in its place. Returns (series, rows back, columns, values).

    Only a jump far beyond the window's other steps is worth the forecast that decides it.
    """
    rows, observed = (recent.arrays[name][:, : recent.before] for name in ("rows", "observed"))
    screened = min(RECENT_ROWS, recent.before - recent.problem.lookback)
    steps = np.where(observed[:, 1:] & observed[:, :-1], abs(rows[:, 1:] - rows[:, :-1]), np.nan)
    count = (~np.isnan(steps)).sum(1, keepdims=True)
    largest = _fifth_largest(np.where(np.isnan(steps), 0, steps))
    limit = np.maximum(_JUMP * largest, (_fifth_largest(rows) + _fifth_largest(-rows)) / 2)
    limit = np.where((count >= _FEWEST_ROWS) & (largest > 0), limit, np.inf)
    dropped = []
    for back in range(screened, 0, -1) if (steps[:, -screened:] > limit).any() else ():
        row = recent.before - back
        away = abs(rows[:, row : row + LASTING] - rows[:, row - 1 : row]) > limit
        suspects = away[:, 0] & observed[:, row] & ~(away.all(1) & (back >= LASTING))
        if not len(series := np.flatnonzero(suspects.any(1))):
            continue
        forecast, reach = next_row(recent.only(series), np.full(len(series), -back))
        miss = rows[series, row] - forecast
        wild = suspects[series] & ((miss < _OUTSIDE * reach[..., 0]) | (miss > _OUTSIDE * reach[..., 1]))
        places, columns = wild.nonzero()
        own = series[places]
        dropped.append((own, back, columns, rows[own, row, columns]))
        rows[own, row, columns], observed[own, row, columns] = forecast[places, columns], False
    return dropped


def _fifth_largest(values: np.ndarray) -> np.ndarray:
    """Along time. The few above it may be wild readings, or the steps into and out of them."""
    return np.sort(values, 1)[:, -5:][:, :1]


def rows_since_observed(recent: Recent) -> np.ndarray:
    """(series, columns): the absent values at the end of the history."""
    return (recent.arrays["observed"][:, recent.before - 1 :: -1].cumsum(1) == 0).sum(1)


def stuck(recent: Recent) -> np.ndarray:
    """(series, columns): the last reading has repeated far longer than any before it did."""
    rows, observed = (recent.arrays[name][:, : recent.before] for name in ("rows", "observed"))
    same = (rows[:, 1:] == rows[:, :-1]) & observed[:, 1:]
    total = same.cumsum(1)
    runs = total - np.maximum.accumulate(np.where(same, 0, total), 1)
    last = runs[:, -1]
    earlier = np.where(np.arange(runs.shape[1])[:, None] < runs.shape[1] - last[:, None], runs, 0).max(1)
    return (last >= 6) & (last < observed.sum(1) - 1) & (last > _STUCK * (earlier + 1))
