"""What each column of a table is, judged from its first rows."""

import re
from dataclasses import dataclass, field, replace

import pyarrow as pa

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._data import numbers
from instep._data.layout import Layout
from instep._data.names import matching, present, require_names, split_names
from instep._data.notes import NOT_ASKED_FOR
from instep._data.numbers import MISSING, AmbiguousMark, Style
from instep._data.options import ReadOptions
from instep._data.series.keys import sounds_like_series
from instep._data.tables.bookkeeping import IDENTIFIES, bookkeeping, whole_numbers
from instep._data.tables.dates import DOTTED_CLOCK, looks_like_clock, looks_like_date
from instep._data.tables.time_columns import TimeColumns, find_time_columns, trained_time_columns
from instep._data.tables.time_parts import repeated_parts

_REASONS = {"text": "text", "date": "dates", "clock": "times of day", "truth": "true or false"}


@dataclass
class Roles:
    time: TimeColumns | None
    time_style: Style
    signals: dict[str, Style] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)  # columns that may name series
    texts: list[str] = field(default_factory=list)  # inputs that may not be numbers
    guesses: Layout = field(default_factory=Layout)
    keyed: bool = False  # one of them does, by the user's word or by its name
    blank: set[str] = field(default_factory=set)  # signals with no values yet, which may turn out to be text
    ignored: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    needed: list[str] = field(default_factory=list)  # the columns to parse
    order: str | None = None  # of dates, where the user has said
    width: int = 0


def find_roles(cells: dict[str, pa.Array], where: str, options: ReadOptions, separator: str = "") -> Roles:
    names = list(cells)
    missing, trained = numbers.number_style(None, options).missing, options.layout
    samples: dict[str, list[str]] = {}
    kinds = {name: _kind(name, column, missing, samples) for name, column in cells.items()}
    use = "which training had" if trained else "for an input"
    inputs = require_names(options.inputs or (), names, use, where)
    wanted = require_names(options.columns or (), names, use if trained else "to forecast", where)
    wanted = [name for name in wanted if name not in inputs]
    keys = require_names(
        split_names(options.series_column, names), names, f"for {setting('series_column')}", where
    )
    time = None
    if trained:
        keys = keys if options.series_column else present(trained.series_column, names)
        time = None if options.time_column else trained_time_columns(cells, kinds, trained)
    time = time or find_time_columns(cells, kinds, options.time_column, wanted + inputs + keys, where)
    roles = Roles(time, Style(), labels=list(keys), order=options.date_order)
    taken = {*keys, *(time.names if time else ())}
    for name in taken.intersection(wanted):
        raise InputError(
            f"{where}: {name!r} is in {setting('columns')}, and is also the time or the series. Choose one."
        )

    fields = repeated_parts(cells, kinds, time, options) if time else set()
    reasons = bookkeeping(
        {n: cells[n] for n in names if kinds[n] == "number" and n not in taken}, names, time
    )
    signals, asked_for = list(wanted), {*wanted, *inputs}
    guess_keys = options.series_column is None and not keys
    for name in names:
        kind = kinds[name]
        if name in taken or name in asked_for:
            continue
        if (kind == "text" or reasons.get(name) == IDENTIFIES) and guess_keys:
            roles.labels.append(name)
        if name in fields:
            roles.ignored[name] = "part of the time"
        elif reason := reasons.get(name):
            roles.ignored[name] = reason
        elif kind not in ("number", "empty"):
            roles.ignored[name] = _REASONS.get(kind, kind)
        elif options.columns:
            # Still read, if it could be what tells series apart.
            if kind == "number" and guess_keys and whole_numbers(cells[name]) is not None:
                signals.append(name)
                roles.blank.add(name)
            elif kind == "number":
                roles.ignored[name] = NOT_ASKED_FOR
        else:
            signals.append(name)
            roles.blank |= {name} if kind == "empty" else set()
    for name in wanted:
        if kinds[name] not in ("number", "empty", "truth") and not pa.types.is_string(cells[name].type):
            raise InputError(
                f"{where}: column {name!r} holds {cells[name].type}, not numbers. "
                f"Change {setting('columns')}."
            )

    for name in inputs:
        if kinds[name].startswith("of type"):
            raise InputError(f"{where}: the input {name!r} holds {cells[name].type}. Give numbers or text.")
        category = trained and matching(trained.categories, name) is not None
        (roles.texts if category or _may_be_text(cells[name], kinds[name]) else signals).append(name)

    roles.needed = list(dict.fromkeys([*(time.names if time else []), *roles.labels, *signals, *roles.texts]))
    roles.keyed = bool(keys) or any(map(sounds_like_series, roles.labels))
    timed = [time.number] if time and time.number else []
    written = {
        name: cells[name] for name in signals + timed + roles.texts if kinds[name] != "text" or name in wanted
    }
    styles = _styles(written, samples, where, options, separator, roles.notes)
    marks = {
        name: style.decimal or ("." if numbers.has_mark(cells[name], ".") else None)
        for name, style in styles.items()
    }
    shown = [mark for mark in marks.values() if mark]
    usual = max(".,", key=shown.count) if shown else options.decimal
    roles.guesses = Layout(
        time_parts=time.parts if time else {},
        separator=separator or None,
        decimal=usual,
        other_decimal=[name for name, mark in marks.items() if mark not in (None, usual)],
    )
    roles.signals = {name: replace(styles[name], missing=missing) for name in signals}
    roles.time_style = styles[timed[0]] if timed else Style()
    return roles


