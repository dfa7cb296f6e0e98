"""The settings that a sweep varies only when it is given several values: lookback, lr and model options."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from instep._base.errors import InputError
from instep._base.spelling import flag
from instep._forecast.config.settings import checked

TUNED = ("lookback", "lr")
OPTION = "model_options."  # and then the option's name

# Each setting that a cell has of its own, with its value as JSON, so that the cell can be hashed.
Tuning = tuple[tuple[str, str], ...]


def sorted_out(
    given: Mapping[str, Sequence[Any]], shared: Mapping[str, Any], earlier: Mapping[str, Any] | None
) -> tuple[dict[str, Any], list[list[Tuning]]]:
    """The shared settings, and for each setting that varies, what the cells choose from.

    A lone value is shared. A sweep that goes on keeps what it shared, which is `earlier`, so that the cells
    with that value are those that it has.
    """
    axes: list[list[Tuning]] = []
    for name, values in given.items():
        if not values:
            raise InputError(f"{flag(name)} is empty. Give one or more values, with commas between.")
        if name in TUNED:
            values = [checked({name: value}).get(name, "auto") for value in values]
        texts = list(dict.fromkeys(json.dumps(value) for value in values))
        if earlier is None:
            usual = texts[0] if len(texts) == 1 else _text_of(shared, name)
        else:
            usual = _text_of(earlier, name)
        if usual is not None:
            shared = applied(shared, ((name, usual),))
        plain = (usual, json.dumps("auto") if usual is None and name in TUNED else usual)
        axes.append([() if text in plain else ((name, text),) for text in texts])
    return dict(shared), axes


def applied(settings: Mapping[str, Any], tuning: Tuning) -> dict[str, Any]:
    changed = dict(settings)
    for name, text in tuning:
        if name.startswith(OPTION):
            options = changed.get("model_options") or {}
            changed["model_options"] = options | {name.removeprefix(OPTION): json.loads(text)}
        else:
            changed[name] = json.loads(text)
    return changed


def _text_of(settings: Mapping[str, Any], name: str) -> str | None:
    holder = (settings.get("model_options") or {}) if name.startswith(OPTION) else settings
    key = name.removeprefix(OPTION)
    return json.dumps(holder[key]) if key in holder else None
