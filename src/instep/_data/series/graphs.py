"""The graph between columns: from a file, or from where stations are."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from instep._base.errors import InputError, listing
from instep._data.limits import MAX_NODES
from instep._data.names import plain
from instep._data.sources import Source

NEAREST = "nearest"
_NEIGHBOURS = 4


def read_graph(path: str | Path) -> np.ndarray:
    """An undirected adjacency matrix with self loops."""
    from instep._data.readers import arrays, matlab

    if not Path(path).is_file():
        raise InputError(f"--graph {path} does not exist, or is not a file. Check the path.")
    source = Source(Path(path)).peek()
    if matlab.is_mat(source):
        found = matlab.load(source, ["A"])
        if "A" not in found:
            names = listing(matlab.variable_names(source))
            raise InputError(f"{path} has no adjacency matrix A. It holds {names}. Save the matrix as A.")
        matrix = found["A"]
        _check_size(path, max(np.shape(matrix), default=0))
        matrix = matrix.toarray() if hasattr(matrix, "toarray") else matrix
    elif source.head.startswith(arrays.NPY):
        matrix = arrays.load(source)
    else:
        matrix = _from_text(source)
    matrix = np.asarray(matrix)
    if (
        matrix.ndim != 2
        or matrix.shape[0] != matrix.shape[1]
        or not matrix.size
        or matrix.dtype.kind not in "biuf"
    ):
        raise InputError(
            f"{path} holds {matrix.dtype} of shape {matrix.shape}. Give a square matrix of numbers."
        )
    _check_size(path, len(matrix))
    for row, column in np.argwhere(~(np.isfinite(matrix) & (matrix >= 0)))[:1]:
        raise InputError(
            f"{path}: nodes {row} and {column} have weight {matrix[row, column]}. Give 0 or more."
        )
    return undirected(matrix)


def undirected(matrix: np.ndarray) -> np.ndarray:
    adjacency = np.maximum(matrix, matrix.T).astype(np.float64)
    np.fill_diagonal(adjacency, 1)
    return adjacency


def nearest_neighbours(positions: np.ndarray) -> np.ndarray:
    """Join each (latitude, longitude) to its nearest few on the globe."""
    _check_size("The graph of stations", len(positions))
    north, east = np.radians(positions).T
    points = np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], axis=1)
    nearest = np.argsort(-points @ points.T, axis=1, kind="stable")[:, : _NEIGHBOURS + 1]
    matrix = np.zeros((len(points), len(points)))
    np.put_along_axis(matrix, nearest, 1, axis=1)
    return undirected(matrix)


def among(adjacency: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """The graph on these nodes. Two are also joined where a path through only other nodes joins them."""
    kept = adjacency[np.ix_(nodes, nodes)]
    others = np.setdiff1d(np.arange(len(adjacency)), nodes)
    if not len(others):
        return kept
    from scipy.sparse.csgraph import connected_components

    count, islands = connected_components(adjacency[np.ix_(others, others)], directed=False)
    touches = adjacency[np.ix_(nodes, others)] @ (islands[:, None] == np.arange(count))
    return np.where(kept > 0, kept, touches @ touches.T > 0)


def narrowed(
    adjacency: np.ndarray | None, features: int, width: int, places: np.ndarray
) -> tuple[int, np.ndarray | None]:
    """The features and graph of these columns. They have one if they take the same nodes of each feature."""
    feature, node = np.divmod(places, width // features)
    features = len(np.unique(feature))
    if len(places) % features:
        return 1, None
    feature, node = feature.reshape(features, -1), node.reshape(features, -1)
    if (node != node[0]).any() or (feature != feature[:, :1]).any():
        return 1, None
    return features, None if adjacency is None else adjacency[np.ix_(node[0], node[0])]


def _from_text(source: Source) -> np.ndarray:
    """A list of edges, or a matrix."""
    lines = _text_lines(source)
    named = next((at for at, line in enumerate(lines) if {"from", "to"} <= {*map(plain, line)}), None)
    # Titles and names have no numbers, or else are not as wide as the data.
    rows = {at: line for at, line in enumerate(lines) if any(_number(cell) is not None for cell in line)}
    width = Counter(map(len, rows.values())).most_common(1)[0][0] if rows else 0
    first = next((at for at, line in rows.items() if len(line) == width or _number(line[0]) is not None), 0)
    rows = {at: line for at, line in rows.items() if at >= (first if named is None else named)}
    if not rows or width < 2:
        raise InputError(f"{source} has no edges. Give rows of from,to,cost, with nodes numbered from 0.")
    above = [line for line in lines[:first] if line] if named is None else [lines[named]]
    header = [plain(cell) for cell in above[-1]] if above else []

    def numbers(places: Sequence[int], widest: float = np.inf) -> np.ndarray:
        table = []
        for at, line in rows.items():
            table.append([_number(line[place]) if place < len(line) else None for place in places])
            if None in table[-1] or len(line) > widest:
                raise InputError(
                    f"{source}, row {at + 1}: {','.join(line)[:80]!r} does not have the {len(places)} "
                    "numbers that it needs. Correct it."
                )
        return np.array(table)

    if named is None and (width > 3 or (not header and width == len(rows))):
        table = numbers(range(width), width)
        if width > 3 or (np.array_equal(table, table.T) and not np.ptp(table.diagonal())):
            return table
    ends = numbers([0, 1] if named is None else [header.index("from"), header.index("to")])
    for row in np.flatnonzero(~((ends >= 0) & (ends == np.rint(ends))).all(axis=1))[:1]:
        raise InputError(
            f"{source}: edge {row + 1} joins {ends[row, 0]:g} and {ends[row, 1]:g}. Number nodes from 0."
        )
    _check_size(source, ends.max() + 1)
    matrix = np.zeros((int(ends.max()) + 1,) * 2)
    # A cost is a length in some files and a strength in others, so only a column called weight is one.
    weights = numbers([header.index("weight")]).ravel() if "weight" in header else 1
    matrix[tuple(ends.astype(np.int64).T)] = weights
    return matrix


def _text_lines(source: Source) -> list[list[str]]:
    """Each line's cells, without comments, or the empty columns at either side."""
    from instep._data.tables.text import decoded, find_separator, utf8_blocks

    text = decoded(b"".join(utf8_blocks(source, None)))
    separator = find_separator(text.splitlines()[:400]).replace(" ", ";")
    with source.failing_as("graph", csv.Error):
        lines = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True))
    lines = [line[0].split() if len(line) == 1 else [cell.strip() for cell in line] for line in lines]
    for line in lines:
        while line and (not line[-1] or line[0].partition(" ")[0] in ("#", "%")):
            line.pop()
    margin = min((next(at for at, cell in enumerate(line) if cell) for line in lines if line), default=0)
    return [line[margin:] for line in lines]


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def _check_size(where: object, nodes: float) -> None:
    if nodes > MAX_NODES:
        raise InputError(
            f"{where} has {nodes:,.0f} nodes, and the limit is {MAX_NODES:,}. Number them from 0."
        )
