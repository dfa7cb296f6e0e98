"""From the errors of short forecasts to scores, a threshold for a rate of false alarms, and events."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from scipy.ndimage import maximum_filter1d

FEWEST_ROWS = 100  # to set a threshold on
LEADS = (1, 3, 8)  # rows ahead: a jump shows at once, and a change of slope after some rows
_MEMORY = 50  # rows whose errors say what is usual now
_FIRST_ROWS = 3  # of an event: they tell where it began, before it spreads
_COLUMNS_NAMED = 5
_PLAIN = 1e-4  # a row this rare, by the bulk of the scores, belongs to an event


def standardised(errors: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """Each error in standard deviations of its band, or of its column's latest errors if those are wider.

    So a ring-down that a model follows badly is one event, and a noisier sensor is none. NaN gives 0.
    """
    seen = ~np.isnan(errors)
    sizes = np.where(seen, abs(errors), 0)
    # The first rows have no past, so they are given the median of their own.
    early = np.ma.median(np.ma.array(sizes[:_MEMORY], mask=~seen[:_MEMORY]), axis=0).filled(0) / 0.6745
    recent = np.empty(sizes.shape)
    usual = early**2
    for row, (size, counted) in enumerate(zip(sizes, seen, strict=True)):
        recent[row] = usual
        # Capped, so that one event does not hide the next for long.
        capped = np.minimum(size**2, 25 * np.maximum(usual, spreads[row] ** 2))
        usual = usual + counted * (capped - usual) * (2 / _MEMORY)
    # From some rows back, or an error that grows row by row would hide itself.
    recent = recent[np.maximum(np.arange(len(sizes)) - LEADS[-1], 0)]
    return sizes / np.maximum(np.maximum(np.sqrt(recent), spreads), 1e-9)


def threshold(scores: np.ndarray, rate: float) -> float:
    """The score that this share of ordinary rows exceed.

    The rows are too few to count so rare a thing, so their tail is continued as an exponential one, which is
    heavier than the normal law's. They may hold events of their own, which are taken out first.
    """
    near_event = maximum_filter1d(scores > _continued(scores, (0.5, 0.2), _PLAIN), 4 * LEADS[-1] + 1)
    ordinary = scores[~near_event] if near_event.mean() < 0.5 else scores
    # Rows that stand still show no tail, and get that of one column of normal noise.
    return max(_continued(ordinary, (0.25, 0.03), rate), NormalDist().inv_cdf(1 - rate / 2))


def _continued(scores: np.ndarray, shares: tuple[float, float], rate: float) -> float:
    near, far = np.quantile(scores, 1 - np.array(shares))
    return float(far + (far - near) * np.log(shares[1] / rate) / np.log(shares[0] / shares[1]))


@dataclass(frozen=True)
class Event:
    first: int  # rows of the data
    last: int
    score: float
    columns: list[int]  # those that departed most as it began


def events_in(scores: np.ndarray, first_row: int, limit: float, apart: int) -> list[Event]:
    """Alarms up to `apart` rows apart are one event: the first is still among the model's inputs."""
    alarms = np.flatnonzero(scores.max(axis=1) > limit)
    events = []
    for rows in np.split(alarms, np.flatnonzero(np.diff(alarms) > apart) + 1) if len(alarms) else ():
        start, end = int(rows[0]), int(rows[-1])
        opening = scores[start : start + _FIRST_ROWS]
        outside = opening > limit
        moved = np.flatnonzero(outside.any(axis=0))
        order = np.lexsort((-opening.max(axis=0)[moved], outside.argmax(axis=0)[moved]))
        score = float(scores[start : end + 1].max())
        events.append(
            Event(first_row + start, first_row + end, score, moved[order][:_COLUMNS_NAMED].tolist())
        )
    return events
