"""Spark ML parameters, declared in tables, with Horovod's getters and setters."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pyspark.ml.param import Param, Params

from instep._base.errors import InputError, suggest

Kind = TypeVar("Kind", bound=type)


def declare(**table: tuple[Any, str]) -> Callable[[Kind], Kind]:
    """Give a class these parameters, each as (default, meaning). `batch_size` brings `getBatchSize`."""

    def decorate(kind: Any) -> Any:
        kind._defaults = kind._defaults | {name: default for name, (default, _) in table.items()}
        for name, (_, meaning) in table.items():
            setattr(kind, name, Param(Params._dummy(), name, meaning))
            title = "".join(word[:1].upper() + word[1:] for word in name.split("_"))
            for verb, method in zip(("get", "set"), _accessors(name), strict=True):
                if not name.startswith("_") and verb + title not in vars(kind):
                    method.__name__, method.__doc__ = verb + title, meaning
                    setattr(kind, verb + title, method)
        return kind

    return decorate


def _accessors(name: str) -> tuple[Any, Any]:
    def get(self: Any) -> Any:
        return self.getOrDefault(name)

    def set_(self: Any, value: Any) -> Any:
        return self._set(**{name: value})

    return get, set_


class Declared(Params):
    _defaults: Mapping[str, Any] = {}

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._setDefault(**self._defaults)
        self.setParams(**params)

    def setParams(self, **params: Any) -> Any:
        """Set several parameters by name."""
        for name in params.keys() - self._defaults.keys():
            raise InputError(
                f"{type(self).__name__} has no parameter {name!r}. {suggest(name, self._defaults)}"
            )
        return self._set(**params)

    def _values(self) -> dict[str, Any]:
        return {name: self.getOrDefault(name) for name in self._defaults}
