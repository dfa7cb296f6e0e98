"""From a table's cells to times, labels and numbers, a chunk at a time on several threads."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instep._base.errors import InputError
from instep._base.pools import GeneratorPool
from instep._data.arrow_numpy import from_numpy, to_numpy, whole
from instep._data.limits import check_shape
from instep._data.names import UNNAMED
from instep._data.options import ReadOptions
from instep._data.parts import NO_TIME, Part, Rows, Stamps
from instep._data.series.survey import no_numbers
from instep._data.tables import numbers
from instep._data.tables.roles import Roles, find_roles

Cells = dict[str, pa.Array]
# A chunk's cells, with a row for each of the file's, and how many of them were notes and are now blank.
Chunk = Callable[[], tuple[Cells, int]]

# With no time column, a row of empty cells is a step with no values. So that a blank line or a note is not
# taken for one, readers put this in each of its cells.
NO_ROW = "\x1a"

_SUMMARY = re.compile(
    r"(grand |sub)?(totals?|sum|summe|gesamt|mean|average|avg|min(imum)?|max(imum)?|count|std)\b.*"
)
_MOST_THREADS = 8


class BadRow(Exception):
    """args: the row's number within its chunk, and what is wrong with it."""


def cells_of(table: pa.Table | pa.RecordBatch) -> Cells:
    """The columns in one piece each, with every kind of text as plain strings."""
    cells = {}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if str(column.type) in ("large_string", "string_view"):
            column = column.cast(pa.string())
        cells[name] = whole(column)
    return cells


def table_part(
    head: Cells,
    chunks: Callable[[Roles], Iterable[Chunk]],
    where: str,
    name: str,
    options: ReadOptions,
    *,
    first_row: int = 1,
    separator: str | None = None,
) -> Part:
    """The part that a table makes. `head` is its first rows, and `chunks` gives them all.

    `separator` is None for a table with types, in which every row is data.
    """
    check_shape(where, 0, len(head))
    roles = find_roles(head, where, options, separator or "")
    if not (roles.signals or roles.texts):
        if not any(map(len, head.values())):
            raise InputError(f"{where} has no rows of data. Check that it was written whole.")
        raise no_numbers(where, roles.ignored)
    convert = partial(_convert, roles, options.date_order, separator)
    return Part(
        where,
        name,
        [*roles.signals, *roles.texts],
        _converted((partial(convert, chunk) for chunk in chunks(roles)), roles, where, first_row),
        time_column=",".join(roles.time.names) if roles.time else None,
        blank=frozenset(roles.blank),
        ignored=roles.ignored,
        notes=roles.notes,
        guesses=roles.guesses,
    )


def _converted(
    tasks: Iterator[Callable[[], tuple[Rows, int, dict[str, BadRow]]]], roles: Roles, where: str, row: int
) -> Iterator[Rows]:
    seen = dict.fromkeys(roles.blank, False)
    faults: dict[str, str] = {}
    try:
        for rows, size, doubts in _in_parallel(tasks):
            for place, name in enumerate(roles.signals if seen else ()):
                if name in seen:
                    seen[name] = seen[name] or not np.isnan(rows.values[:, place]).all()
            for name, doubt in doubts.items():
                faults.setdefault(name, f"{where}, row {row + doubt.args[0]}: {doubt.args[1]}")
            row += size
            yield rows
    except BadRow as bad:
        raise InputError(f"{where}, row {row + bad.args[0]}: {bad.args[1]}") from None
    for name, fault in faults.items():
        if seen[name]:
            raise InputError(fault)
        roles.ignored[name] = "text"