def _may_be_text(column: pa.Array, kind: str) -> bool:
    """Of an input. A few distinct numbers may be followed by letters, as 0 is by a, b and c for holidays."""
    if not pa.types.is_string(column.type):
        return kind not in ("number", "truth")
    distinct = column.unique()[:31].to_pylist()
    return kind != "number" or (len(distinct) <= 30 and all(re.fullmatch(r"\w*", c or "") for c in distinct))


def _kind(name: str, column: pa.Array, missing: frozenset[str], samples: dict[str, list[str]]) -> str:
    kind, types = column.type, pa.types
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind) or types.is_duration(kind):
        return "number"
    if types.is_temporal(kind) and not types.is_interval(kind):
        return "clock" if types.is_time(kind) else "date"
    if not types.is_string(kind):
        return "truth" if types.is_boolean(kind) else "empty" if types.is_null(kind) else f"of type {kind}"
    if column.null_count < len(column) and numbers.as_floats(column) is not None:
        return "number"
    sample = samples[name] = numbers.sample_cells(column, missing, most=40)
    if not sample:
        return "empty"
    if all(re.match(DOTTED_CLOCK, cell) for cell in sample) and not all(map(looks_like_date, sample)):
        return "clock"
    for kind, test in (
        ("date", looks_like_date),
        ("clock", looks_like_clock),
        ("number", numbers.looks_numeric),
    ):
        if sum(map(test, sample)) * 2 >= len(sample):
            return kind
    return "text"


def _styles(
    cells: dict[str, pa.Array],
    samples: dict[str, list[str]],
    where: str,
    options: ReadOptions,
    separator: str,
    notes: list[str],
) -> dict[str, Style]:
    """A column's decimal mark is the one that it shows, or else the one that the others show."""
    units = {name: numbers.shared_unit(samples[name]) if name in samples else "" for name in cells}
    with_commas = any("," in cell for name in cells for cell in samples.get(name, ()))
    trained = options.layout
    # Where commas now part the cells, training's decimal commas say nothing.
    known = trained.decimal if trained and (separator != "," or trained.separator == ",") else None
    others = trained.other_decimal if trained and known else []
    if options.decimal or not (with_commas or separator not in (",", "") or known == "," or others):
        return {name: Style(options.decimal, units[name]) for name in cells}
    texts = {name: column for name, column in cells.items() if pa.types.is_string(column.type)}
    firsts = (
        cell for column in list(texts.values())[:20] for cell in numbers.sample_cells(column, MISSING, 20)
    )
    if not (with_commas or others) and numbers.evident_mark(firsts) == ".":
        return {name: Style(None, units[name]) for name in cells}
    for most in (40, 5000):
        some = {name: numbers.sample_cells(column, MISSING, most) for name, column in texts.items()}
        marks = {name: numbers.evident_mark(sample) for name, sample in some.items()}
        if any(marks.values()):
            break
    marks |= {name: marks.get(name) or ("." if known == "," else ",") for name in others}
    shown = [mark for name, mark in marks.items() if mark and name not in others]
    usual = max(".,", key=shown.count) if shown else known
    for name in texts if usual is None else ():
        try:
            usual = usual or numbers.assumed_mark(some[name], separator)
        except AmbiguousMark as error:
            raise ambiguous_mark(where, name, error.args[0]) from None
    if with_commas and not shown and usual and not known:
        notes.append(
            f"Took {usual!r} for the decimal mark, by the file's separator. {setting('decimal')} settles it."
        )
    return {name: Style(marks.get(name) or usual, units[name]) for name in cells}


def ambiguous_mark(where: str, column: str, cell: str) -> InputError:
    mark, other = ",." if "," in cell else ".,"
    return InputError(
        f"{where}: column {column!r} has numbers such as {cell!r}, which are ambiguous: "
        f"{cell.replace(mark, '.')} with {setting('decimal')} '{mark}', or {cell.replace(mark, '')} with "
        f"{setting('decimal')} '{other}'. Pass the one that fits."
    )
