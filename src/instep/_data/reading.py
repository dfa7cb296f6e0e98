"""Read series from files or memory.

sources -> readers -> parts -> observations -> regular series, with a cache around it all for large data.
"""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError, listing
from instep._base.spelling import setting
from instep._base.urls import without_secrets
from instep._data.dataset import Dataset
from instep._data.fields.conventions import with_cells
from instep._data.layout import Layout
from instep._data.options import DEFAULT_MAX_GAP, ReadOptions
from instep._data.parts import Part
from instep._data.readers import choose_readers, memory, parts_of
from instep._data.readers.graph_files import read_graph
from instep._data.series import graphs
from instep._data.series.observations import Observations, collect
from instep._data.series.regular import regularise
from instep._data.series.stations import side_by_side
from instep._data.sources.files import Source, find_sources
from instep._data.spilling import Spilled, on_disk
from instep._data.storing import cache
from instep._data.storing.store import Store

logger = logging.getLogger(__name__)


class Named(NamedTuple):
    sources: list[Source]
    name: str  # for messages
    runs: Sequence[Path] = ()  # that lay among them
    lasting: bool = True  # another job may read the same, so the conversion is worth keeping


def read(
    source: Any, options: ReadOptions | None = None, *, layout: Layout | None = None, log_notes: bool = True
) -> Dataset:
    """Read paths, folders, globs, URLs, data in memory, or a Spark or Dask DataFrame.

    What was changed is logged. With the `layout` of earlier data, these rows are read as those were, and
    have exactly their columns.
    """
    options = options or ReadOptions()
    options = options.under(layout) if layout else options
    with on_disk(source) as data:
        if named := named_sources(data):
            dataset = read_named(named, options)
        else:
            dataset = _converted([], options, partial(_read_memory, data, options))
    for note in dataset.notes if log_notes else ():
        logger.warning("%s", note)
    return dataset


def named_sources(data: Any) -> Named | None:
    """None for data in memory."""
    if isinstance(data, Spilled):
        return Named(data.sources, memory.NAME, lasting=False)
    given = list(data) if isinstance(data, list | tuple) else [data]
    if not given:
        raise InputError("No data was given. Name a file or a folder.")
    if not all(isinstance(item, str | os.PathLike) for item in given):
        return None
    sources, runs = find_sources(given)
    return Named(sources, listing((without_secrets(os.fspath(path)) for path in given), most=3), runs)


def read_named(named: Named, options: ReadOptions) -> Dataset:
    convert = partial(_read_files, named.sources, named.name, options)
    dataset = _converted(named.sources if named.lasting else [], options, convert)
    if named.runs:  # outside the cache, which a new run beside the data must not renew
        dataset.notes.append(f"Skipped {listing(named.runs)}: written by instep train.")
    return dataset


def _converted(sources: list[Source], options: ReadOptions, convert: Callable[[Store], Dataset]) -> Dataset:
    dataset = cache.converted(sources, options, convert)
    if dataset.values.nbytes > 1 << 20:
        pa.default_memory_pool().release_unused()
    return dataset


def _read_memory(data: Any, options: ReadOptions, store: Store) -> Dataset:
    return _assemble(memory.parts(data, options), "table", memory.NAME, options, store)


def _read_files(sources: list[Source], name: str, options: ReadOptions, store: Store) -> Dataset:
    chosen, skipped = choose_readers(sources, name, options)
    dataset = _assemble(parts_of(chosen, options), chosen[0][0].KIND, name, options, store)
    skipped += [name for _, source in chosen for name in source.papers]
    dataset.notes.extend(skipped_note(skipped))
    return dataset


def skipped_note(names: list[str]) -> list[str]:
    return [f"Skipped {listing(names)}: not data of the same kind."] if names else []


def _assemble(parts: Iterable[Part], kind: str, name: str, options: ReadOptions, store: Store) -> Dataset:
    graph = None if options.graph in (None, graphs.NEAREST) else read_graph(options.graph)
    observations = collect(parts, name, options, store)
    part = observations.part
    if part.gridded:  # a variable's name stands for all its cells
        kind, options = "field", with_cells(options, part.gridded, observations.values, part.columns)
    by_station = any(column.rpartition("_")[0] in part.columns for column in options.columns or ())
    if kind == "noaa" and (options.graph or by_station):
        return _stations_as_nodes(observations, graph, by_station, options, store)
    if graph is not None and part.nodes is not None:
        # The format fixes the nodes, so the graph is fitted to them before any column is left out.
        if len(graph) != len(part.nodes) and len(graph) <= part.nodes.max():
            raise _misfit(options, graph, name, f"{len(part.nodes)} nodes, numbered up to {part.nodes.max()}")
        in_order = len(graph) == len(part.nodes) and len(graph) <= part.nodes.max()
        if len(graph) > len(part.nodes) and kind != "grid":
            raise _misfit(options, graph, name, f"{len(part.nodes)} nodes")
        part.adjacency, graph = graph if in_order else graphs.among(graph, part.nodes), None
    if options.graph == graphs.NEAREST and part.adjacency is None:
        raise InputError(
            f"{setting('graph', 'nearest')} needs the stations' positions, which {name} does not give. NOAA "
            "files have them, and climate folders take them from stations.csv. For other data, pass "
            f"{setting('graph', 'FILE')}."
        )
    dataset = regularise(observations, kind, options, store)
    return dataset if graph is None else _with_graph(dataset, graph, options)


def _stations_as_nodes(
    observations: Observations, graph: np.ndarray | None, by_station: bool, options: ReadOptions, store: Store
) -> Dataset:
    """With `by_station`, the options name columns such as temperature_726430-14920, and not signals."""
    wanted = options.columns or () if by_station else ()
    dataset = regularise(observations, "noaa", options.for_any_columns() if wanted else options, store)
    max_gap = DEFAULT_MAX_GAP if options.max_gap is None else options.max_gap
    dataset, stations = side_by_side(dataset, {name.rpartition("_")[2] for name in wanted}, max_gap, store)
    if options.graph == graphs.NEAREST:
        positions = observations.part.positions
        if unplaced := [station for station in stations if station not in positions]:
            raise InputError(
                f"{dataset.source} gives no position for {listing(unplaced)}. "
                f"Pass {setting('graph', 'FILE')}."
            )
        graph = graphs.nearest_neighbours(np.array([positions[station] for station in stations]))
    dataset = dataset if graph is None else _with_graph(dataset, graph, options)
    layout = replace(dataset.layout.only([]), columns=dataset.columns, series_column=None)
    return replace(dataset, layout=layout).with_columns(wanted or dataset.columns)


def _with_graph(dataset: Dataset, graph: np.ndarray, options: ReadOptions) -> Dataset:
    features, rest = divmod(len(dataset.columns), len(graph))
    if rest or dataset.features not in (1, features):
        has = f"{len(dataset.columns)} columns, which must be one for each node, feature after feature"
        raise _misfit(options, graph, dataset.source, has)
    return replace(dataset, adjacency=graph, features=features)


def _misfit(options: ReadOptions, graph: np.ndarray, name: str, has: str) -> InputError:
    return InputError(
        f"{setting('graph', options.graph)} has {len(graph)} nodes, and {name} has {has}. "
        "Give this data's graph, with its nodes numbered from 0."
    )