def _in_parallel(
    tasks: Iterator[Callable[[], tuple[Rows, int, dict[str, BadRow]]]],
) -> Iterator[tuple[Rows, int, dict[str, BadRow]]]:
    """The tasks' results in order, with only a few under way, so that memory is bounded."""
    firsts = list(islice(tasks, 3))
    threads = min(pa.cpu_count(), _MOST_THREADS)
    if len(firsts) < 3 or threads == 1:
        yield from (task() for task in chain(firsts, tasks))
        return
    with GeneratorPool(threads) as pool:
        running: deque[Future] = deque(pool.submit(firsts.pop(0)) for _ in range(3))
        for task in tasks:
            running.append(pool.submit(task))
            if len(running) > threads + 1:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _convert(
    roles: Roles, order: str | None, separator: str | None, chunk: Chunk
) -> tuple[Rows, int, dict[str, BadRow]]:
    """The chunk's rows, how many of the file's they were, and the first text in each blank column."""
    cells, notes = chunk()
    size = len(next(iter(cells.values())))
    repairs = Counter(rows_not_data=notes, rows_blank=0 if roles.time else -notes)  # notes are NO_ROW too
    stamps = roles.time.read(cells, roles.time_style, order) if roles.time else None
    if stamps:
        times = next(iter(stamps.readings.values()), np.zeros(size))
        doubtful = np.isnan(times) if times.dtype.kind == "f" else times == NO_TIME
    else:
        doubtful = _wordy_rows(cells, roles, size) if separator is not None else np.zeros(size, bool)
    kept = None
    if doubtful.any():
        kept = np.flatnonzero(~_not_data(cells, doubtful, roles, stamps, order, repairs))
        cells = {name: cells[name].take(from_numpy(kept)) for name in roles.needed}
        if stamps:
            stamps.take(kept)

    values = np.empty((len(roles.signals) + len(roles.texts), size if kept is None else len(kept)))
    values[len(roles.signals) :] = np.nan
    doubts = {}
    for place, (name, style) in enumerate(roles.signals.items()):
        column = cells[name]
        if (
            style.decimal is None
            and pa.types.is_string(column.type)
            and pc.any(pc.match_substring(column, ",")).as_py()
        ):
            sample = numbers.sample_cells(column, style.missing, 5000)
            # Marks that show nothing are refused below, with their row.
            style = replace(style, decimal=numbers.evident_mark(sample) or "?")
        values[place], bad = numbers.parse_numbers(column, style)
        for row in bad[:1].tolist():
            doubts[name] = BadRow(
                row if kept is None else int(kept[row]), _not_a_number(name, column[row].as_py())
            )
            if name not in roles.blank:
                raise doubts[name]
    labels = {name: cells[name].dictionary_encode() for name in roles.labels}
    texts = {name: cells[name].cast(pa.string()).dictionary_encode() for name in roles.texts}
    return Rows(np.ascontiguousarray(values.T), stamps, labels, repairs, texts), size, doubts


def _wordy_rows(cells: Cells, roles: Roles, size: int) -> np.ndarray:
    """With no time to go by: the rows that are blank, or have a word where the first number should be."""
    columns = [cells[name] for name in roles.signals]
    if not columns or not pa.types.is_string(columns[0].type):
        return np.zeros(size, bool)
    return to_numpy(pc.match_substring_regex(columns[0], r"^\s*($|[^\s0-9+.(-])"), null=True)


def _not_data(
    cells: Cells,
    doubtful: np.ndarray,
    roles: Roles,
    stamps: Stamps | None,
    order: str | None,
    repairs: Counter[str],
) -> np.ndarray:
    """Of the rows with no time, those to drop: blank ones, totals, notes and repeated headers."""
    places = np.flatnonzero(doubtful)
    dropped = doubtful.copy()
    time_names = roles.time.names if roles.time else []
    for start in range(0, len(places), 1000):
        batch = places[start : start + 1000]
        texts = {
            name: cells[name].take(from_numpy(batch)).cast(pa.string()).to_pylist() for name in roles.needed
        }
        for at, place in enumerate(batch.tolist()):
            row = {name: (column[at] or "").strip() for name, column in texts.items()}
            empty = not any(row.values())
            if NO_ROW in row.values() or (empty and (stamps or roles.keyed)):
                repairs["rows_blank"] += stamps is None
                continue
            words = [cell.lower() for cell in row.values() if cell.lower() not in numbers.MISSING]
            has_number = any(numbers.looks_numeric(row[name]) for name in roles.signals)
            is_header = not empty and all(
                cell == name or name.startswith(UNNAMED) for name, cell in row.items()
            )
            time = " ".join(row[name] for name in time_names if row[name].lower() not in numbers.MISSING)
            is_comment = stamps is None and not has_number and words and words[0].startswith("# ")
            if is_header or is_comment or (words and _SUMMARY.fullmatch(words[0])):
                repairs["rows_not_data"] += 1
            elif stamps is None:
                dropped[place] = False
            elif not has_number and not time[:1].isdigit():
                repairs["rows_not_data"] += bool(words)
            elif any(row[name].lower() in numbers.MISSING for name in time_names):
                repairs["rows_without_time"] += 1
            else:
                like = (
                    "with a UTC offset, as the others have"
                    if stamps.offsets is not None
                    else "that instep can read"
                )
                raise BadRow(
                    place,
                    f"{time[:80]!r} in column {','.join(time_names)!r} is not a time "
                    f"{f'in --date-order {order}' if order else like}. Write it as 2024-03-31 14:00, or pass "
                    "--time-column with another column, or with none to take the rows in their order.",
                )
    return dropped


def _not_a_number(column: str, cell: str) -> str:
    if numbers.looks_numeric(cell.strip()) and re.fullmatch(r"[-+\d.,\s]+", cell):
        return (
            f"{cell[:80]!r} in column {column!r} is not written as the numbers before it are. "
            "Correct it, or pass --decimal."
        )
    return (
        f"{cell[:80]!r} in column {column!r} is not a number. Correct it, name it with --missing-values, "
        "or leave the column out with --columns."
    )
