"""The names, arguments and flags that exist, and those of them that a manual shows."""

import argparse
import inspect
import re
from importlib import import_module

from instep._cli.main import build_parser

MODULES = {
    "instep": "README index training inference models data ranks profiling launchers",
    "instep.loader": "loader from-merlin",
    "instep.dask": "dask",
    "instep.spark": "spark",
    **{f"instep.compat.horovod.{name}": "from-horovod" for name in ("torch", "tensorflow", "keras")},
}


def flags(parser=None, command="instep"):
    for action in (parser or build_parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from flags(subparser, f"{command} {name}")
        else:
            for flag in action.option_strings:
                yield f"{command} {flag}"
                yield from (f"{command} {flag} {choice}" for choice in action.choices or ())


def names(module):
    for name in import_module(module).__all__:
        yield from _members(f"{module}.{name}", getattr(import_module(module), name))


def _members(path, thing):
    yield path
    if inspect.isclass(thing):
        for name, member in inspect.getmembers_static(thing):
            if not name.startswith("_") and not inspect.isclass(member):
                yield from _members(f"{path}.{name}", member)
        # Users get a run and a world from instep, and never make one.
        thing = None if thing.__name__ in ("Run", "World") else thing.__init__
    if inspect.isfunction(thing):
        arguments = inspect.signature(thing).parameters.values()
        yield from (f"{path}({each.name})" for each in arguments if each.kind != each.VAR_KEYWORD)


def shown(pages):
    """Those whose every word is in code on their pages."""

    def words(chosen):
        code = re.findall(r"```.*?```|`[^`]+`", " ".join(page.read_text() for page in chosen), re.DOTALL)
        return set(re.findall(r"[\w-]+", " ".join(code)))

    everywhere = words(pages)
    found = [
        flag for flag in flags() if set(flag.split()) <= everywhere and not flag.endswith(("-h", "help"))
    ]
    for module, stems in MODULES.items():
        here = words(page for page in pages if page.stem in stems.split())
        found += [name for name in names(module) if set(re.findall(r"\w+", name[len(module) :])) <= here]
    return sorted(set(found))
