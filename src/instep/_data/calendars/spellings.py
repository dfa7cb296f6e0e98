"""Periods and time zones, from how people write them."""

import re
from datetime import datetime, tzinfo
from zoneinfo import ZoneInfo

from instep._base.errors import InputError
from instep._base.spelling import setting

_SECONDS = {
    "us": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "t": 60,
    "h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400, "w": 604800, "week": 604800,
}  # fmt: skip
MONTH_SECONDS = 2_629_746  # on average
_MONTHS = {"mo": 1, "month": 1, "q": 3, "quarter": 3, "y": 12, "year": 12}


def parse_period(text: str) -> tuple[float, int]:
    """A period such as "15min" or "3mo", as (seconds, 0) or (0, months)."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)?\s*([a-z]+)", str(text).strip().lower())
    if match and str(text).strip()[-2:] != "MS":  # pandas' month start, not milliseconds
        count = float(match[1] or 1)
        for unit in (match[2], match[2].removesuffix("s") if len(match[2]) > 2 else ""):
            if unit in _SECONDS and 1e-6 <= count * _SECONDS[unit] <= 1e10:
                return count * _SECONDS[unit], 0
            if unit in _MONTHS and count.is_integer() and 1 <= count <= 1200:
                return 0, int(count) * _MONTHS[unit]
    raise InputError(
        f"{setting('resample')} cannot be {text!r}. Give a period such as 20ms, 30s, 15min, 1h, 1d or 1mo."
    )


def zone_named(name: str) -> tzinfo:
    if name[0] in "+-" or name == "UTC":
        return datetime.fromisoformat("2000-01-01T00:00" + name.replace("UTC", "Z")).tzinfo or ZoneInfo(name)
    return ZoneInfo(name)
