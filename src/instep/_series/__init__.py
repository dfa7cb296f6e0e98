"""Time series: read them from what people have, put them on a calendar, and cut windows by index."""

from typing import TYPE_CHECKING, Any

from instep._extras import import_name
from instep._series.options import ReadOptions

if TYPE_CHECKING:
    from instep._series.dataset import Dataset
    from instep._series.forecasts import forecast_table, write_table
    from instep._series.reading import read
    from instep._series.scaling import Scaling
    from instep._series.simulation.climate import simulate_climate
    from instep._series.simulation.grid import simulate_grid
    from instep._series.windows import Split, WindowSet, last_windows, split

__all__ = [
    "Dataset",
    "ReadOptions",
    "Scaling",
    "Split",
    "WindowSet",
    "forecast_table",
    "last_windows",
    "read",
    "simulate_climate",
    "simulate_grid",
    "split",
    "write_table",
]

# Imported on first use: `instep --help` needs the options without NumPy, and a rank needs no reader.
_HOMES = {
    "Dataset": "dataset",
    "Scaling": "scaling",
    "Split": "windows",
    "WindowSet": "windows",
    "forecast_table": "forecasts",
    "last_windows": "windows",
    "read": "reading",
    "simulate_climate": "simulation.climate",
    "simulate_grid": "simulation.grid",
    "split": "windows",
    "write_table": "forecasts",
}


def __getattr__(name: str) -> Any:
    return import_name(__name__, _HOMES, name)
