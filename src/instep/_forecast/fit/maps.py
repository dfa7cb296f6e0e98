"""One test window of a gridded field, and where its cells lie, for the report's maps."""

from typing import Any

import numpy as np

from instep._forecast.problem.preparation import Prepared

_MOST_VARIABLES = 4
_MOST_CELLS = 10_000  # of one map. A finer grid is thinned


def maps_of(prepared: Prepared, origin: int, forecast: np.ndarray) -> list[dict[str, Any]]:
    """`forecast` is that of the last lead of the window at `origin`, in the data's units.

    A map is a list of rows, from north to south. `places` has each cell's number among the targets, or -1.
    """
    field, problem, padding = prepared.dataset.field, prepared.problem, prepared.padding
    if field is None or not field.latitude or not field.longitude:
        return []
    latitude, longitude = field.coordinates[field.latitude], field.coordinates[field.longitude]
    if len(latitude.dims) != 1 or len(longitude.dims) != 1 or latitude.dims == longitude.dims:
        return []
    last = origin + problem.horizon - 1
    states = {"forecast": forecast}
    repeated = {period: origin - period + (problem.horizon - 1) % period for period in (1, *problem.seasons)}
    for name, row in {"truth": last, **{str(period): row for period, row in repeated.items()}}.items():
        if row >= padding.starts[padding.segment(np.array(origin - 1))]:
            states[name] = prepared.targets.values[padding.data_rows(np.array(row))[0]]
    degrees = np.array(latitude.values, float), np.unwrap(np.array(longitude.values, float), period=360)
    stride = int(np.ceil(np.sqrt(len(degrees[0]) * len(degrees[1]) / _MOST_CELLS)))
    down, across = np.argsort(-degrees[0])[::stride], np.argsort(degrees[1])[::stride]
    weights, maps = field.area_weights(problem.targets), []
    for name, variable in field.variables.items():
        dims, places = field.cell_dims(name), field.places(name, problem.targets)
        if not {*latitude.dims, *longitude.dims} <= {*dims} or places.max() < 0:
            continue
        places = np.moveaxis(places, [dims.index(latitude.dims[0]), dims.index(longitude.dims[0])], [0, 1])
        layers = places.reshape(*places.shape[:2], -1)
        layer = layers[..., (layers >= 0).any(axis=(0, 1)).argmax()]
        drawn, cells = layer[np.ix_(down, across)], layer[layer >= 0]
        maps.append(
            {
                "variable": name,
                "units": variable.attrs.get("units", ""),
                "layers": layers.shape[2],
                "time": padding.calendar.labels(padding.times(np.array([last])))[0],
                "latitudes": degrees[0][down].tolist(),
                "longitudes": degrees[1][across].tolist(),
                "places": drawn.tolist(),
                "weights": dict(zip(map(str, cells), weights[cells].round(6).tolist(), strict=True)),
                "states": {
                    key: np.where(drawn >= 0, own[drawn], np.nan).tolist() for key, own in states.items()
                },
            }
        )
    return maps[:_MOST_VARIABLES]
