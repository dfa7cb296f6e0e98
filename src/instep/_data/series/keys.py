"""Which series each row belongs to."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError, listing
from instep._base.row_blocks import row_blocks
from instep._base.spelling import setting
from instep._data.names import plain, present, taken
from instep._data.options import ReadOptions
from instep._data.parts import Part
from instep._data.series.labels import Labels, natural_order, spelled_alike, unified

# A column of whole numbers with the first kind of name is never a signal. One with the second may be.
IDENTIFIER = re.compile(
    r"(.*_)?id|(.*_)?(stations?|store|item|sensor|site|series|device|logger|meter)_?(id|no|nr|nbr|number|code)|"
    r"station|series|stn|wmo|wban|usaf"
)
_SERIES_WORD = re.compile(
    r"(store|item|sku|product|sensor|device|meter|site|location|origin|airport|city|country|region|zone|"
    r"symbol|ticker|node|bus|host|server|machine|unit|engine|turbine|plant|building|scenario|run|group|key|"
    r"station|series|variable|metric|parameter|element)(_(name|code|no|nbr|number))?"
)
_FILE = "file"
_LEAST_SHARE = 0.1  # of the rows, that a column with an ordinary name must tell apart to name the series


@dataclass
class SeriesKeys:
    codes: np.ndarray  # for each row, its series, which are in natural order
    names: list[str]
    keys: dict[str, list[Any]]  # each series' value in each column that names it
    column: str | None


def find_series(
    columns: dict[str, list[pa.DictionaryArray]],
    files: Labels,
    values: np.ndarray,
    times: np.ndarray | None,
    part: Part,
    source: str,
    options: ReadOptions,
) -> SeriesKeys:
    """Series are told apart by the columns that the user or the format names, or else as the data shows."""
    labels = {name: unified(chunks) for name, chunks in columns.items()}
    named, trained = part.series_column or options.series_column, options.layout
    chosen = present(named or (trained.series_column if trained else None), list(labels))
    within = files if part.whole else Labels(np.zeros(len(values), np.uint8), [""])
    if trained:
        labels |= {name: _numbered(labels[name]) for name in present(",".join(trained.numbered_keys), chosen)}
    if not chosen and named != "none":
        chosen = _found(labels, within, values, times, part, options)
        if chosen:
            part.notes.append(
                f"Took {listing(chosen)} to name the series. "
                f"If that is wrong, pass {setting('series_column', 'none')}."
            )
    for name in chosen:
        part.ignored.pop(name, None)
        if "" in labels[name].names:
            row = int(np.argmax(labels[name].codes == labels[name].names.index("")))
            raise InputError(
                f"{source}: column {name!r} names the series, and is empty in data row {row + 1:,}. "
                f"Fill it in, or name another with {setting('series_column')}."
            )
    keys = {name: _respelled(labels[name], times, part) for name in chosen}
    if len(files.names) > 1:
        several_series = part.whole and not keys
        # Files that continue each other's series are joined. Files that cover the same times are not.
        if several_series or (
            times is not None and (part.gridded or not part.series_column) and _overlap(keys, files, times)
        ):
            keys = {_FILE + "_" * (_FILE in keys): files} | keys
        elif not (keys or part.numbered) and times is not None and _files_disagree(files, times, values):
            keys = {_FILE: files}
            part.notes.append("Took each file for a series: they have other values at the same times.")
    lost = trained.series_column if trained and not (keys or named) else None
    if lost and times is not None and len(times) > 1.4 * _count_distinct([], times):
        raise InputError(
            f"{source} has several rows for each time, and no column {lost!r}, which named the series in "
            f"training. Add it, or name another with {setting('series_column')}."
        )
    if not keys:
        return SeriesKeys(np.zeros(len(values), np.uint8), files.names[:1], {}, None)

    codes, held = _crossed(list(keys.values()))
    titles = list(map("/".join, zip(*(map(str, own) for own in held), strict=True)))
    order = natural_order(titles)
    rank, places = np.argsort(order).astype(np.min_scalar_type(len(order))), order.tolist()
    by_column = {name: taken(own, places) for name, own in zip(keys, held, strict=True)} if chosen else {}
    return SeriesKeys(rank[codes], taken(titles, places), by_column, ",".join(chosen) or None)


def _found(
    labels: dict[str, Labels],
    within: Labels,
    values: np.ndarray,
    times: np.ndarray | None,
    part: Part,
    options: ReadOptions,
) -> list[str]:
    """Add columns to the key, best first, while they tell apart rows that have the same time."""
    rows = len(values)
    likely = [name for name, column in labels.items() if len(column.names) <= max(1, rows // 2)]
    likely.sort(key=lambda name: not sounds_like_series(name))
    chosen: list[str] = []
    if times is not None:
        key, distinct = [within], _count_distinct([within], times)
        if distinct < rows:
            named = {plain(name) for name in (*(options.columns or ()), *(options.inputs or ()))}
            numbers = _whole_number_columns(values, part.columns, most=4 * rows // distinct)
            labels |= {name: column for name, column in numbers.items() if plain(name) not in named}
            likely += [name for name in numbers if name in labels]
        while distinct < rows and likely:
            counts = {name: _count_distinct([*key, labels[name]], times) for name in likely}
            for name in sorted(likely, key=lambda name: (not sounds_like_series(name), -counts[name])):
                text = name not in part.columns
                plainly = sounds_like_series(name) or (text and counts[name] > 1.4 * distinct)
                # A flag or a state tells a stray repeat apart too, as `dst` does autumn's hour.
                least = 1 if sounds_like_series(name) else max(2, _LEAST_SHARE * rows)
                if counts[name] - distinct >= least and (
                    plainly or _evenly_spaced([*key, labels[name]], times)
                ):
                    break
            else:
                break
            chosen.append(name)
            likely.remove(name)
            key, distinct = [*key, labels[name]], counts[name]
        # A column that a later one makes needless, as a city does its country.
        for name in chosen[:-1]:
            others = [labels[other] for other in chosen if other != name]
            if _count_distinct([within, *others], times) == distinct:
                chosen.remove(name)
    if chosen or options.layout:
        return sorted(chosen, key=list(labels).index)
    # No time is repeated. A column names series if its name says so, unless it is a state of one series.
    for name in filter(sounds_like_series, likely):
        column = labels[name]
        in_blocks = np.count_nonzero(column.codes[1:] != column.codes[:-1]) < len(column.names) * len(
            within.names
        )
        by_turns = times is not None and not _evenly_spaced([within], times) and not _on_one_grid(times)
        if name not in part.columns and "" not in column.names and (in_blocks or by_turns):
            return [name]
    return []


def sounds_like_series(name: str) -> bool:
    return bool(IDENTIFIER.fullmatch(plain(name)) or _SERIES_WORD.fullmatch(plain(name)))


def _whole_number_columns(values: np.ndarray, names: list[str], most: int) -> dict[str, Labels]:
    found = {}
    sample = values[:: max(1, len(values) // 1000)]
    for place in np.flatnonzero((sample == np.rint(sample)).all(axis=0) if len(names) > 1 else []):
        if len(np.unique(sample[:, place])) <= most:
            numbers, codes = np.unique(values[:, place], return_inverse=True)
            if 1 < len(numbers) <= most and (np.abs(numbers) < 2**53).all() and not (numbers % 1).any():
                found[names[place]] = Labels(codes, numbers.astype(np.int64).tolist())
    return found


def _numbered(column: Labels) -> Labels:
    if set(map(type, column.names)) == {int}:
        return column
    names = [
        int(m[1]) if (m := re.fullmatch(r"(-?\d+)(\.0*)?", str(name))) else name for name in column.names
    ]
    return Labels(column.codes, names) if len(set(names)) == len(names) else column


def _respelled(column: Labels, times: np.ndarray | None, part: Part) -> Labels:
    """Join names that differ only in letter case or the like, unless their rows share times."""
    alike = spelled_alike(column.names) if str in set(map(type, column.names)) else column.names
    if len(set(alike)) == len(alike) or times is None:
        return column
    # The commonest spelling stands, and of equals the first.
    ranked = np.argsort(-np.bincount(column.codes, minlength=len(alike)), kind="stable")[::-1].tolist()
    lookup = np.array(list(map(dict(zip(taken(alike, ranked), ranked, strict=True)).get, alike)))
    joined = Labels(lookup[column.codes], column.names)
    if _count_distinct([joined], times) < _count_distinct([column], times):
        return column
    for code in np.flatnonzero(lookup != np.arange(len(lookup)))[:8]:
        part.notes.append(f"Took the series {column.names[code]!r} for {column.names[lookup[code]]!r}.")
    return joined


def _overlap(keys: dict[str, Labels], files: Labels, times: np.ndarray) -> bool:
    together = _count_distinct(list(keys.values()), times)
    return together < len(times) and _count_distinct([files, *keys.values()], times) > 1.4 * together


def _files_disagree(files: Labels, times: np.ndarray, values: np.ndarray) -> bool:
    if (times[1:] > times[:-1]).all():
        return False
    order = np.argsort(times, kind="stable")
    shared = np.flatnonzero(np.diff(times[order]) == 0)
    shared = shared[files.codes[order[shared]] != files.codes[order[shared + 1]]]
    for block in row_blocks(0, len(shared), values.shape[1]):
        one, other = values[order[shared[block]]], values[order[shared[block] + 1]]
        if ((one < other) | (one > other)).any():  # a missing value contradicts nothing
            return True
    return False


def _joint_codes(columns: list[Labels]) -> np.ndarray:
    codes = columns[0].codes
    for column in columns[1:]:
        if len(column.names) > 1:
            codes = codes.astype(np.int64) * len(column.names) + column.codes
            if codes.max() > 1 << 31:
                codes = np.unique(codes, return_inverse=True)[1]
    return codes


def _crossed(columns: list[Labels]) -> tuple[np.ndarray, list[list[Any]]]:
    """Each row's number among the combinations that occur, and each column's label in each of those."""
    if len(columns) == 1:
        occur = np.zeros(len(columns[0].names), bool)
        occur[columns[0].codes] = True
        if occur.all():
            return columns[0].codes, [columns[0].names]
    _, rows, codes = np.unique(_joint_codes(columns), return_index=True, return_inverse=True)
    return codes, [taken(column.names, column.codes[rows].tolist()) for column in columns]


def _in_order(columns: list[Labels], times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The times sorted within each group, and whether each but the first has the group of the one before."""
    codes = _joint_codes(columns) if columns else np.zeros(len(times), np.uint8)
    if (codes[1:] < codes[:-1]).any():
        order = np.argsort(codes, kind="stable")
        codes, times = codes[order], times[order]
    same = codes[1:] == codes[:-1]
    if (same & (times[1:] < times[:-1])).any():
        times = times[np.lexsort((times, codes))]
    return times, same


def _count_distinct(columns: list[Labels], times: np.ndarray) -> int:
    times, same = _in_order(columns, times)
    return len(times) - int(np.count_nonzero(same & (times[1:] == times[:-1])))


def _evenly_spaced(columns: list[Labels], times: np.ndarray) -> bool:
    times, same = _in_order(columns, times)
    gaps = np.diff(times)[same]
    if len(gaps) < len(times) / 2:
        return False
    usual = np.median(gaps)
    return bool(usual > 0 and np.mean(np.abs(gaps - usual) <= 0.11 * usual) >= 0.95)


def _on_one_grid(times: np.ndarray) -> bool:
    gaps = np.diff(np.unique(times))
    return not len(gaps) or bool(np.mean(gaps == gaps.min()) > 0.75)
