"""One pass over the values: which columns are worth keeping, and which values are not measurements."""

from dataclasses import dataclass

import numpy as np

from instep._base.errors import InputError, listing
from instep._base.row_blocks import row_blocks
from instep._base.spelling import setting
from instep._data.layout import Layout
from instep._data.limits import MAX_MAGNITUDE
from instep._data.names import UNNAMED, find_name, matching, require_names
from instep._data.notes import NOT_ASKED_FOR
from instep._data.options import ModelReadOptions, ReadOptions
from instep._data.series.missing_codes import find_codes, may_be_code
from instep._data.series.observations import Observations

_LEAST_SHARE = 0.25


@dataclass
class Survey:
    kept: np.ndarray  # the places of the columns to keep, in their new order
    codes: dict[int, list[float]]  # by place among those, the numbers that stand for a missing value
    spans: np.ndarray  # (columns, 2): the least and most of each one's values
    inputs: list[int]  # places among those kept, as are the categories
    categories: list[int]
    complete: bool  # no value in them is missing
    means: tuple[float, ...] = ()  # for each of them, if known: what a series that lacks it gets

    def clean(self, rows: np.ndarray) -> np.ndarray:
        """A copy of the kept columns, with NaN for each kind of missing value."""
        rows = rows.take(self.kept, axis=1)
        if not self.complete:
            rows[~np.isfinite(rows)] = np.nan
            for place, codes in self.codes.items():
                rows[np.isin(rows[:, place], codes), place] = np.nan
        return rows


def survey(observations: Observations, options: ReadOptions, keep_sparse: bool) -> Survey:
    values, part, source = observations.values, observations.part, observations.source
    names, rows = part.columns, len(values)
    low, high, count, infinite = _extremes(values)
    codes = _codes(observations, options, low, high)
    coded = np.zeros(len(names), np.int64)
    for place, own in codes.items():
        column = values[:, place]
        real = np.isfinite(column) & ~np.isin(column, own)
        coded[place] = count[place] - np.count_nonzero(real)
        low[place], high[place] = (
            column.min(where=real, initial=np.inf),
            column.max(where=real, initial=-np.inf),
        )
    count -= coded

    place_of = {name: place for place, name in enumerate(names)}
    means = options.means if isinstance(options, ModelReadOptions) and options.columns else ()
    inputs = [place_of[name] for name in require_names(options.inputs or (), names, "for an input", source)]
    signals = [p for name, p in place_of.items() if name not in observations.series.keys and p not in inputs]
    if options.columns:
        kept = [place_of[name] for name in require_names(options.columns, names, "to forecast", source)]
        for place in sorted(set(signals) - set(kept)):
            if count[place]:
                part.ignored.setdefault(names[place], NOT_ASKED_FOR)
    else:
        kept = []
        least = 0 if keep_sparse else _LEAST_SHARE * count[signals].max(initial=0)
        for place in signals:
            if not count[place] and names[place].startswith(UNNAMED):
                continue  # a separator at the end of each line
            if not count[place]:
                part.ignored.setdefault(names[place], "no values")
            elif count[place] < least:
                part.ignored[names[place]] = f"mostly missing (name it in {setting('columns')} to keep it)"
            else:
                kept.append(place)
        if not kept:
            raise no_numbers(source, part.ignored)
    kept += [place for place in inputs if place not in kept]
    empty = [names[place] for place in kept if not count[place]]
    # These rows of a long table may be just the series that lack the column.
    tolerated = options.layout or (means and observations.series.column)
    if empty and not (tolerated and len(empty) < len(kept)):
        raise InputError(f"{source} has no values in {listing(empty)}. Give data that has, or other columns.")
    if huge := [names[place] for place in kept if max(-low[place], high[place]) > MAX_MAGNITUDE]:
        raise InputError(
            f"{source} has values beyond {MAX_MAGNITUDE:g} in {listing(huge)}. "
            f"Rescale them, or name them with {setting('missing_values')} if they stand for missing."
        )
    constant = [names[place] for place in kept if low[place] == high[place] and place not in inputs]
    if rows > 1 and constant and not options.layout:
        part.notes.append(f"Kept {listing(constant)}, though constant.")
    if said := [f"{listing(f'{code:g}' for code in codes[p])} in {names[p]}" for p in kept if coded[p]]:
        part.notes.append(f"The codes for a missing value are {listing(said, most=12)}.")
    observations.repairs.update(
        values_infinite=int(infinite[kept].sum()), values_coded_missing=int(coded[kept].sum())
    )
    return Survey(
        np.array(kept),
        {at: codes[place] for at, place in enumerate(kept) if place in codes},
        np.column_stack([low[kept], high[kept]]),
        [kept.index(place) for place in inputs],
        [at for at, place in enumerate(kept) if names[place] in observations.categories],
        bool((count[kept] == rows).all()),
        means,
    )


def _codes(
    observations: Observations, options: ReadOptions, low: np.ndarray, high: np.ndarray
) -> dict[int, list[float]]:
    """By column. Training's codes hold, and a new one must lie far beyond training's values too."""
    names, trained = observations.part.columns, options.layout or Layout()
    codes = {}
    for name, known in trained.missing_codes.items():
        if (place := find_name(name, names)) is not None:
            codes[place] = known
    suspects = [
        p
        for p in np.flatnonzero(may_be_code(low) | may_be_code(high)).tolist()
        if names[p] not in observations.categories
    ]
    for place in suspects:
        column, known = observations.values[:, place], codes.get(place, [])
        rest = column[np.isfinite(column) & ~np.isin(column, known)]
        if found := find_codes(rest, matching(trained.spans, names[place]) or ()):
            codes[place] = sorted(known + found)
    # In a table that uses codes, a column of nothing but 99 is a sensor that is not there.
    dead = [place for place in suspects if low[place] == high[place] and codes and not options.layout]
    return codes | {place: [float(low[place])] for place in dead}


def no_numbers(source: str, ignored: dict[str, str]) -> InputError:
    others = listing(f"{name} ({reason})" for name, reason in ignored.items())
    return InputError(
        f"{source} has no numeric column to forecast{f': it has {others}' if others else ''}. "
        "Give a table with a column of numbers for each signal."
    )


def _extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Of each column's finite values the least, the most and their number; and how many are infinite."""
    rows, width = values.shape
    low, high = np.full(width, np.inf), np.full(width, -np.inf)
    count, infinite = np.full(width, rows), np.zeros(width, np.int64)
    for block in row_blocks(0, rows, width):
        part = values[block]
        least, most = _reduce(np.minimum, part), _reduce(np.maximum, part)
        if not (np.isfinite(least).all() and np.isfinite(most).all()):
            finite = np.isfinite(part)
            count -= len(part) - finite.sum(axis=0)
            infinite += np.isinf(part).sum(axis=0)
            part = np.where(finite, part, np.nan)
            least, most = _reduce(np.fmin, part), _reduce(np.fmax, part)
        low, high = np.fmin(low, least), np.fmax(high, most)
    return low, high, count, infinite


def _reduce(operation: np.ufunc, rows: np.ndarray) -> np.ndarray:
    """`operation.reduce(rows)`. NumPy pays for each row, so 64 rows are first taken as one wide one."""
    folded = len(rows) // 64 * 64
    if folded and rows.shape[1] < 256:
        wide = operation.reduce(rows[:folded].reshape(folded // 64, -1))
        rows = np.concatenate([wide.reshape(64, -1), rows[folded:]])
    return operation.reduce(rows)
