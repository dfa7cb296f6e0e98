"""The exceptions that users catch, and the wording that their messages share."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from numbers import Real
from operator import index
from typing import Any


class InstepError(Exception):
    """The base of every error that instep raises on purpose."""


class InputError(InstepError, ValueError):
    """Data or settings cannot be used. The message gives the place, the cause and the remedy."""


class RankError(InstepError, RuntimeError):
    """A rank raised, died or stalled. `failure` holds what `failure.json` holds."""

    def __init__(self, message: str, failure: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.failure: dict[str, Any] = dict(failure or {})


def whole_number(name: str, value: Any, least: int | None = 1) -> int:
    """16384.0 counts as whole, as Spark's and cuML's users write it so. So does an integer tensor."""
    number = int(float(value)) if isinstance(value, Real) and value % 1 == 0 else None
    with suppress(TypeError):
        number = index(value)
    if number is None or isinstance(value, bool) or (least is not None and number < least):
        bound = "" if least is None else f" of at least {least}"
        raise InputError(f"{name} is {value!r}. Give a whole number{bound}.")
    return number


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    choices = list(known)
    nearest = get_close_matches(name, choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {listing(choices, most=40)}."


def listing(names: Iterable[object], most: int = 8) -> str:
    """The names with commas between, cut short when there are many."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
