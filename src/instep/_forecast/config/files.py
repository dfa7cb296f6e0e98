"""A config file: TOML with the settings' names, or ProxyTSPRD's JSON."""

import json
import tomllib
from pathlib import Path
from typing import Any

from instep._base.errors import InputError
from instep._base.files import config_text
from instep._forecast.config.settings import checked
from instep.compat.proxytsprd import config as proxytsprd


def read_config(path: Path) -> tuple[list[str], dict[str, Any]]:
    """The data paths and the settings that the file gives."""
    text = config_text(path)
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
