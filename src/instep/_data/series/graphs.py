"""The graph between columns."""

import numpy as np

from instep._base.errors import InputError
from instep._data.limits import MAX_NODES

NEAREST = "nearest"
_NEIGHBOURS = 4


def undirected(matrix: np.ndarray) -> np.ndarray:
    adjacency = np.maximum(matrix, matrix.T).astype(np.float64)
    np.fill_diagonal(adjacency, 1)
    return adjacency


def nearest_neighbours(positions: np.ndarray) -> np.ndarray:
    """Join each (latitude, longitude) to its nearest few on the globe."""
    check_nodes("The graph of stations", len(positions))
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


def check_nodes(where: object, nodes: float) -> None:
    if nodes > MAX_NODES:
        raise InputError(
            f"{where} has {nodes:,.0f} nodes, and the limit is {MAX_NODES:,}. Number them from 0."
        )
