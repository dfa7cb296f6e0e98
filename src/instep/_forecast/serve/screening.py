"""Readings that a forecast should not build on: a wild one, and those of a sensor that has stopped."""

from collections.abc import Callable

import torch

from instep._forecast.serve.recent import Recent

RECENT_ROWS = 48  # that are screened, at most
LASTING = 3  # a departure of this many rows is believed
_JUMP = 3.0  # times the window's largest ordinary step
_OUTSIDE = 2.5  # times the reach of the 99% band
_FEWEST_ROWS = 20
_STUCK = 4  # times the longest earlier stretch with no change

# From rows and where in them to forecast: the next row's forecast, and the reach of its 99% band below and
# above.
NextRow = Callable[[Recent, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def drop_wild_readings(recent: Recent, next_row: NextRow) -> list[tuple[int, int, int, float]]:
    """Make each absent, with its forecast in its place. Returns (series, rows back, column, value).

    Only a jump far beyond the window's other steps is worth the forecast that decides it.
    """
    rows, observed = (recent.tensors[name][:, : recent.before] for name in ("rows", "observed"))
    screened = min(RECENT_ROWS, recent.before - recent.problem.lookback)
    steps = torch.where(observed[:, 1:] & observed[:, :-1], (rows[:, 1:] - rows[:, :-1]).abs(), torch.nan)
    count = (~steps.isnan()).sum(1, keepdim=True)
    # The few largest steps may be those into and out of wild readings.
    largest = steps.nan_to_num(0).topk(min(5, steps.shape[1]), dim=1).values[:, -1:]
    high, low = (rows.topk(min(5, rows.shape[1]), dim=1, largest=end).values[:, -1:] for end in (True, False))
    limit = torch.maximum(_JUMP * largest, (high - low) / 2)
    limit = torch.where((count >= _FEWEST_ROWS) & (largest > 0), limit, torch.inf)
    dropped = []
    for back in range(screened, 0, -1) if (steps[:, -screened:] > limit).any() else ():
        row = recent.before - back
        away = (rows[:, row : row + LASTING] - rows[:, row - 1 : row]).abs() > limit
        suspects = away[:, 0] & observed[:, row] & ~(away.all(1) & (back >= LASTING))
        if not len(series := suspects.any(1).nonzero()[:, 0]):
            continue
        forecast, reach = next_row(recent.only(series), torch.full((len(series),), -back))
        miss = rows[series, row] - forecast
        wild = suspects[series] & ((miss < _OUTSIDE * reach[..., 0]) | (miss > _OUTSIDE * reach[..., 1]))
        for place, column in wild.nonzero().tolist():
            own = int(series[place])
            dropped.append((own, back, column, float(rows[own, row, column])))
            rows[own, row, column], observed[own, row, column] = forecast[place, column], False
    return dropped


def rows_since_observed(recent: Recent) -> torch.Tensor:
    """(series, columns): the absent values at the end of the history."""
    return (recent.tensors["observed"][:, : recent.before].flip(1).cumsum(1) == 0).sum(1)


def stuck(recent: Recent) -> torch.Tensor:
    """(series, columns): the last reading has repeated far longer than any before it did."""
    rows, observed = (recent.tensors[name][:, : recent.before] for name in ("rows", "observed"))
    same = (rows[:, 1:] == rows[:, :-1]) & observed[:, 1:]
    total = same.cumsum(1)
    runs = total - torch.where(same, 0, total).cummax(1).values
    last = runs[:, -1]
    earlier = torch.where(torch.arange(runs.shape[1])[:, None] < runs.shape[1] - last[:, None], runs, 0).amax(
        1
    )
    return (last >= 6) & (last < observed.sum(1) - 1) & (last > _STUCK * (earlier + 1))
