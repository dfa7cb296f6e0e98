"""Imports that wait for their first use: optional packages, and a package's own heavy modules."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from instep._base.errors import InputError


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import `module`, which `purpose` needs and the extra of that name provides, or say how to get it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the package {error.name or module}, from the extra {extra}. "
            f"To install it, {how_to_install(extra)}"
        ) from error


def how_to_install(extra: str) -> str:
    """By path, because a package index may hold somebody else's project under this name."""
    return f'run in your clone of instep: pip install ".[{extra}]"'


def import_name(package: str, homes: Mapping[str, str], name: str) -> Any:
    """For a package's `__getattr__`. `homes` gives each name's module within the package."""
    if name not in homes:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(import_module(f"{package}.{homes[name]}"), name)
