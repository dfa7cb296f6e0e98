"""NumPy arrays of (rows), (rows, columns) or (series, rows, columns), in .npy and .npz files."""

from collections.abc import Iterator
from tokenize import TokenError
from typing import Any

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError, listing
from instep._base.row_blocks import row_blocks
from instep._data.arrow_numpy import from_numpy, from_texts
from instep._data.limits import check_shape
from instep._data.names import UNNAMED
from instep._data.numbers import number_style, without_codes
from instep._data.options import ReadOptions
from instep._data.parts import Part, Rows
from instep._data.sources.files import ZIP, Source
from instep._data.tables.conversion import table_part
from instep._data.tables.time_columns import TIME_NAME

KIND = "table"
NPY = b"\x93NUMPY"


def recognises(source: Source) -> bool:
    zipped_arrays = source.head.startswith(ZIP) and b".npy" in source.head[:300]
    return source.head.startswith(NPY) or zipped_arrays or source.suffix in (".npy", ".npz")


def parts(source: Source, options: ReadOptions) -> Iterator[Part]:
    name = source.stem
    if not source.head.startswith(ZIP):
        yield from array_parts(load(source), str(source), name, options)
        return
    with source.failing_as("NumPy file"), source.open_archive():
        held = load(source)
    with held:
        arrays = {key: load(source, held, key) for key in held.files}
    arrays = {key: array for key, array in arrays.items() if np.ndim(array)}
    tables = {key: array for key, array in arrays.items() if array.ndim > 1}
    timed = [key for key, array in arrays.items() if array.dtype.kind == "M" or TIME_NAME.fullmatch(key)]
    if (
        len(arrays) > 1
        and len(set(map(len, arrays.values()))) == 1
        and (not tables or (len(tables) == 1 and timed))
    ):
        # Columns by name; or one matrix with its times.
        columns = {key: array for key, array in arrays.items() if array.ndim == 1}
        for matrix in tables.values():
            columns |= {str(place): column for place, column in enumerate(matrix.reshape(len(matrix), -1).T)}
        yield _from_columns(columns, str(source), name, options)
        return
    for key, array in (tables or arrays).items():
        yield from array_parts(array, f"{source}, array {key!r}", f"{name}/{key}", options)


def load(source: Source, archive: Any = None, key: str = "") -> Any:
    """What the file holds, or one array of it. Nothing is ever unpickled."""
    if not source.head.startswith((NPY, ZIP)):
        raise InputError(f"{source} is not a NumPy file: it does not start as one. Check what wrote it.")
    with source.failing_as("NumPy file", ValueError, TypeError, SyntaxError, TokenError, OverflowError):
        try:
            if archive is not None:
                return archive[key]
            content = source.seekable()
            return np.load(content, "r" if isinstance(content, str) else None, allow_pickle=False)
        except MemoryError as error:
            raise InputError(
                f"{source} is damaged, or too large for memory: {error}. Save it as .npy."
            ) from error
        except ValueError as error:
            if "object" in str(error).lower():
                raise InputError(
                    f"{source} holds pickled Python objects, which are never loaded. Save it as numbers."
                ) from error
            raise


def array_parts(array: np.ndarray, where: str, name: str, options: ReadOptions) -> Iterator[Part]:
    if array.dtype.names and array.ndim == 1:
        yield _from_columns({field: array[field] for field in array.dtype.names}, where, name, options)
        return
    if array.dtype.kind not in "biuf" or not 1 <= array.ndim <= 3 or not array.size:
        raise InputError(
            f"{where} holds {array.dtype} of shape {array.shape}. "
            "Give real numbers of shape (rows, columns), or (series, rows, columns)."
        )
    if array.ndim == 3:
        check_shape(where, len(array) * array.shape[1], array.shape[2])
        for number, series in enumerate(array):
            yield from array_parts(series, where, f"{name}/{number}", options)
        return
    matrix = array.reshape(len(array), -1)
    check_shape(where, *matrix.shape)
    names = [str(place) for place in range(matrix.shape[1])]
    said = options.layout or options
    if {options.time_column, options.series_column, said.time_column, said.series_column} & {*names}:
        yield _from_columns(dict(zip(names, matrix.T, strict=True)), where, name, options)
        return
    # An array has no names of its own, so it takes those of a run that was trained on a table.
    if options.columns and len(options.columns) == len(names) and not {*options.columns} <= {*names}:
        names = list(options.columns)
    if options.layout and not {*(options.columns or ())} <= {*names}:
        raise InputError(
            f"{where} has {len(names)} columns with no names, and the model needs "
            f"{len(options.layout.columns)}. Give them in the order {listing(options.layout.columns)}."
        )
    style = number_style(None, options)
    blocks = (
        np.ma.filled(matrix[block].astype(np.float64), np.nan) for block in row_blocks(0, *matrix.shape)
    )
    rows = (Rows(without_codes(np.asarray(block), style)) for block in blocks)
    yield Part(where, name, names, rows, unnamed=True)


def _from_columns(columns: dict[str, np.ndarray], where: str, name: str, options: ReadOptions) -> Part:
    cells = {}
    for place, (key, column) in enumerate(columns.items()):
        key = key or f"{UNNAMED}{place}"
        if column.ndim == 1 and column.dtype.kind in "biuf":
            cells[key] = from_numpy(column.astype(np.int64 if column.dtype.kind in "iu" else np.float64))
        elif column.ndim == 1 and column.dtype.kind == "M":
            cells[key] = from_numpy(column.astype("M8[us]").astype(np.int64), pa.timestamp("us"))
        else:
            cells[key] = from_texts(
                [str(cell.decode(errors="replace") if isinstance(cell, bytes) else cell) for cell in column]
            )
    return table_part(cells, lambda _: [lambda: (cells, {})], where, name, options)
