"""Files that appear whole or not at all, and stored formats that carry a version."""

import codecs
import json
import math
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from instep._base.errors import InputError

_MOST_CONFIG_BYTES = 1 << 20


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block ends without an error.

    With `durable`, the bytes reach the disk before the name does, so a power cut cannot leave a short file.
    """
    scratch = path.with_name(f".{secrets.token_hex(4)}.partial.{path.name}")
    try:
        yield scratch
        if durable:
            with scratch.open("rb") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def writing(path: Path, another: str = "place") -> Iterator[None]:
    """Make the folder of a path that the user chose, and explain any failure to write there."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"{path} cannot be written: {cause}. Choose another {another}.") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def to_json(document: Any, indent: int | None = 2) -> str:
    """Strict JSON: NaN and the infinities, which other readers refuse, become null."""
    return json.dumps(_finite(document), indent=indent, allow_nan=False)


def write_json(path: Path, document: Any) -> None:
    write_text(path, to_json(document) + "\n")


def read_json(path: Path, *, newest_format: int | None = None) -> dict[str, Any]:
    """Read a JSON object. With `newest_format`, refuse one that a later release wrote."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(document, dict):
        raise InputError(f"{path} holds a JSON {type(document).__name__}, where an object is expected.")
    if newest_format is not None:
        check_format(path, document.get("format"), newest_format)
    return document


def config_text(path: Path) -> str:
    """A small file that a person wrote, in whichever encoding their editor chose."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"the config file {path} cannot be read: {error.strerror}.") from error
    if len(content) > _MOST_CONFIG_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for a config file. Is it the data?")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def check_format(path: Path, found: object, newest: int) -> None:
    if not isinstance(found, int):
        raise InputError(f"{path} has no format version, so instep did not write it.")
    if found > newest:
        raise InputError(f"{path} has format {found}, and this instep reads up to {newest}. Upgrade instep.")


def natural_key(name: object) -> tuple[list[str | int], str]:
    """Sorts scenario2 before scenario10."""
    parts = re.split(r"([0-9]{1,100})", str(name).casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], str(name)


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
