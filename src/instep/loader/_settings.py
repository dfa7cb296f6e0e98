"""Checks of the loader's arguments."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from instep._base.errors import InputError, whole_number


def power_of_two(name: str, value: Any, most: int) -> int:
    number = whole_number(name, value)
    if number > most or number.bit_count() != 1:
        raise InputError(f"{name} is {number}. Give a power of two, up to {most}.")
    return number


def names(name: str, value: Any) -> list[str]:
    found = _as_list(value)
    if not all(isinstance(item, str) for item in found):
        raise InputError(f"{name} is {value!r}. Give a column's name, or a list of names.")
    return found


def functions(name: str, value: Any) -> list[Callable[..., Any]]:
    found = [value] if callable(value) else _as_list(value)
    if not all(map(callable, found)):
        raise InputError(f"Each of `{name}` must be a function from a dict of arrays to a dict of arrays.")
    return found


def function_of(name: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise InputError(f"{name} is {value!r}. Give a function.")
    return value


def mapping(name: str, value: Any) -> Mapping[str, Any]:
    # The value is not shown, since storage_options may hold credentials.
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise InputError(f"{name} is of type {type(value).__name__}. Give a dict whose keys are names.")
    return value or {}


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def own_rank(given: int | None, size: int, job_rank: int, job_size: int) -> int:
    if given is None:
        if size not in (1, job_size):
            raise InputError(
                f"global_size is {size}, and this job has {job_size} ranks. Give global_rank too."
            )
        return job_rank if size > 1 else 0
    if whole_number("global_rank", given, 0) >= size:
        raise InputError(
            f"global_rank is {given}, and global_size is {size}. Ranks count from 0 to global_size - 1."
        )
    return int(given)


def global_batch(batch_size: int | None, global_batch_size: int | None, ranks: int) -> int:
    if (batch_size is None) == (global_batch_size is None):
        raise InputError(
            "Give either batch_size, which is for each rank, or global_batch_size, which is for all."
        )
    if batch_size is not None:
        return whole_number("batch_size", batch_size) * ranks
    size = whole_number("global_batch_size", global_batch_size)
    if size < ranks:
        raise InputError(
            f"global_batch_size is {size}, so some of the {ranks} ranks would get no rows. Raise it."
        )
    return size
