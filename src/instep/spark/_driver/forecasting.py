"""Apply a forecast run to a long DataFrame of many series."""

import hashlib
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from instep._base.errors import InputError
from instep.spark._driver.cluster import classic_session
from instep.spark._driver.frames import field_of, named
from instep.spark._executor.prediction import MODELS

_ROWS_AT_ONCE = 200_000
_LABEL, _PLACE = "instep_series", "instep_place"


def forecast(run: Any, frame: Any, series_column: str | Sequence[str] | None = None, **options: Any) -> Any:
    """The next `horizon` rows of every series in `frame`, as a lazy DataFrame.

    Args:
        run: What `instep.load` or `instep.train` returned. Executors need not see its folder.
        frame: Rows of many series, in any order.
        series_column: The column, or columns, that tell the series apart. The default is training's.
        **options: Those of `run.predict`, such as `interval` and `time_column`.
    """
    if not hasattr(run, "predict") or not hasattr(run, "result"):
        raise InputError(f"run is a {type(run).__name__}. Give what instep.load(folder) returns.")
    classic_session(frame.sparkSession)
    given = series_column or run.result["config"].get("series_column")
    if not given:
        raise InputError("Give series_column: the column that tells the DataFrame's series apart.")
    keys = given.split(",") if isinstance(given, str) and given not in frame.columns else given
    keys = [keys] if isinstance(keys, str) else list(keys)
    fields = [field_of(frame, key) for key in keys]
    pickled = cloudpickle.dumps(run)
    forecaster = _Forecaster(pickled, hashlib.sha256(pickled).hexdigest(), keys, options)

    # Keys go to the reader as one label, which it cannot take for a number, and which its errors can show.
    label = F.to_json(F.struct(*map(named, keys)), {"ignoreNullFields": "false"})
    labelled = frame.withColumns({_LABEL: label, _PLACE: F.monotonically_increasing_id()})
    first = frame.select(label).first()
    if first is None:
        raise InputError(
            "The DataFrame has no rows to forecast from. Check the filters and joins that make it."
        )
    one_series = labelled.where(F.col(_LABEL) == first[0]).repartition(1).sortWithinPartitions(_PLACE)
    answer = one_series.mapInArrow(
        lambda batches: forecaster.probe(batches), "schema binary, error string"
    ).first()
    if answer.error:
        raise InputError(answer.error)
    made = pa.ipc.read_schema(pa.py_buffer(answer["schema"]))
    schema = from_arrow_schema(made, prefer_timestamp_ntz=True)
    schema = type(schema)([*fields, *schema.fields])
    grouped = labelled.repartition(_LABEL).sortWithinPartitions(_LABEL, _PLACE)
    return grouped.mapInArrow(lambda batches: forecaster.forecasts(batches, made), schema)


@dataclass(frozen=True)
class _Forecaster:
    run: bytes
    digest: str
    keys: list[str]
    options: dict[str, Any]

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
            keys, values = self._predict(table)
            columns = [*keys.columns, *values.cast(made).columns]
            yield from pa.table(columns, [*self.keys, *made.names]).to_batches()

    def _predict(self, table: pa.Table) -> tuple[pa.Table, pa.Table]:
        run = MODELS.get(self.digest, lambda: pickle.loads(self.run))
        rows = table.drop_columns([*self.keys, _PLACE])
        result = run.predict(rows, **{**self.options, "output": "arrow", "series_column": _LABEL})
        if _LABEL not in result.column_names:  # One series needs no name.
            return table.select(self.keys).take(np.zeros(len(result), np.int64)), result
        sources = pc.index_in(result[_LABEL], table[_LABEL].combine_chunks())
        return table.select(self.keys).take(sources), result.drop_columns([_LABEL])


def whole_series(batches: Iterator[pa.RecordBatch], rows: int) -> Iterator[pa.Table]:
    """Sorted batches, joined into tables of about `rows` rows that cut no series in two."""
    held: list[pa.RecordBatch] = []
    for batch in filter(len, batches):
        labels = batch[_LABEL]
        last_starts = pc.index(labels, labels[-1]).as_py()
        is_boundary = last_starts or (held and held[-1][_LABEL][-1] != labels[0])
        if is_boundary and sum(map(len, held)) + last_starts >= rows:
            yield pa.Table.from_batches([*held, batch[:last_starts]])
            held, batch = [], batch[last_starts:]
        held.append(batch)
    if held:
        yield pa.Table.from_batches(held)
