"""Tables as JSON: a line or a list item for each row, a list for each column, or what pandas writes."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError, listing
from instep._base.spelling import setting
from instep._data.limits import check_shape
from instep._data.names import UNNAMED, plain, require_names
from instep._data.options import ReadOptions
from instep._data.parts import Part
from instep._data.readers.memory import arrow_part
from instep._data.sources.files import Source
from instep._data.tables.text import whole_text
from instep._data.tables.time_columns import TIME_NAME

KIND = "table"
_SUFFIXES = (".json", ".jsonl", ".ndjson")
_START = re.compile(rb'\W{0,3}?\s*(\{\s*"|\[\s*(\{|\[\s*["\d-]|-?[\d.]+\s*,))')
_ROWS_AT_ONCE = 20_000
Columns = dict[str, list[Any]]


def recognises(source: Source) -> bool:
    by_content = source.folder is None and _START.match(source.head.replace(b"\0", b""))
    return source.suffix in _SUFFIXES or bool(by_content)


def parts(source: Source, options: ReadOptions) -> Iterator[Part]:
    notes: list[str] = []
    try:
        documents = _documents(whole_text(source, options.encoding).strip(), source)
        tables: list[pa.Table] = []
        while rows := list(islice(documents, _ROWS_AT_ONCE)):
            whole = len(rows) == 1 and not tables
            columns = _chosen(rows[0], source, options, notes) if whole else _of_rows(rows, len(tables))
            check_shape(source, 0, len(columns))
            tables.append(pa.table({name: _array(cells) for name, cells in columns.items()}))
    except RecursionError as error:
        raise InputError(
            f"{source} is JSON that nests too deeply to be a table. Check what wrote it."
        ) from error
    if not any(tables):
        raise InputError(f"{source} has no rows of data. Check that it was written whole.")
    part = arrow_part(_joined(tables), str(source), source.stem, options)
    part.notes += notes
    yield part


def _documents(text: str, source: Source) -> Iterator[Any]:
    """One, or as JSON Lines has them, one after another."""
    decode, space, place = json.JSONDecoder().raw_decode, re.compile(r"\s*").match, 0
    try:
        while place < len(text):
            document, place = decode(text, place)
            place = space(text, place).end()  # type: ignore[union-attr]
            yield document
    except ValueError as error:
        raise InputError(f"{source} is truncated, or is not valid JSON: {error}. Correct it.") from error


def _chosen(document: Any, source: Source, options: ReadOptions, notes: list[str]) -> Columns:
    """The table in a document that may hold other things too. `sheet` names one of several."""
    tables = {path or "top": columns for path, columns in _tables(document, "")}
    if not tables:
        raise InputError(
            f"{source} is JSON with no table in it. Give a list of rows, or one for each column."
        )
    if options.sheet and len(tables) > 1:
        return tables[require_names([options.sheet], list(tables), f"for {setting('sheet')}", str(source))[0]]
    longest = max(_length(columns) for columns in tables.values())
    timed = [path for path, columns in tables.items() if any(TIME_NAME.fullmatch(plain(c)) for c in columns)]
    likely = timed or [path for path, columns in tables.items() if _length(columns) == longest]
    if len(likely) > 1:
        raise InputError(
            f"{source} holds several tables: {listing(likely)}. Name one with {setting('sheet')}."
        )
    if len(tables) > 1:
        notes.append(
            f"Read the table at {likely[0]}, of {listing(tables)}. {setting('sheet')} names another."
        )
    return tables[likely[0]]


def _tables(node: Any, path: str) -> Iterator[tuple[str, Columns]]:
    if isinstance(node, list) and node:
        found = list(_tables(node[0], path)) if len(node) == 1 and isinstance(node[0], dict) else []
        yield from found or [(path, _of_rows(node, 0))]
    if not isinstance(node, dict) or not node:
        return
    values = list(node.values())
    lists = {name: cells for name, cells in node.items() if _is_column(cells)}
    if isinstance(node.get("columns"), list) and isinstance(node.get("data"), list):  # pandas' "split"
        names = dict(enumerate(map(str, node["columns"])))
        columns = {
            names.get(place, name): c for place, (name, c) in enumerate(_of_rows(node["data"], 0).items())
        }
        yield path, _indexed(node.get("index"), columns)
    elif "target" in lists and "start" in node:
        yield path, _of_rows([node], 0)
    elif lists:
        longest = {name: cells for name, cells in lists.items() if len(cells) == _length(lists)}
        yield path, longest
        yield from _inner({name: value for name, value in node.items() if name not in longest}, path)
    elif all(isinstance(value, dict) and _is_column(list(value.values())) for value in values) and (
        table := _keyed(node)
    ):
        yield path, table
    elif len(node) > 2 and _is_column(values) and all(map(_is_index, node)):
        yield path, _indexed(list(node), {"value": values})
    else:
        yield from _inner(node, path)


def _inner(node: dict[str, Any], path: str) -> Iterator[tuple[str, Columns]]:
    for name, value in node.items():
        if not (name == "schema" and "data" in node):  # pandas' "table"
            yield from _tables(value, f"{path}.{name}" if path else name)


def _keyed(node: dict[str, dict[str, Any]]) -> Columns | None:
    """Rows by their times, or columns that are so. The keys of rows are numbers or dates."""
    inner = list(dict.fromkeys(key for value in node.values() for key in value))
    by_row, by_column = all(map(_is_index, node)), all(map(_is_index, inner))
    if by_row and (not by_column or len(node) >= len(inner)):
        return _indexed(list(node), _of_rows(list(node.values()), 0))
    if by_column:
        return _indexed(inner, {name: list(map(cells.get, inner)) for name, cells in node.items()})
    return None


def _is_index(key: str) -> bool:
    return bool(re.fullmatch(r"-?\d[\d\W_TZ]*", key))


def _indexed(index: Any, columns: Columns) -> Columns:
    """With the index as a column, unless it only numbers the rows."""
    if not _is_column(index) or len(index) != _length(columns):
        return columns
    if all(str(key).isdigit() and len(str(key)) < 8 for key in index) and int(index[0]) < 1500:
        return columns
    has_time = any(TIME_NAME.fullmatch(plain(name)) for name in columns)
    return {f"{UNNAMED}0" if has_time else "time": index} | columns


def _of_rows(rows: list[Any], batch: int) -> Columns:
    if not all(isinstance(row, dict) for row in rows):
        lists = [row if isinstance(row, list) else [row] for row in rows]
        named = len(lists) > 1 and not batch and all(isinstance(cell, str) for cell in lists[0])
        names = dict(enumerate(lists.pop(0) if named and not any(map(_is_index, lists[0])) else ()))
        rows = [{names.get(place, str(place)): cell for place, cell in enumerate(row)} for row in lists]
    columns = _flat(rows)
    lists_of = {name: cells for name, cells in columns.items() if isinstance(cells[0], list)}
    guide = next((name for name in lists_of if TIME_NAME.fullmatch(plain(name))), None)
    if guide is None and not ("target" in lists_of and "start" in columns):
        return columns
    # Each row is a whole series. GluonTS keeps the step elsewhere, so its start gives no times.
    lengths = [len(cells) if isinstance(cells, list) else 0 for cells in lists_of[guide or "target"]]
    long: Columns = {}
    for name, cells in columns.items():
        if all(isinstance(own, list) and len(own) == size for own, size in zip(cells, lengths, strict=True)):
            long[name] = [cell for own in cells for cell in own]
        elif name not in lists_of and name != "start":
            long[name] = np.repeat(np.array(list(map(str, cells)), object), lengths).tolist()
    if not any(name.endswith("id") for name in long):
        long["series"] = np.repeat(np.arange(len(lengths)) + batch * _ROWS_AT_ONCE, lengths).tolist()
    return long


def _flat(rows: list[dict[str, Any]], prefix: str = "") -> Columns:
    """Nested objects give names such as main.temp."""
    columns: Columns = {}
    for name in {name: None for keys in dict.fromkeys(map(tuple, rows)) for name in keys}:
        cells = [row.get(name) for row in rows]
        if dict in set(map(type, cells)):
            columns |= _flat([cell if isinstance(cell, dict) else {} for cell in cells], f"{prefix}{name}.")
        else:
            columns[prefix + name] = cells
        check_shape("The JSON", 0, len(columns))
    return columns


def _is_column(cells: Any) -> bool:
    return isinstance(cells, list) and bool(cells) and {list, dict}.isdisjoint(map(type, cells))


def _length(columns: Columns) -> int:
    return max(map(len, columns.values()), default=0)


def _array(cells: list[Any]) -> pa.Array:
    """Where numbers and text are mixed, all is text, and is judged as a CSV file's is."""
    kinds = set(map(type, cells)) - {type(None)}
    if kinds <= {bool} or kinds <= {int, float}:
        fits = all(abs(cell) < (2**53 if float in kinds else 2**63) for cell in cells if type(cell) is int)
        if fits:
            return pa.array(cells)
    texts = [cell if cell is None or type(cell) is str else json.dumps(cell) for cell in cells]
    return pa.array([text and text.encode(errors="replace") for text in texts], pa.string())


def _joined(tables: list[pa.Table]) -> pa.Table:
    kinds: dict[str, set[pa.DataType]] = {}
    for field in (field for table in tables for field in table.schema if field.type != pa.null()):
        kinds.setdefault(field.name, set()).add(field.type)
    mixed = {name for name, own in kinds.items() if len(own) > 1 and own != {pa.int64(), pa.float64()}}
    tables = [
        table.cast(
            pa.schema(
                field.with_type(pa.string()) if field.name in mixed else field for field in table.schema
            )
        )
        for table in tables
    ]
    return pa.concat_tables(tables, promote_options="permissive")
