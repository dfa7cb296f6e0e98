"""A stored run is data: the module that it names is imported only on its user's word."""

from pathlib import Path

from instep._base.errors import InputError
from instep._base.spelling import setting

_trained_here: set[tuple[Path, str]] = set()


def note_trained(folder: Path, model: str) -> None:
    _trained_here.add((folder.resolve(), model))


def check_trusted(folder: Path, model: str, trust_code: bool) -> None:
    if ":" in model and not trust_code and (folder.resolve(), model) not in _trained_here:
        raise InputError(
            f"{folder} names the model {model!r}, and using it imports {model.rpartition(':')[0]!r}, "
            f"which runs that module's code. If you trust it, add {setting('trust_code', True)}."
        )
