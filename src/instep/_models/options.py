"""Checked reading of the options that only some models take."""

from instep._base.errors import InputError
from instep._models.contract import ModelSpec


def whole_option(spec: ModelSpec, key: str) -> int | None:
    """The option as a positive whole number, or None where it is not set."""
    value = spec.options.get(key)
    if value is not None and not is_positive_whole(value):
        raise InputError(f"{key} is {value!r}, but {spec.name} needs a whole number of at least 1.")
    return value


def is_positive_whole(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1
