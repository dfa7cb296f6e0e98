"""Spark's vectors, which reach instep in DataFrames and in Parquet files.

A vector of type 1 is dense, with only `values`. One of type 0 is sparse, and also has `size` and `indices`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

VECTOR_FIELDS = ["type", "size", "indices", "values"]


class BadValue(Exception):
    """A row, counted within the piece in hand, cannot be converted. The caller adds the column and place."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


@dataclass(frozen=True)
class SparseRows:
    """Compressed rows. Indexing gives dense ones, so that only a batch is ever dense."""

    ends: NDArray[np.int64]  # of each row's entries, after a first 0
    indices: NDArray[np.int32]
    values: NDArray[Any]
    width: int

    @classmethod
    def of(cls, dense: NDArray[Any]) -> "SparseRows":
        rows, indices = dense.nonzero()
        ends = np.searchsorted(rows, np.arange(len(dense) + 1))
        return cls(ends, indices.astype(np.int32), dense[rows, indices], dense.shape[1])

    @classmethod
    def of_vectors(
        cls, sparse: NDArray[np.bool_], indices: tuple[Any, Any], values: tuple[Any, Any], width: int
    ) -> "SparseRows":
        """`indices` and `values` are each row's number of entries, and all the entries end to end."""
        (index_counts, places), (counts, numbers) = indices, values
        if (wrong := np.flatnonzero(index_counts != counts * sparse)).size:
            raise BadValue(int(wrong[0]), "has a vector whose indices and values differ in number.")
        if (wrong := np.flatnonzero((places < 0) | (places >= width))).size:
            row = int(np.searchsorted(np.cumsum(index_counts), wrong[0], side="right"))
            raise BadValue(row, f"has the index {places[wrong[0]]} in a vector of {width}.")
        if not sparse.all():
            given, places = places, _runs(np.zeros_like(counts), counts)
            places[np.repeat(sparse, counts)] = given
        return cls(np.append(0, np.cumsum(counts, dtype=np.int64)), places.astype(np.int32), numbers, width)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ends) - 1, self.width

    def __getitem__(self, rows: NDArray[np.int64] | slice) -> NDArray[Any]:
        starts = self.ends[:-1][rows]
        counts = self.ends[1:][rows] - starts
        entries = _runs(starts, counts)
        dense = np.zeros((len(starts), self.width), self.values.dtype)
        places = (np.arange(len(starts)) * self.width).repeat(counts)
        places += self.indices.take(entries)
        dense.ravel()[places] = self.values.take(entries)
        return dense


def _runs(starts: NDArray[Any], counts: NDArray[Any]) -> NDArray[np.int64]:
    """The ranges of `counts` numbers from `starts`, end to end."""
    runs = (starts - counts.cumsum() + counts).repeat(counts)
    runs += np.arange(len(runs))
    return runs
