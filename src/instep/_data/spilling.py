"""A Spark or Dask DataFrame, passed through this process a partition at a time, as Parquet on its disk."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from instep._base.errors import InputError
from instep._data.readers import memory
from instep._data.sources.files import Source
from instep._data.storing.cache import cache_folder, unwritable
from instep._data.tables.cells import check_distinct

_CELLS_IN_A_FILE = 1 << 22


@dataclass(frozen=True)
class Spilled:
    sources: list[Source]


@contextmanager
def on_disk(data: Any) -> Iterator[Any]:
    """`Spilled` for such a frame, while its files last. Any other data is given back as it is."""
    tables: Iterator[pa.Table]
    dask = sys.modules.get("dask.dataframe")
    if dask and isinstance(data, dask.DataFrame):
        pandas = sys.modules["pandas"]
        tables = (memory.from_pandas(piece.compute(), pandas) for piece in data.to_delayed())
    elif type(data).__module__.startswith("pyspark.sql") and hasattr(data, "mapInArrow"):
        tables = _of_spark(data)
    else:
        yield data
        return
    with ExitStack() as stack:
        try:
            cache_folder().mkdir(parents=True, exist_ok=True)
            folder = Path(stack.enter_context(TemporaryDirectory(dir=cache_folder())))
        except OSError as error:
            raise unwritable(cache_folder(), error) from error
        sources = [_written(table, folder / f"part-{n}.parquet") for n, table in enumerate(_joined(tables))]
        if not sources:
            raise InputError(f"{memory.NAME} has no rows.")
        yield Spilled(sources)


def _of_spark(frame: Any) -> Iterator[pa.Table]:
    def packed(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Local, so that it is sent whole and the executors need no instep."""
        for batch in batches:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(
                sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")
            ) as out:
                out.write_batch(batch)
            yield pa.record_batch({"packed": pa.array([sink.getvalue().to_pybytes()])})

    check_distinct(frame.columns, memory.NAME)
    for (content,) in frame.mapInArrow(packed, "packed binary").toLocalIterator(prefetchPartitions=True):
        yield pa.ipc.open_stream(bytes(content)).read_all()


def _joined(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    cells = 0
    for table in chain((table for table in tables if len(table)), [None]):
        if table is not None:
            check_distinct(table.column_names, memory.NAME)
            held.append(table)
            cells += table.num_rows * table.num_columns
        if held and (table is None or cells >= _CELLS_IN_A_FILE):
            try:
                yield pa.concat_tables(held, promote_options="permissive")
            except pa.ArrowException as error:
                raise InputError(
                    f"{memory.NAME} has partitions of unlike types: {error}. Cast them."
                ) from error
            held, cells = [], 0


def _written(table: pa.Table, path: Path) -> Source:
    import pyarrow.parquet as pq

    try:
        pq.write_table(table, path)
    except OSError as error:
        raise unwritable(path.parent.parent, error) from error
    return Source(path, path.parent, label=memory.NAME)
