"""Everything that a user's program can name, one fact a line.

After adding to it, renew the snapshot: python -m tests.release.surface > tests/release/surface.txt
"""

import argparse
import inspect
from importlib import import_module

from instep._cli.main import build_parser

MODULES = [
    "instep",
    "instep.loader",
    "instep.dask",
    "instep.spark",
    "instep.compat.horovod.torch",
    "instep.compat.horovod.tensorflow",
    "instep.compat.horovod.keras",
]


def facts():
    found = set(_flags("instep", build_parser()))
    for module in map(import_module, MODULES):
        for name in module.__all__:
            found.update(_names(f"{module.__name__}.{name}", getattr(module, name)))
    return found


def _names(path, thing):
    yield path
    if inspect.isclass(thing):
        for owner in thing.__mro__:
            if owner.__module__.startswith("instep"):
                for name, member in vars(owner).items():
                    if not name.startswith("_") and not inspect.isclass(member):
                        yield from _names(f"{path}.{name}", member)
        if thing.__name__ not in ("Run", "World") and inspect.isfunction(
            thing.__init__
        ):  # instep makes those
            yield from _arguments(path, thing.__init__)
    elif inspect.isfunction(thing):
        yield from _arguments(path, thing)


def _arguments(path, function):
    parameters = [item for item in inspect.signature(function).parameters.values() if item.name != "self"]
    for place, item in enumerate(parameters):
        plain = isinstance(item.default, int | float | str | tuple | None)
        default = "" if item.default is item.empty else f"={item.default!r}" if plain else "=..."
        prefix = {item.VAR_POSITIONAL: "*", item.VAR_KEYWORD: "**", item.KEYWORD_ONLY: ""}.get(
            item.kind, f"{place}: "
        )
        yield f"{path}({prefix}{item.name}{default})"


def _flags(command, parser):
    yield command
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _flags(f"{command} {name}", subparser)
            continue
        for flag in action.option_strings or [action.dest.upper()]:
            yield f"{command} {flag}" + " (required)" * bool(action.required and action.option_strings)
            yield from (f"{command} {flag} {choice}" for choice in action.choices or ())


if __name__ == "__main__":
    print("\n".join(sorted(facts())))
