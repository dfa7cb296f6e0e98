"""Quantities as people read them."""

import math
from typing import Any, TypeGuard

ABSENT = "\N{EN DASH}"


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def number(value: float | None, digits: int = 4) -> str:
    if not is_number(value):
        return ABSENT
    if isinstance(value, int) or 10 ** (digits - 1) - 0.05 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"


def count(how_many: int, noun: str) -> str:
    return f"{how_many:,} {noun}{'' if how_many == 1 or noun.endswith('s') else 's'}"


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.095 or 0.995 <= share < 1 else f"{share:.0%}"


def duration(seconds: float | None) -> str:
    if not is_number(seconds):
        return ABSENT
    for size, least, unit in (
        (86400, 2, "days"),
        (3600, 1, "h"),
        (60, 2, "min"),
        (1, 1, "s"),
        (1e-3, 1, "ms"),
    ):
        if seconds >= size * least * 0.9995:
            return f"{number(seconds / size, 3)} {unit}"
    return f"{number(seconds * 1e6, 3)} \N{MICRO SIGN}s" if seconds else "0 s"


def prefixed(value: float | None, unit: str) -> str:
    """With a decimal prefix, as in 1.5 GB."""
    if not is_number(value):
        return ABSENT
    scaled, prefixes = float(value), ["", "k", "M", "G", "T", "P"]
    while abs(scaled) >= 999.5 and len(prefixes) > 1:
        scaled, prefixes = scaled / 1000, prefixes[1:]
    return f"{scaled:.3g} {prefixes[0]}{unit}"
