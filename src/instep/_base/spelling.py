"""A setting's name in a message: the keyword for a Python caller, and the flag for a command's user.

It is chosen as the message is made, so nothing searches the text afterwards, and a user's own words stay.
"""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

_flags = False  # The whole process's, since a job's threads speak to the same reader.


def uses_flags() -> bool:
    """To pass on to a process that this one starts, and whose messages it shows."""
    return _flags


@contextmanager
def as_flags(flags: bool = True) -> Iterator[None]:
    global _flags
    before, _flags = _flags, flags
    try:
        yield
    finally:
        _flags = before


def setting(name: str, value: object = None) -> str:
    """The setting that Python calls `name`, with any `value`, as the reader would type it."""
    if _flags:
        return " ".join(_words(name, value))
    return f"`{name}`" if value is None else f"`{_keyword(name, value)}`"


def command(name: str, **settings: object) -> str:
    """The command, or else the call of the same name, for the reader to copy."""
    if _flags:
        return shlex.join(["instep", name, *(word for item in settings.items() for word in _words(*item))])
    return f"instep.{name}({', '.join(_keyword(*item) for item in settings.items())})"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _words(name: str, value: object) -> list[str]:
    return [flag(name)] if value is None or value is True else [flag(name), str(value)]


def _keyword(name: str, value: object) -> str:
    return f"{name}={os.fspath(value) if isinstance(value, os.PathLike) else value!r}"
