"""A config file: TOML with the settings' names, or ProxyTSPRD's JSON."""

import codecs
import json
import tomllib
from pathlib import Path
from typing import Any

from instep._base.errors import InputError
from instep._forecast.config.settings import checked
from instep.compat.proxytsprd import config as proxytsprd

MOST_BYTES = 1 << 20


def read_config(path: Path) -> tuple[list[str], dict[str, Any]]:
    """The data paths and the settings that the file gives."""
    text = _text(path)
    is_json = text.lstrip().startswith("{")
    try:
        document = json.loads(text) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {error}.") from None
    if document.keys() & proxytsprd.SECTIONS:
        document = proxytsprd.translate(document, path)
    given = {name.replace("-", "_"): value for name, value in document.items()}
    data = given.pop("data", [])
    data = [data] if isinstance(data, str) else data
    if not isinstance(data, list) or not all(isinstance(item, str) for item in data):
        raise InputError(f"{path}: data is {data!r}. It must be a path, or a list of paths.")
    return data, checked(given, f"{path}: ")


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"the config file {path} cannot be read: {error.strerror}.") from error
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for a config file. Is it the data?")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")
