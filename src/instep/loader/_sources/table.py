"""Rows that are already in memory."""

from collections.abc import Sequence
from hashlib import blake2b

import pyarrow as pa

from instep._base.errors import InputError
from instep._base.spark_vectors import BadValue
from instep.loader._columns import Column, select
from instep.loader._leaves import Leaf, Nest, leaves_of, split


class TableSource:
    remote = False

    def __init__(self, table: pa.Table, wanted: Sequence[str] | None) -> None:
        leaves = leaves_of(table.schema)
        if len({leaf.name for leaf in leaves}) < len(leaves):
            raise InputError("The table has two columns of the same name. Rename one.")
        self.leaves = select(leaves, table.column_names if wanted is None else wanted, "The table")
        self._table = table.select(list(dict.fromkeys(leaf.path[0] for leaf in self.leaves)))
        self.rows = table.num_rows
        self.description = "a table in memory"
        flat = [leaf for leaf in self.leaves if not leaf.lists]
        self.with_nulls = {
            leaf.name
            for piece in self._nests(flat, range(self.rows))
            for leaf, nest in zip(flat, piece, strict=True)
            if nest.values.null_count
        }

    @property
    def fingerprint(self) -> str:
        spots = range(0, self.rows, max(1, self.rows // 8))
        nests = (nest for row in spots for nest in self._nests(self.leaves, range(row, row + 1))[0])
        return blake2b(" ".join(str(nest.values) for nest in nests).encode(), digest_size=8).hexdigest()

    def head(self, leaves: list[Leaf], rows: int) -> list[list[Nest]]:
        return self._nests(leaves, range(rows))

    def column(self, column: Column, ranges: Sequence[range]) -> list[pa.Array]:
        arrays = []
        for rows in ranges:
            start = rows.start
            for nests in self._nests(column.leaves, rows):
                try:
                    arrays.append(column.build(nests))
                except BadValue as bad:
                    raise InputError(
                        f"Row {start + bad.row} (from 0): column {column.name!r} {bad}"
                    ) from None
                start += nests[0].rows
        return arrays

    def _nests(self, leaves: Sequence[Leaf], rows: range) -> list[list[Nest]]:
        part = self._table.select(list(dict.fromkeys(leaf.path[0] for leaf in leaves))).slice(
            rows.start, len(rows)
        )
        names = [leaf.name for leaf in leaves_of(part.schema)]
        pieces = []
        for batch in part.to_batches():
            if len(batch):
                found = dict(
                    zip(names, (nest for array in batch.columns for nest in split(array)), strict=True)
                )
                pieces.append([found[leaf.name] for leaf in leaves])
        return pieces
