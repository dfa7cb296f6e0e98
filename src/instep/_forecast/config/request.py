"""What the user asked for: flags over a config file, and both over the settings of a run that is resumed."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._forecast.config.files import read_config
from instep._forecast.config.settings import RULES, Settings, checked, decides_result
from instep._forecast.config.trust import check_trusted


@dataclass(frozen=True)
class Request:
    data: Any  # a list of paths, a frame or an array; None if none was named
    given: dict[str, Any]

    @classmethod
    def gather(cls, data: Any, config: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> "Request":
        paths, given = read_config(Path(config)) if config is not None else ([], {})
        # An explicit "auto" takes back what the file says.
        given = {name: value for name, value in given.items() if not _is_auto(name, flags.get(name))}
        if flags.get("rank_batch_size") is not None:
            given.pop("batch_size", None)
        given |= checked(flags)
        if given.get("resume") and "out" not in given:
            raise InputError(
                f"{setting('resume', True)} continues a run. Give its folder as {setting('out')}."
            )
        named = as_paths(data)
        return cls(data if named is None else named or paths or None, given)

    @property
    def settings(self) -> Settings:
        return Settings.from_mapping(self.given)

    def continuing(self, result: Mapping[str, Any] | None) -> "Request":
        """Fill in what was left unsaid from an earlier result, and refuse what differs from it."""
        if result is None:
            return self
        earlier = result["config"]
        stored = checked({name: value for name, value in earlier.items() if decides_result(name)})
        differences = [
            f"{setting(name)} was {_shown(stored.get(name))} and is now {_shown(value)}"
            for name, value in self.given.items()
            if decides_result(name) and value != stored.get(name) and not _may_differ(name, value, result)
        ]
        if differences:
            raise InputError(
                f"{self.given['out']} cannot be resumed with other settings: {'; '.join(differences)}. "
                f"Leave them out to keep the run's own, or start a new run with another {setting('out')}."
            )
        if "model" not in self.given and result["status"] != "done":
            check_trusted(Path(self.given["out"]), stored["model"], self.settings.trust_code)
        return Request(earlier.get("data") if self.data is None else self.data, stored | self.given)


def _may_differ(name: str, value: Any, result: Mapping[str, Any]) -> bool:
    if name == "lr":  # the way on for a run that diverged
        return bool(result["status"] == "failed" and value < result["config"]["lr"])
    # The graph is compared by content later, so its file may move. So is a span, once it is in rows.
    return name == "graph" or (name in ("horizon", "lookback") and isinstance(value, str))


def as_paths(data: Any) -> list[str] | None:
    """The paths that `data` names, or None if it is data in memory."""
    items = [] if data is None else list(data) if isinstance(data, list | tuple) else [data]
    if all(isinstance(item, str | os.PathLike) for item in items):
        return [os.fspath(item) for item in items]
    return None


def _is_auto(name: str, value: Any) -> bool:
    return name in RULES and RULES[name].auto and isinstance(value, str) and value == "auto"


def _shown(value: Any) -> str:
    return (
        "not set" if value is None else ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
    )
