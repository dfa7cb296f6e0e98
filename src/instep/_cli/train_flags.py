"""The flags of `instep train`, made from the fields of `Settings`."""

import argparse
import json
from collections.abc import Callable, Sequence
from typing import Any

from instep._base.spelling import flag
from instep._cli.data_flags import add_data_flags
from instep._forecast.config.forms import Levels, Span
from instep._forecast.config.settings import READING, RULES, Rule, Settings

# The setting at which each group of `--help-all` begins.
_GROUPS = {
    "target": "the problem",
    "model": "model",
    "batch_size": "training",
    "split": "windows",
    "ranks": "ranks and the run's folder",
    "rank_batch_size": "what a ProxyTSPRD config sets",
}
_METAVARS = {
    "out": "DIR",
    "runs_folder": "DIR",
    "start_from": "RUN",
    "holidays": "CODE",
    "pretrained": "NAME_OR_FOLDER",
}
_METAVARS |= {"stall_timeout": "SECONDS", "checkpoint_every": "STEPS"}
_METAVARS_BY_KIND = {int: "N", float: "X", tuple: "A,B,C", list: "A,B", Levels: "A,B", Span: "N"}
# What `--help` shows, beside a command's own flags.
_FIRST = (
    *("target", "known", "past", "static", "holidays", "horizon", "quantiles", "model", "split", "ranks"),
    *("out", "time_column", "series_column"),
)


def add_train_flags(parser: argparse.ArgumentParser, but: Sequence[str] = ()) -> None:
    """A flag that is not given stays None, so that a config file or a resumed run can fill it."""
    parser.add_argument("--config", metavar="FILE", help="TOML with these flags' names, or ProxyTSPRD's JSON")
    group: Any = parser
    for name, rule in RULES.items():
        if name in _GROUPS:
            group = parser.add_argument_group(_GROUPS[name])
        if name in but:
            continue
        spellings = ["--model-option"] * (name == "model_options") + [flag(name)]
        group.add_argument(*spellings, dest=name, default=None, **_argument(name, rule))
    add_data_flags(parser)


def add_brief_help(parser: argparse.ArgumentParser, own: Sequence[str]) -> None:
    """`--help` shows a forecaster's flags and the command's `own`. `--help-all` has the rest."""

    class Brief(argparse.HelpFormatter):
        def __init__(self, prog: str) -> None:
            super().__init__(prog, max_help_position=28, width=110)

        def start_section(self, heading: str | None) -> None:
            pass

        def end_section(self) -> None:
            pass

        def add_text(self, text: str | None) -> None:
            if text == parser.description:
                super().add_text(text)

        def add_argument(self, action: argparse.Action) -> None:
            if action.dest in (*_FIRST, *own, "data", "help_all") and "_" not in "".join(
                action.option_strings
            ):
                super().add_argument(action)

    class ShowAll(argparse.Action):
        def __call__(self, *_: Any) -> None:
            parser.formatter_class = argparse.HelpFormatter
            parser.print_help()
            parser.exit()

    parser.add_argument(
        "--help-all", action=ShowAll, nargs=0, help="every flag: models, training, ranks, reading"
    )
    parser.usage, parser.formatter_class = "%(prog)s DATA... [flags]", Brief


def add_trust_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-code", action="store_true", help="let a run of your own model import its module"
    )


def given_reading(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in given_settings(args).items() if name in READING}


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name, None) for name in (*RULES, *READING)}
    return {name: value for name, value in given.items() if value is not None}


def _argument(name: str, rule: Rule) -> dict[str, Any]:
    default = getattr(Settings, name)
    if rule.kind is bool:
        return {
            "action": argparse.BooleanOptionalAction,
            "help": rule.help + " (default: on)" * bool(default),
        }
    shown = "auto" if rule.auto else default
    argument: dict[str, Any] = {"help": rule.help if shown is None else f"{rule.help} (default: {shown})"}
    if rule.choices:
        return argument | {"choices": [*rule.choices, *["auto"] * rule.auto]}
    if rule.kind is dict:
        return argument | {"action": _SetOption, "metavar": "KEY=VALUE"}
    metavar = _METAVARS.get(name) or _METAVARS_BY_KIND.get(rule.kind, "NAME")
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
