"""The flags of `instep train`, made from the fields of `Settings`."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from instep._cli.data_flags import add_data_flags
from instep._forecast.settings import READING, RULES, Rule, Settings, flag

# The setting at which each group of `--help` begins.
_GROUPS = {
    "model": "model",
    "batch_size": "training",
    "split": "windows",
    "ranks": "ranks and the run's folder",
    "rank_batch_size": "what a ProxyTSPRD config sets",
}
_METAVARS = {"out": "DIR", "runs_folder": "DIR", "stall_timeout": "SECONDS", "checkpoint_every": "STEPS"}


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    """A flag that is not given stays None, so that a config file or a resumed run can fill it."""
    parser.add_argument("--config", metavar="FILE", help="TOML with these flags' names, or ProxyTSPRD's JSON")
    group: Any = parser
    for name, rule in RULES.items():
        if name in _GROUPS:
            group = parser.add_argument_group(_GROUPS[name])
        group.add_argument(flag(name), default=None, **_argument(name, rule))
    add_data_flags(parser)


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name, None) for name in (*RULES, *READING)}
    return {name: value for name, value in given.items() if value is not None}


def _argument(name: str, rule: Rule) -> dict[str, Any]:
    default = getattr(Settings, name)
    if rule.kind is bool:
        return {"action": argparse.BooleanOptionalAction, "help": rule.help + " (default: on)" * default}
    shown = "auto" if rule.auto else default
    argument: dict[str, Any] = {"help": rule.help if shown is None else f"{rule.help} (default: {shown})"}
    if rule.choices:
        return argument | {"choices": [*rule.choices, *["auto"] * rule.auto]}
    if rule.kind is dict:
        return argument | {"action": _SetOption, "metavar": "KEY=VALUE"}
    metavar = _METAVARS.get(name) or {int: "N", float: "X", tuple: "A,B,C"}.get(rule.kind, "NAME")
    return argument | {"metavar": metavar, "type": _number_or_text(rule.kind)}


def _number_or_text(kind: type) -> Callable[[str], Any]:
    """Text that is no number is passed on, for `Settings` to accept as "auto" or to explain."""

    def convert(text: str) -> Any:
        try:
            return kind(text) if kind in (int, float) else text
        except ValueError:
            return text

    return convert


class _SetOption(argparse.Action):
    def __call__(
        self, parser: Any, namespace: argparse.Namespace, pair: Any, option: str | None = None
    ) -> None:
        key, equals, text = pair.partition("=")
        if not equals:
            parser.error(f"{option} takes KEY=VALUE, such as delays=4, and may be repeated")
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        setattr(namespace, self.dest, {**(getattr(namespace, self.dest) or {}), key: value})
