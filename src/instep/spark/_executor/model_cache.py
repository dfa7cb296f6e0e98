"""The models that this executor process has loaded. Spark keeps the process from one task to the next."""

from collections.abc import Callable
from typing import Any

_MOST = 4  # A pipeline may hold several models, and a tuning run makes hundreds.
_models: dict[str, Any] = {}


def load_once(digest: str, load: Callable[[], Any]) -> Any:
    _models[digest] = _models.pop(digest) if digest in _models else load()
    if len(_models) > _MOST:
        del _models[next(iter(_models))]
    return _models[digest]
