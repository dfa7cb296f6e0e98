"""A Spark or Dask DataFrame as temporary Parquet files.

A worker that can write to their folder writes its rows there and answers with the file's name. Any other
answers with the rows, which this process writes. Only answers count, so a task that was run twice adds no
row, and a worker with a disk of its own loses none. `write.parquet` would lose those, and the time zone.

The functions that workers run are local, so that they are sent whole and the workers need no instep.
"""

import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import pyarrow as pa

from instep._base.errors import InputError
from instep._data.readers import memory
from instep._data.sources.files import Source
from instep._data.storing.cache import cache_folder, unwritable
from instep._data.tables.cells import check_distinct

logger = logging.getLogger(__name__)

_CELLS_IN_A_FILE = 1 << 22
# What a column holds is guessed from a file's first rows, so smaller partitions are sent here to be joined.
_LEAST_ROWS, _LEAST_BYTES = 4096, 1 << 20
Answer = str | bytes


@dataclass(frozen=True)
class Spilled:
    sources: list[Source]


@contextmanager
def on_disk(data: Any, beside: str | os.PathLike[str] | None = None) -> Iterator[Any]:
    """`Spilled` for such a frame, while its files last. Any other data is given back as it is.

    The files lie in the run's folder `beside`, or above it until it exists, or else in the cache.
    """
    dask = sys.modules.get("dask.dataframe")
    if dask and isinstance(data, dask.DataFrame):
        answers = _of_dask
    elif type(data).__module__.startswith("pyspark.sql") and hasattr(data, "mapInArrow"):
        answers = _of_spark
    else:
        yield data
        return
    with _temporary_folder(beside) as name:
        folder = Path(name).absolute()
        pieces = _none_small(_joined(_unpacked(answers(data, str(folder)), folder)))
        sources = [_placed(piece, folder / f"part-{n}.parquet") for n, piece in enumerate(pieces)]
        if not sources:
            raise InputError(f"{memory.NAME} has no rows.")
        yield Spilled(sources)


def _temporary_folder(beside: str | os.PathLike[str] | None) -> TemporaryDirectory[str]:
    def inside(parent: Path) -> TemporaryDirectory[str]:  # A failed job's tasks may still be writing.
        return TemporaryDirectory(prefix=".instep-rows-", dir=parent, ignore_cleanup_errors=True)

    if beside is not None:
        with suppress(OSError):
            run = Path(beside).absolute()
            return inside(next(filter(Path.is_dir, (run, *run.parents)), run))
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return inside(cache_folder())
    except OSError as error:
        raise unwritable(cache_folder(), error) from error


def _answering(folder: str) -> Callable[[pa.Table], Answer]:
    def answer(table: pa.Table) -> Answer:
        import pyarrow.parquet as pq

        if len(table) >= _LEAST_ROWS or table.nbytes >= _LEAST_BYTES:
            with suppress(OSError):  # The folder's name is random, so a worker that finds it shares it.
                pq.write_table(table, f"{folder}/{(name := uuid4().hex)}")
                return name
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as out:
            out.write_table(table)
        return bytes(sink.getvalue())

    return answer


def _of_dask(frame: Any, folder: str) -> Iterator[Answer]:
    import cloudpickle
    import dask

    cloudpickle.register_pickle_by_value(memory)
    try:
        converter, answer = cloudpickle.dumps(memory.from_pandas), _answering(folder)
    finally:
        cloudpickle.unregister_pickle_by_value(memory)

    def write(partition: Any) -> Answer:
        import pandas as pd

        return answer(pickle.loads(converter)(partition, pd))

    # Together, so that what the partitions share is computed once. Rows wait on the cluster for their turn.
    for own in dask.persist(*map(dask.delayed(write), frame.to_delayed())):
        yield own.compute()


def _of_spark(frame: Any, folder: str) -> Iterator[Answer]:
    answer, schema = _answering(folder), pa.schema({"name": pa.string(), "rows": pa.binary()})

    def write(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        held, cells = [], 0
        for batch in chain(batches, [None]):
            if batch is not None:
                held.append(batch)
                cells += batch.num_rows * batch.num_columns
            if held and (batch is None or cells >= _CELLS_IN_A_FILE):
                own = answer(pa.Table.from_batches(held))
                yield pa.RecordBatch.from_pylist([{"name" if isinstance(own, str) else "rows": own}], schema)
                held, cells = [], 0

    def look(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield from (batch for batch in batches if not os.access(folder, os.W_OK))

    check_distinct(frame.columns, memory.NAME)
    answers = frame.mapInArrow(write, "name string, rows binary")
    # `collect` runs all tasks at once, but would hold every row that is sent. The iterator runs two.
    shut_out = frame.sparkSession.range(1024).mapInArrow(look, "id long").count()
    for name, rows in answers.toLocalIterator(prefetchPartitions=True) if shut_out else answers.collect():
        yield name or bytes(rows)


def _unpacked(answers: Iterator[Answer], folder: Path) -> Iterator[Path | pa.Table]:
    unwritten = 0
    for answer in answers:
        if isinstance(answer, str):
            yield folder / answer
        elif len(table := pa.ipc.open_stream(answer).read_all()):
            check_distinct(table.column_names, memory.NAME)
            unwritten += 0 if _is_small(table) else len(table)
            yield table
    if unwritten:
        logger.warning(
            "Workers of the cluster cannot write to %s, so %s rows passed through this process, which is "
            "slower. To spare that, give `out` a folder on a disk that they share.",
            folder.parent,
            f"{unwritten:,}",
        )


def _joined(pieces: Iterator[Path | pa.Table]) -> Iterator[Path | pa.Table]:
    held: list[pa.Table] = []
    cells = 0
    for piece in chain(pieces, [None]):
        if isinstance(piece, pa.Table):
            held.append(piece)
            cells += piece.num_rows * piece.num_columns
        if held and (not isinstance(piece, pa.Table) or cells >= _CELLS_IN_A_FILE):
            yield _one_table(held)
            held, cells = [], 0
        if isinstance(piece, Path):
            yield piece


def _none_small(pieces: Iterator[Path | pa.Table]) -> Iterator[Path | pa.Table]:
    """A few rows that lie beside a written file join it."""
    if (last := next(pieces, None)) is None:
        return
    for piece in pieces:
        if _is_small(last) or _is_small(piece):
            last = _one_table([last, piece])
        else:
            yield last
            last = piece
    yield last


def _is_small(piece: Path | pa.Table) -> bool:
    return isinstance(piece, pa.Table) and len(piece) < _LEAST_ROWS and piece.nbytes < _LEAST_BYTES


def _one_table(pieces: Sequence[Path | pa.Table]) -> pa.Table:
    import pyarrow.parquet as pq

    tables = [pq.ParquetFile(piece).read() if isinstance(piece, Path) else piece for piece in pieces]
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"{memory.NAME} has partitions of unlike types: {error}. Cast them.") from error


def _placed(piece: Path | pa.Table, path: Path) -> Source:
    import pyarrow.parquet as pq

    try:
        piece.rename(path) if isinstance(piece, Path) else pq.write_table(piece, path)
    except OSError as error:
        raise InputError(
            f"The DataFrame's rows cannot be kept in {path.parent.parent}: {error.strerror or error}. "
            "Make room there, or give `out` a folder on another disk."
        ) from error
    return Source(path, path.parent, label=memory.NAME)
