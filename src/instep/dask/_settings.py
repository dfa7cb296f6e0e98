"""Checks of the arguments that the estimators and `make_blobs` share."""

from collections.abc import Collection
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np

from instep._base.errors import InputError, suggest, whole_number


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and isfinite(value)


def non_negative(name: str, value: Any) -> float:
    if not _is_number(value) or value < 0:
        raise InputError(f"{name} is {value!r}. Give a number of at least 0.")
    return float(value)


def choice(name: str, value: Any, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise InputError(f"{name}={value!r} is not known. {suggest(str(value), known)}")
    return value


def seed_of(random_state: Any) -> int:
    """One integer that keys every draw. None takes it from NumPy's global generator, as scikit-learn does."""
    if random_state is None:
        return int(np.random.randint(2**31))
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    return whole_number("random_state", random_state, least=0)
