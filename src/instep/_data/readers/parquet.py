"""Parquet and Arrow files. The files of a folder are pieces of one table, with Hive's key=value folders."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError
from instep._data.arrow_numpy import from_numpy, from_texts
from instep._data.limits import check_expansion, check_shape
from instep._data.options import ReadOptions
from instep._data.parts import Part
from instep._data.sources.files import Source
from instep._data.tables.cells import Cells, Chunk, Ragged, cells_of, check_distinct
from instep._data.tables.conversion import table_part
from instep._data.tables.roles import Roles

KIND = "table"
MAGIC = b"PAR1"
_ARROW = b"ARROW1"
_BATCH_CELLS = 1 << 19
_PART_NAME = re.compile(r"part[-._]?\d|[0-9a-f]{32}-\d")  # as Spark, Dask and pyarrow name a table's pieces


def recognises(source: Source) -> bool:
    return source.head.startswith((MAGIC, _ARROW)) or source.suffix in (".parquet", ".pq", ".feather")


def parts(source: Source, options: ReadOptions) -> Iterator[Part]:
    numbered = bool(_PART_NAME.match(source.path.name))
    whole = source.folder is None and not numbered

    head = next(cells(source, rows=4096), None)
    if head is None:
        if whole:
            raise InputError(f"{source} has no rows of data. Check that it was written whole.")
        return

    def chunks(roles: Roles) -> Iterator[Chunk]:
        for own in cells(source, roles.needed):
            kept = source.keep(own) if source.keep else own
            if any(map(len, kept.values())):
                yield partial(_as_chunk, kept)

    part = table_part(head, chunks, str(source), source.stem, options)
    part.whole, part.numbered = whole, numbered
    yield part


def _as_chunk(own: Cells) -> tuple[Cells, Ragged]:
    return own, {}


def cells(source: Source, names: list[str] | None = None, rows: int | None = None) -> Iterator[Cells]:
    """Those of these columns that the file has, and its folders' keys."""
    for batch in batches(source, names, rows):
        each = from_numpy(np.zeros(batch.num_rows, np.int8))
        yield {key: from_texts([value]).take(each) for key, value in source.partition.items()} | cells_of(
            batch
        )


def open_file(source: Source) -> Any:
    import pyarrow.parquet as pq

    with source.failing_as("Parquet file", pa.ArrowException):
        # Spark's old timestamps overflow in nanoseconds outside 1677 to 2262.
        return pq.ParquetFile(
            source.seekable(), coerce_int96_timestamp_unit="us", buffer_size=1 << 16, pre_buffer=False
        )


def batches(
    source: Source, names: list[str] | None = None, rows: int | None = None
) -> Iterator[pa.RecordBatch]:
    with source.failing_as("Parquet or Arrow file", pa.ArrowException):
        if source.head.startswith(_ARROW):
            file = pa.ipc.open_file(source.seekable())
            stream = (file.get_batch(number) for number in range(file.num_record_batches))
            schema = file.schema
        else:
            file = open_file(source)
            schema = file.schema_arrow
            names = names and [name for name in names if name in schema.names]
            width = max(1, len(names or schema))
            check_shape(source, file.metadata.num_rows, len(schema))
            stored = len(source.piped or b"") or source.path.stat().st_size
            check_expansion(source, stored, file.metadata.num_rows * width * 8, times=16)
            stream = file.iter_batches(
                rows or max(1024, _BATCH_CELLS // width), columns=names, use_threads=rows is None
            )
        check_distinct(schema.names, source)
        yield from (batch for batch in stream if batch.num_rows)
