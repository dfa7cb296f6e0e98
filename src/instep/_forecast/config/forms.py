"""The forms that a setting may be written in. Each function gives its one form, or says what it must be."""

import math
import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from instep._base.errors import InputError
from instep._data.calendars.spellings import parse_period

MOST_ROWS = 100_000  # of a horizon or a lookback
MOST_LEVELS = 99
LEAST_LEVEL = 0.005


class Span:
    """Rows, or a length of time."""


class Levels:
    """Of quantiles."""


def span(value: Any) -> int | str:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if isinstance(value, Integral) and not isinstance(value, bool) and 1 <= int(value) <= MOST_ROWS:
        return int(value)
    try:
        if isinstance(value, str) and parse_period(value):
            return value
    except InputError:
        pass
    raise ValueError(
        f"It must be a whole number, 1 or more and at most {MOST_ROWS:,}, or a span such as 24h or 6mo."
    )


def names(value: Any) -> tuple[str, ...] | None:
    """An empty list means none."""
    if not isinstance(value, Iterable):
        raise ValueError("It must be a list of column names.")
    return tuple(filter(None, (str(name).strip() for name in _items(value)))) or None


def levels(value: Any) -> tuple[float, ...] | None:
    try:
        found = sorted({float(level) for level in _items(value if isinstance(value, Iterable) else [value])})
    except (TypeError, ValueError):
        found = [math.nan]
    if len(found) > MOST_LEVELS or not all(LEAST_LEVEL <= level <= 1 - LEAST_LEVEL for level in found):
        raise ValueError(
            f"It must be at most {MOST_LEVELS} levels from {LEAST_LEVEL} to {1 - LEAST_LEVEL}, "
            "such as 0.1,0.5,0.9."
        )
    return tuple(found) or None


def parts(value: Any) -> tuple[Any, ...]:
    """Three sizes, or the two dates at which validation and the test begin."""
    wanted = ValueError(
        "It must be three numbers, for train, validation and test: 0.7,0.1,0.2 or 8,1,1. "
        "Or two dates, where validation and the test begin: 2024-01-01,2024-07-01."
    )
    try:
        words = [str(word).strip() for word in _items(value)]
        if len(words) == 2 and all(re.match(r"\d{4}(-\d\d|$)", word) for word in words):
            return tuple(words)
        sizes = [float(word) for word in words]
    except (TypeError, ValueError):
        raise wanted from None
    if len(sizes) != 3 or not all(0 <= size < 2**62 for size in sizes) or not any(sizes):
        raise wanted
    if all(size.is_integer() for size in sizes):
        return tuple(map(int, sizes))
    if sum(sizes) > 1 + 1e-9:
        raise ValueError("As shares, the three numbers must add up to at most 1, such as 0.7,0.1,0.2.")
    return tuple(sizes)


def _items(value: Any) -> list[Any]:
    return value.split(",") if isinstance(value, str) else list(value)
