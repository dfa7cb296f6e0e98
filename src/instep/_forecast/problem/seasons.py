"""The cycles of the data, in rows: those that its calendar suggests, and one that its values show."""

import numpy as np

from instep._data.dataset import Dataset

_LONGEST = 1024
_ROWS, _SERIES, _COLUMNS = 4096, 32, 8  # how much is looked at


def find_seasons(dataset: Dataset, ranges: np.ndarray) -> tuple[int, ...]:
    """At most two, the shorter first. Only the rows in `ranges` are looked at."""
    lengths = ranges[:, 1] - ranges[:, 0]
    longest = int(lengths.max())
    first, step = dataset.season, dataset.step_seconds
    seasons = [first] if first and first <= _LONGEST and first < longest else []
    if seasons and step and dataset.calendar.has_dates:
        days = dataset.calendar.civil(
            dataset.calendar.advance(dataset.first_times[:1], np.array([0, 52 * seasons[0]]))
        )
        season_days = float(np.diff(days.astype(np.int64))[0]) / 52 / 86_400e6
        # After a day comes a week, and after a week a year.
        second = seasons[0] * (7 if 0.9 < season_days < 1.1 else 52 if 6 < season_days < 8 else 0)
        if 0 < second <= _LONGEST and second < np.median(lengths[lengths > 0]):
            seasons.append(second)
    strength = _correlations(dataset, ranges, min(_LONGEST, longest // 3))
    found = _peak(strength)
    is_new = found and all(abs(found - k * season) > 0.03 * found for season in seasons for k in range(1, 8))
    if (
        found
        and is_new
        and all(strength[rows] < strength[found] / 3 for rows in seasons[:1] if rows < len(strength))
    ):
        return (found,)
    return tuple(seasons)


def _correlations(dataset: Dataset, ranges: np.ndarray, most: int) -> np.ndarray:
    """The mean autocorrelation at each lag, once what is slower than any such lag is taken out."""
    ranges = ranges[ranges[:, 1] - ranges[:, 0] >= max(3 * most // 2, 12)]
    found = []
    for start, stop in ranges[:: max(1, len(ranges) // _SERIES)].tolist():
        values = dataset.values[max(start, stop - _ROWS) : stop, :: max(1, len(dataset.columns) // _COLUMNS)]
        time = np.linspace(-1, 1, len(values))
        trend = np.polynomial.legendre.legvander(time, 2)
        values = values - values[0]
        values = values - trend @ np.linalg.lstsq(trend, values, rcond=None)[0]
        power = np.abs(np.fft.rfft(values, 2 * len(values), axis=0)) ** 2
        covariance = np.fft.irfft(power, axis=0)[: most + 2]
        found += [own / own[0] for own in covariance.T if own[0] > 0]
    return np.mean(found, axis=0) if found else np.zeros(0)


def _peak(correlations: np.ndarray) -> int | None:
    """The shortest lag that stands nearly as far above the dip before it as any does, and has an echo."""
    if len(correlations) < 5:
        return None
    inner = correlations[1:-1]
    rise = inner - np.minimum.accumulate(inner)
    peaks = (inner > correlations[:-2]) & (inner >= correlations[2:]) & (inner > 0.3) & (rise > 0.3)
    if not peaks.any():
        return None
    lag = int(np.argmax(peaks & (inner > 0.85 * inner[peaks].max()))) + 1
    return lag if 2 * lag >= len(correlations) or correlations[2 * lag] > 0.15 else None
