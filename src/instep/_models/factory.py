"""A user's own model, named as `module:factory` or `path/to/file.py:factory`."""

import inspect
import logging
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from instep._base.errors import InputError, listing, suggest
from instep._models.contract import ModelSpec
from instep._models.head import forecast_shape
from instep._models.transform import ROLES, call, wanted_by

logger = logging.getLogger(__name__)


def user_module(spec: ModelSpec) -> torch.nn.Module:
    """Call the factory with the arguments that it names, and try what it returns on two windows."""
    factory = _find(spec.name)
    arguments = _arguments(factory, spec)
    try:
        module = factory(**arguments)
    except Exception as error:
        raise InputError(f"The model {spec.name} failed while it was built: {_where(error)}") from error
    if not isinstance(module, torch.nn.Module):
        raise InputError(
            f"The model {spec.name} returned a {type(module).__name__}. Return a torch.nn.Module."
        )
    shape, expected = (2, spec.lookback, spec.columns), (2, *forecast_shape(spec))
    if unread := [role for role in ROLES if getattr(spec, role) and role not in wanted_by(module)]:
        raise InputError(
            f"The model {spec.name} cannot take {unread[0]} inputs: "
            f"its forward has no argument {unread[0]!r}. "
            "Add one, or leave those inputs out."
        )
    try:
        with torch.no_grad():  # this also gives lazy layers their shapes
            output = call(module.float().eval(), torch.zeros(shape), blank_beside(spec, 2))
    except Exception as error:
        raise InputError(
            f"The model {spec.name} failed on an input of (windows, lookback, columns) = {shape}: "
            f"{_where(error)}"
        ) from error
    if not isinstance(output, torch.Tensor) or output.shape != expected:
        found = tuple(output.shape) if isinstance(output, torch.Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"The model {spec.name} returned {found} for an input of {shape}. It must return a tensor of "
            f"(windows, horizon, columns{', quantiles' * bool(spec.quantiles)}) = {expected}."
        )
    return module.train()


def blank_beside(spec: ModelSpec, count: int) -> dict[str, torch.Tensor]:
    rows = spec.lookback + spec.horizon
    return {
        "observed": torch.ones(count, spec.lookback, spec.columns, dtype=torch.bool),
        "past": torch.zeros(count, spec.lookback, spec.past),
        "known": torch.zeros(count, rows, spec.known),
        "static": torch.zeros(count, spec.static),
        "times": torch.zeros(count, rows, dtype=torch.float64),
        "zero": torch.zeros(count, 1, spec.columns),
    }


def gives_quantiles(name: str) -> bool:
    return "quantiles" in inspect.signature(_find(name)).parameters


def _find(name: str) -> Callable[..., Any]:
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise InputError(f"The model {name!r} must have the form module:factory, as in my_models:build.")
    try:
        module = _load_file(Path(place)) if place.endswith(".py") else _import(place)
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}.")
        if absent or (place.endswith(".py") and not Path(place).is_file()):
            raise InputError(
                f"The model {name} needs {place}, which is neither installed nor in {Path.cwd()}. "
                "Run from its folder, or add that to PYTHONPATH."
            ) from error
        raise InputError(f"The model {name} failed while {place} was imported: {_where(error)}") from error
    factory = getattr(module, attribute, None)
    if not callable(factory):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        advice = suggest(attribute, known) if known else "Define it there."
        raise InputError(f"{place} has no function or class {attribute!r}. {advice}")
    return factory


def _import(name: str) -> ModuleType:
    # A console script does not search the working folder. It goes last, so that it hides no package.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return import_module(name)


def _load_file(path: Path) -> ModuleType:
    found = spec_from_file_location(f"instep_user_model_{path.stem}", path.resolve())
    assert found is not None and found.loader is not None
    module = sys.modules[found.name] = module_from_spec(found)
    found.loader.exec_module(module)
    return module


def _arguments(factory: Callable[..., Any], spec: ModelSpec) -> dict[str, Any]:
    shape = {"lookback": spec.lookback, "horizon": spec.horizon, "columns": spec.columns}
    given = {key: value for key, value in spec.options.items() if value is not None}
    facts = ("anchor", "adjacency", *ROLES, "quantiles", "season")
    offered = {name: getattr(spec, name) for name in facts} | given | shape
    arguments: dict[str, Any] = {}
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= shape
        elif name in offered:
            arguments[name] = offered[name]
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
            raise InputError(
                f"The model {spec.name} asks for {name!r}. A factory may take: {listing(offered, most=20)}."
            )
    # `features` is the data's own, and is offered to every model.
    for name in sorted(given.keys() - arguments.keys() - {"features"}):
        if any(p.kind is p.VAR_KEYWORD for p in inspect.signature(factory).parameters.values()):
            arguments[name] = given[name]
        else:
            logger.warning("The model %s takes no option %r, so it has no effect.", spec.name, name)
    return arguments


def _where(error: Exception) -> str:
    """The error with the innermost line of the user's own code, since no traceback is shown."""
    libraries = (
        str(Path(torch.__file__).parent),
        str(Path(inspect.__file__).parent),
        "<",
        str(Path(__file__).parent),
    )
    own = [at for at in traceback.extract_tb(error.__traceback__) if not at.filename.startswith(libraries)]
    place = f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"
