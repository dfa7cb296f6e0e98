"""Train forecasters of dynamical systems on many processes, and keep every rank in step."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from instep._base.errors import InputError, InstepError, RankError
from instep._base.extras import import_name

if TYPE_CHECKING:
    from instep._dynamics.modes import modes
    from instep._forecast.backtest.job import Backtest, backtest
    from instep._forecast.oneshot import forecast
    from instep._forecast.run import Run, load, train
    from instep._ranks.launch import launch
    from instep._ranks.world import World, init

__version__ = "0.1.0"
__all__ = [
    "Backtest",
    "InputError",
    "InstepError",
    "RankError",
    "Run",
    "World",
    "backtest",
    "forecast",
    "init",
    "launch",
    "load",
    "modes",
    "train",
]

# Imported on first use, so that `import instep` loads no torch.
_HOMES = {
    "Backtest": "_forecast.backtest.job",
    "Run": "_forecast.run",
    "World": "_ranks.world",
    "backtest": "_forecast.backtest.job",
    "forecast": "_forecast.oneshot",
    "init": "_ranks.world",
    "launch": "_ranks.launch",
    "load": "_forecast.run",
    "modes": "_dynamics.modes",
    "train": "_forecast.run",
}
_SUBPACKAGES = ("compat", "dask", "loader", "spark")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"instep.{name}")
    return import_name(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
