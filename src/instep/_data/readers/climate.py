"""ProxyTSPRD's climate data: a folder for each month, with a table of temperatures and one of pressures."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np

from instep._base.errors import InputError, listing
from instep._data.names import plain
from instep._data.numbers import Style, parse_numbers
from instep._data.options import ReadOptions
from instep._data.parts import DATE, Part, Rows, Stamps
from instep._data.readers import delimited
from instep._data.series.graphs import nearest_neighbours
from instep._data.series.timeline import settle_times
from instep._data.sources.files import Source

KIND = "climate"
FILES = {"temperature": "wona_temp.csv", "pressure": "wona_pressure.csv"}
POSITIONS = "stations.csv"


def has_months(folder: Path) -> bool:
    return any(folder.glob("*/wona_*"))


def recognises(source: Source) -> bool:
    """One of the two files, named alone, is an ordinary table."""
    return source.folder is not None and source.plain_path.name in FILES.values()


def parts(source: Source, options: ReadOptions) -> Iterator[Part]:
    month = source.path.parent
    paths = {name: min(month.glob(f"{file}*"), default=None) for name, file in FILES.items()}
    for name in [name for name, path in paths.items() if path is None]:
        raise InputError(f"{month} has {source.path.name} but no {FILES[name]}. Each month needs both.")
    if source.path != paths["temperature"]:
        return
    tables = {name: _read(Source(path).peek(), options) for name, path in paths.items() if path}
    (first, _, _), (second, _, _) = tables.values()
    stations = first.columns
    paired = sorted(stations) == sorted(second.columns)
    times = reduce(np.union1d, [own for _, own, _ in tables.values()])
    blocks, columns = [], []
    for name, (part, own, values) in tables.items():
        if len(np.unique(own)) < len(own):
            raise InputError(
                f"{part.where} has a time twice, so its rows cannot be paired. Remove the repeat."
            )
        order = stations if paired else part.columns
        place_of = {station: place for place, station in enumerate(part.columns)}
        blocks.append(np.full((len(times), len(order)), np.nan))
        blocks[-1][np.searchsorted(times, own)] = values[:, [place_of[station] for station in order]]
        columns += [f"{name}_{station}" for station in order]
    synthetic = all(station.startswith("synthetic") for station in stations)
    yield Part(
        str(month),
        str(month.absolute()),
        columns,
        [Rows(np.hstack(blocks), Stamps({DATE: times}))],
        time_column="time",
        ignored=first.ignored | second.ignored,
        notes=["This data is synthetic."] * synthetic,
        features=2 if paired else 1,
        adjacency=_graph(month.absolute().parent / POSITIONS, stations) if paired else None,
        nodes=np.arange(len(stations)) if paired else None,
    )


def _read(source: Source, options: ReadOptions) -> tuple[Part, np.ndarray, np.ndarray]:
    part = next(
        delimited.parts(source, replace(options.for_any_columns(), time_column=None, series_column="none"))
    )
    chunks = list(part.rows)
    stamps = [chunk.stamps for chunk in chunks if chunk.stamps and len(chunk.values)]
    if not stamps or (timeline := settle_times(stamps, part, str(source), options)).calendar.scale:
        raise InputError(f"{source} has no rows with dates. Its first column must hold them.")
    return part, timeline.times, np.concatenate([chunk.values for chunk in chunks])


def _graph(path: Path, stations: list[str]) -> np.ndarray | None:
    if not path.is_file():
        return None
    table = delimited.open_table(Source(path).peek(), ReadOptions())
    cells = {plain(name): column for name, column in table.head.items()}
    if not {"station", "latitude", "longitude"} <= {*cells}:
        raise InputError(
            f"{path} has the columns {listing(cells)}. It needs station, latitude and longitude."
        )
    places = np.column_stack([parse_numbers(cells[name], Style())[0] for name in ("latitude", "longitude")])
    known = {
        name.strip(): at
        for name, at in zip(cells["station"].to_pylist(), places, strict=True)
        if np.isfinite(at).all()
    }
    if absent := [station for station in stations if station not in known]:
        raise InputError(f"{path} gives no position for {listing(absent)}. Add them.")
    return nearest_neighbours(np.array([known[station] for station in stations]))
