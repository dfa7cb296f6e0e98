"""Parquet: a row is a sample. Written as one binary column, `data`; any columns can be read."""

from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from instep._base.parquet_footer import read_footer
from instep._storage.formats.content import Content
from instep._storage.stores.reader import Damaged, Reader, check_sample_count

_ROW_GROUP_BYTES = 2**22
_SCHEMA = pa.schema([pa.field("data", pa.binary(), nullable=False)])


def write(file: IO[bytes], content: Content) -> None:
    at_once = max(1, _ROW_GROUP_BYTES // content.sample_bytes)
    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(file, _SCHEMA, **plain) as writer:
        for first in range(0, content.samples, at_once):
            count = min(at_once, content.samples - first)
            offsets = np.arange(count + 1, dtype=np.int32) * content.sample_bytes
            buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content.take(count * content.sample_bytes))]
            column = pa.Array.from_buffers(pa.binary(), count, buffers)
            writer.write_batch(pa.RecordBatch.from_arrays([column], schema=_SCHEMA))


def read(source: Reader, wanted: range, samples: int) -> Iterator[int]:
    """Row groups are read whole, and not decoded."""
    metadata = _metadata(source)
    check_sample_count(metadata.num_rows, samples)
    first = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        count = len(range(max(first, wanted.start), min(first + group.num_rows, wanted.stop)))
        first += group.num_rows
        if count:
            columns = list(map(group.column, range(group.num_columns)))
            starts = [column.dictionary_page_offset or column.data_page_offset for column in columns]
            stops = [at + column.total_compressed_size for at, column in zip(starts, columns, strict=True)]
            source.pass_over(min(starts), max(stops))
            yield count


def _metadata(source: Reader) -> pq.FileMetaData:
    if (footer := read_footer(source.read, source.size)) is None:
        raise Damaged("is cut short or is not Parquet: it has no footer")
    try:
        return pq.read_metadata(pa.BufferReader(footer))
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise Damaged(f"has a corrupt footer ({error})") from error
