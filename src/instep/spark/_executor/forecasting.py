"""Forecast the series that one task holds."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instep._base.errors import InputError
from instep.spark._executor.prediction import MODELS

# A row has its series' label, and a struct of the user's columns under one of the other two names.
LABEL, HISTORY, FUTURE = "instep_series", "history", "future"
_ROWS_AT_ONCE = 200_000


@dataclass(frozen=True)
class SeriesForecaster:
    run: bytes
    digest: str
    keys: list[str]
    options: dict[str, Any]  # for `run.predict`

    def probe(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """The schema of one series' forecast, which only the reader of its times knows."""
        schema = error = None
        try:
            schema = self._predict(pa.Table.from_batches(list(batches)))[1].schema.serialize().to_pybytes()
        except InputError as refusal:
            error = str(refusal)
        yield pa.record_batch(
            {"schema": pa.array([schema], pa.binary()), "error": pa.array([error], pa.string())}
        )

    def forecasts(self, batches: Iterator[pa.RecordBatch], made: pa.Schema) -> Iterator[pa.RecordBatch]:
        for table in whole_series(batches, _ROWS_AT_ONCE):
            if table[HISTORY].null_count < len(table):
                keys, values = self._predict(table)
                columns = [*keys.columns, *values.cast(made).columns]
                yield from pa.table(columns, [*self.keys, *made.names]).to_batches()

    def _predict(self, table: pa.Table) -> tuple[pa.Table, pa.Table]:
        """The forecasts, after their series' keys."""
        run = MODELS.get(self.digest, pickle.loads, self.run)
        rows, options = _rows(table, HISTORY), self.options | {"output": "arrow", "series_column": LABEL}
        if FUTURE in table.column_names:
            future = _rows(table, FUTURE)
            options["future"] = future.filter(pc.is_in(future[LABEL], rows[LABEL].unique())) or None
        result = run.predict(rows, **options)
        if LABEL not in result.column_names:  # One series needs no name.
            return rows.select(self.keys).take(np.zeros(len(result), np.int64)), result
        sources = pc.index_in(result[LABEL], rows[LABEL].combine_chunks())
        return rows.select(self.keys).take(sources), result.drop_columns([LABEL])


def _rows(table: pa.Table, side: str) -> pa.Table:
    own = table.select([LABEL, side]).drop_null() if table[side].null_count else table
    return pa.table([*own[side].flatten(), own[LABEL]], [*(field.name for field in own[side].type), LABEL])


def whole_series(batches: Iterator[pa.RecordBatch], rows: int) -> Iterator[pa.Table]:
    """Sorted batches, joined into tables of about `rows` rows that cut no series in two."""
    held: list[pa.RecordBatch] = []
    for batch in filter(len, batches):
        labels = batch[LABEL]
        last_starts = pc.index(labels, labels[-1]).as_py()
        is_boundary = last_starts or (held and held[-1][LABEL][-1] != labels[0])
        if is_boundary and sum(map(len, held)) + last_starts >= rows:
            yield pa.Table.from_batches([*held, batch[:last_starts]])
            held, batch = [], batch[last_starts:]
        held.append(batch)
    if held:
        yield pa.Table.from_batches(held)
