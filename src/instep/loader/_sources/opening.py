"""Open whatever the user passes as `dataset`."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from instep._base.errors import InputError
from instep.loader._sources.listing import File, list_files
from instep.loader._sources.parquet import ParquetSource
from instep.loader._sources.table import TableSource

Source = ParquetSource | TableSource


def open_source(dataset: Any, wanted: Sequence[str] | None, storage_options: Mapping[str, Any]) -> Source:
    if _is(dataset, "pandas", "DataFrame"):
        dataset = _from_pandas(dataset, wanted)
    if isinstance(dataset, pa.RecordBatch):
        dataset = pa.Table.from_batches([dataset])
    if isinstance(dataset, pa.Table):
        return TableSource(dataset, wanted)
    if _is(dataset, "pyarrow.dataset", "Dataset"):
        return _from_arrow_dataset(dataset, wanted)
    names = list(dataset) if isinstance(dataset, list | tuple) else [dataset]
    return ParquetSource(list_files(names, storage_options), wanted)


def _is(value: Any, module: str, name: str) -> bool:
    """Without importing the module: if nobody has, the value cannot be of its class."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _from_pandas(frame: Any, wanted: Sequence[str] | None) -> pa.Table:
    if wanted is not None and set(wanted) <= set(frame.columns):
        frame = frame[list(dict.fromkeys(wanted))]
    try:
        return pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
    except (pa.ArrowException, ValueError, TypeError) as error:
        cause = "; ".join(map(str, error.args))
        raise InputError(
            f"The frame cannot be converted: {cause}. Give each column one type and its own name."
        ) from error


def _from_arrow_dataset(dataset: Any, wanted: Sequence[str] | None) -> Source:
    """Whole Parquet files are streamed. Anything else, such as a filter, pyarrow reads into memory."""
    import pyarrow.dataset as ds
    import pyarrow.fs

    parquet = isinstance(dataset, ds.FileSystemDataset) and isinstance(dataset.format, ds.ParquetFileFormat)
    # pyarrow has no public way to ask whether a dataset is filtered.
    if parquet and not getattr(dataset, "_scan_options", True) and dataset.files:
        fragments = list(dataset.get_fragments())
        local = isinstance(dataset.filesystem, pyarrow.fs.LocalFileSystem)
        files = []
        for fragment, about in zip(fragments, dataset.filesystem.get_file_info(dataset.files), strict=True):
            keys = ds.get_partition_keys(fragment.partition_expression)
            partition = {key: pa.scalar(value, dataset.schema.field(key).type) for key, value in keys.items()}
            files.append(
                File(fragment.path, about.size or 0, None if local else dataset.filesystem, partition)
            )
        source = ParquetSource(files, dataset.schema.names if wanted is None else wanted)
        if source.rows == dataset.count_rows():  # else its fragments are parts of files
            return source
    known = wanted is not None and set(wanted) <= set(dataset.schema.names)
    return TableSource(dataset.to_table(columns=list(dict.fromkeys(wanted or ())) if known else None), wanted)
