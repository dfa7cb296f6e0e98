"""Between days and months, in the real year and in those of climate models.

Both are counted from January 1970 of the same kind of year, so a day is always 24 hours long.
"""

import numpy as np

REAL = "standard"
_COMMON = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]
_LEAP = [31, 29, *_COMMON[2:]]
# By the names of the CF conventions: the months' lengths from 1970 until they repeat.
_LENGTHS = {
    "noleap": _COMMON,
    "all_leap": _LEAP,
    "360_day": [30] * 12,
    "julian": _COMMON * 2 + _LEAP + _COMMON,
}
_STARTS = {name: np.cumsum([0, *lengths]) for name, lengths in _LENGTHS.items()}


def first_day(months: np.ndarray, years: str = REAL) -> np.ndarray:
    if years == REAL:
        return np.asarray(months).astype("M8[M]").astype("M8[D]").astype(np.int64)
    cycles, month = np.divmod(months, len(_LENGTHS[years]))
    return cycles * _STARTS[years][-1] + _STARTS[years][month]


def month_of(days: np.ndarray, years: str = REAL) -> np.ndarray:
    if years == REAL:
        return np.asarray(days).astype("M8[D]").astype("M8[M]").astype(np.int64)
    cycles, day = np.divmod(days, _STARTS[years][-1])
    return cycles * len(_LENGTHS[years]) + np.searchsorted(_STARTS[years], day, side="right") - 1


def month_length(months: np.ndarray, years: str = REAL) -> np.ndarray:
    return first_day(months + 1, years) - first_day(months, years)


def year_length(years: str = REAL) -> float:
    return 365.2425 if years == REAL else 12 * float(np.mean(_LENGTHS[years]))
