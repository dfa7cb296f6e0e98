"""Checks of the loader's arguments."""

import operator
from collections.abc import Sequence
from typing import Any

from instep._errors import InputError


def whole(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f" of {least} or more"
        raise InputError(f"{name} is {value!r}. Give a whole number{bound}.")
    return number


def power_of_two(name: str, value: Any, most: int) -> int:
    number = whole(name, value, 1)
    if number > most or number.bit_count() != 1:
        raise InputError(f"{name} is {number}. Give a power of two, up to {most}.")
    return number


def names(value: str | Sequence[str] | None) -> list[str]:
    return [] if value is None else [value] if isinstance(value, str) else list(value)


def own_rank(given: int | None, size: int, job_rank: int, job_size: int) -> int:
    if given is None:
        if size not in (1, job_size):
            raise InputError(
                f"global_size is {size}, and this job has {job_size} ranks. Give global_rank too."
            )
        return job_rank if size > 1 else 0
    if whole("global_rank", given, 0) >= size:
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
        return whole("batch_size", batch_size, 1) * ranks
    size = whole("global_batch_size", global_batch_size, 1)
    if size < ranks:
        raise InputError(
            f"global_batch_size is {size}, so some of the {ranks} ranks would get no rows. Raise it."
        )
    return size
