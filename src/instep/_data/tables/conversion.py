"""From a table's cells to times, labels and numbers, a chunk at a time on several threads."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError, listing
from instep._base.pools import GeneratorPool
from instep._base.spelling import setting
from instep._data import numbers
from instep._data.arrow_numpy import from_numpy
from instep._data.limits import check_shape
from instep._data.options import ReadOptions
from instep._data.parts import Part, Rows
from instep._data.series.survey import no_numbers
from instep._data.tables.cells import BadRow, Cells, Chunk
from instep._data.tables.roles import Roles, find_roles
from instep._data.tables.stray_rows import find_stray_rows, without_tail
from instep._data.tables.unfolding import VALUE, find_unfolding

_MOST_THREADS = 8


@dataclass
class _Converted:
    rows: Rows
    size: int  # with the rows that were dropped
    doubts: dict[str, BadRow]  # the first text in each column that began blank
    second_table: int | None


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
    head = head if separator is None else without_tail(head)
    unfolding = find_unfolding(head, options)
    roles = find_roles(unfolding.of(head) if unfolding else head, where, options, separator or "")
    roles.width = len(head)
    if not (roles.signals or roles.texts):
        if not any(map(len, head.values())):
            raise InputError(f"{where} has no rows of data. Check that it was written whole.")
        raise no_numbers(where, roles.ignored)
    pieces = chunks(replace(roles, needed=[*unfolding.kept, *unfolding.folded]) if unfolding else roles)
    if unfolding:
        pieces = (partial(unfolding.chunk, chunk) for chunk in pieces)
        roles.guesses = replace(roles.guesses, unfolded=True)
        roles.ignored |= dict.fromkeys(unfolding.summaries, "of a whole row, and not of one time")
        roles.notes.append(
            f"Took the columns {listing(unfolding.folded, most=3)} for times of one signal, {VALUE}. "
            f"To keep them as signals, pass {setting('time_column')}."
        )
    tasks = (partial(_convert, roles, separator is not None, chunk) for chunk in pieces)
    return Part(
        where,
        name,
        [*roles.signals, *roles.texts],
        _converted(tasks, roles, where, first_row, len(unfolding.folded) if unfolding else 1),
        time_column=",".join(roles.time.names) if roles.time else None,
        blank=frozenset(roles.blank),
        ignored=roles.ignored,
        notes=roles.notes,
        guesses=roles.guesses,
    )


def _converted(
    tasks: Iterator[Callable[[], _Converted]], roles: Roles, where: str, first_row: int, each: int
) -> Iterator[Rows]:
    """`each` is how many rows one of the file's has become."""
    seen = dict.fromkeys(roles.blank, False)
    faults: dict[str, InputError] = {}
    passed = 0

    def placed(bad: BadRow) -> InputError:
        return BadRow((passed + bad.args[0]) // each, bad.args[1]).placed(where, first_row)

    try:
        for chunk in _in_parallel(tasks):
            for place, name in enumerate(roles.signals if seen else ()):
                if name in seen:
                    seen[name] = seen[name] or not np.isnan(chunk.rows.values[:, place]).all()
            faults = {name: placed(doubt) for name, doubt in chunk.doubts.items()} | faults
            yield chunk.rows
            if (start := chunk.second_table) is not None:
                if passed + start < chunk.size - start:
                    raise BadRow(start, "a second, longer table starts here. Save the tables apart.")
                roles.notes.append(
                    f"Skipped a second table in {where}, from row {first_row + (passed + start) // each}."
                )
                break
            passed += chunk.size
    except BadRow as bad:
        raise placed(bad) from None
    for name, fault in faults.items():
        if seen[name]:
            raise fault
        roles.ignored[name] = "text"


def _in_parallel(tasks: Iterator[Callable[[], _Converted]]) -> Iterator[_Converted]:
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


def _convert(roles: Roles, written: bool, chunk: Chunk) -> _Converted:
    cells, ragged = chunk()
    repairs: Counter[str] = Counter()
    stamps = roles.time.read(cells, roles.time_style, roles.order) if roles.time else None
    stray, second_table = find_stray_rows(cells, ragged or {}, roles, stamps, written, repairs)
    kept = np.flatnonzero(~stray)
    if len(kept) < len(stray):
        cells = {name: cells[name].take(from_numpy(kept)) for name in roles.needed}
        if stamps:
            stamps.take(kept)

    values = np.empty((len(roles.signals) + len(roles.texts), len(kept)))
    values[len(roles.signals) :] = np.nan
    doubts = {}
    for place, (name, style) in enumerate(roles.signals.items()):
        column = cells[name]
        if style.decimal is None and numbers.has_mark(column, ","):
            sample = numbers.sample_cells(column, style.missing, 5000)
            # Marks that show nothing are refused below, with their row.
            style = replace(style, decimal=numbers.evident_mark(sample) or "?")
        values[place], bad = numbers.parse_numbers(column, style)
        for row in bad[:1].tolist():
            doubts[name] = BadRow(int(kept[row]), _not_a_number(name, column[row].as_py()))
            if name not in roles.blank:
                raise doubts[name]
    labels = {name: cells[name].dictionary_encode() for name in roles.labels}
    texts = {name: cells[name].cast(pa.string()).dictionary_encode() for name in roles.texts}
    rows = Rows(np.ascontiguousarray(values.T), stamps, labels, repairs, texts)
    return _Converted(rows, len(stray), doubts, second_table)


def _not_a_number(column: str, cell: str) -> str:
    if numbers.looks_numeric(cell.strip()) and re.fullmatch(r"[-+\d.,\s]+", cell):
        return (
            f"{cell[:80]!r} in column {column!r} is not written as the numbers before it are. "
            f"Correct it, or pass {setting('decimal')}."
        )
    return (
        f"{cell[:80]!r} in column {column!r} is not a number. Correct it, name it with "
        f"{setting('missing_values')}, or leave the column out with {setting('columns')}."
    )
