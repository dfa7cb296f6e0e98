"""Time series: read them from what people have, and put them on a calendar."""

from typing import TYPE_CHECKING, Any

from instep._base.extras import import_name
from instep._data.options import ReadOptions

if TYPE_CHECKING:
    from instep._data.dataset import Dataset
    from instep._data.layout import Layout
    from instep._data.output.forecasts import forecast_table, write_forecast, write_table
    from instep._data.output.frames import as_frame
    from instep._data.reading import read
    from instep._data.simulation.climate import simulate_climate
    from instep._data.simulation.grid import simulate_grid

__all__ = [
    "Dataset",
    "Layout",
    "ReadOptions",
    "as_frame",
    "forecast_table",
    "read",
    "simulate_climate",
    "simulate_grid",
    "write_forecast",
    "write_table",
]

# Imported on first use: parsing a command needs the options without NumPy, and a rank needs no reader.
_HOMES = {
    "Dataset": "dataset",
    "Layout": "layout",
    "as_frame": "output.frames",
    "forecast_table": "output.forecasts",
    "read": "reading",
    "simulate_climate": "simulation.climate",
    "simulate_grid": "simulation.grid",
    "write_forecast": "output.forecasts",
    "write_table": "output.forecasts",
}


def __getattr__(name: str) -> Any:
    return import_name(__name__, _HOMES, name)
