"""The graph between columns, from a list of edges or a matrix."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from instep._base.errors import InputError, listing
from instep._base.spelling import setting
from instep._data.names import plain
from instep._data.readers import arrays, matlab
from instep._data.series.graphs import check_nodes, undirected
from instep._data.sources.files import Source
from instep._data.tables.text import find_separator, whole_text


def read_graph(path: str | Path) -> np.ndarray:
    """An undirected adjacency matrix with self loops."""
    if not Path(path).is_file():
        raise InputError(f"{setting('graph', path)} does not exist, or is not a file. Check the path.")
    source = Source(Path(path)).peek()
    if matlab.is_mat(source):
        found = matlab.load(source, ["A"])
        if "A" not in found:
            names = listing(matlab.variable_names(source))
            raise InputError(f"{path} has no adjacency matrix A. It holds {names}. Save the matrix as A.")
        matrix = found["A"]
        check_nodes(path, max(np.shape(matrix), default=0))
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
    check_nodes(path, len(matrix))
    for row, column in np.argwhere(~(np.isfinite(matrix) & (matrix >= 0)))[:1]:
        raise InputError(
            f"{path}: nodes {row} and {column} have weight {matrix[row, column]}. Give 0 or more."
        )
    return undirected(matrix)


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
    check_nodes(source, ends.max() + 1)
    matrix = np.zeros((int(ends.max()) + 1,) * 2)
    # A cost is a length in some files and a strength in others, so only a column called weight is one.
    weights = numbers([header.index("weight")]).ravel() if "weight" in header else 1
    matrix[tuple(ends.astype(np.int64).T)] = weights
    return matrix


def _text_lines(source: Source) -> list[list[str]]:
    """Each line's cells, without comments, or the empty columns at either side."""
    text = whole_text(source, None)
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
