"""Optional packages, imported so that a missing one gives the line that installs it."""

from importlib import import_module
from typing import Any

from instep._errors import InputError


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import `module`, which `purpose` needs and the extra of that name provides."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the package {error.name or module}. "
            f'Install it with: pip install "instep[{extra}]"'
        ) from error
