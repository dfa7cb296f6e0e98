"""What training minimises. A new loss is one file here and one line in LOSSES. Importing this loads no torch.

A loss maps (forecast, truth, quantile levels) to the error of each cell, as (windows, horizon, columns).
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

LOSSES = {
    "squared": "squared:errors",
    "pinball": "pinball:errors",
}


def loss_named(name: str) -> Callable[..., Any]:
    module, function = LOSSES[name].split(":")
    return getattr(import_module(f"{__name__}.{module}"), function)
