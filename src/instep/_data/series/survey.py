"""One pass over the values: which columns are worth keeping, and which values are not measurements."""

from dataclasses import dataclass

import numpy as np

from instep._base.errors import InputError, listing
from instep._data.limits import MAX_MAGNITUDE
from instep._data.names import UNNAMED, require_names
from instep._data.options import ModelReadOptions, ReadOptions
from instep._data.series.observations import Observations
from instep._data.storing.blocks import row_blocks

_MISSING_CODES = (-999, -999.9, -999.25, -9999, -9999.9, -99999, -999999)
_LEAST_SHARE = 0.25


@dataclass
class Survey:
    kept: np.ndarray  # the places of the columns to keep, in their new order
    codes: np.ndarray  # for each of them, the number that stands for a missing value, or NaN
    complete: bool  # no value in them is missing
    means: tuple[float, ...] = ()  # for each of them, if known: what a series that lacks it gets

    def clean(self, rows: np.ndarray) -> np.ndarray:
        """A copy of the kept columns, with NaN for each kind of missing value."""
        rows = rows.take(self.kept, axis=1)
        if not self.complete:
            rows[~np.isfinite(rows) | (rows == self.codes)] = np.nan
        return rows


def survey(observations: Observations, options: ReadOptions, keep_sparse: bool) -> Survey:
    values, layout, source = observations.values, observations.layout, observations.source
    names, rows = layout.columns, len(values)
    low, high, count, infinite = _extremes(values)
    codes = np.full(len(names), np.nan)
    for place in np.flatnonzero(np.isin(low, _MISSING_CODES)).tolist():
        column = values[:, place]
        rest = column.min(where=column > low[place], initial=np.inf)
        if rest >= 0 or rest - low[place] > 3 * (high[place] - rest):
            codes[place], low[place] = low[place], rest
    coded = np.array(
        [0 if np.isnan(code) else np.sum(values[:, at] == code) for at, code in enumerate(codes)]
    )
    count -= coded

    place_of = {name: place for place, name in enumerate(names)}
    means = options.means if isinstance(options, ModelReadOptions) and options.columns else ()
    if options.columns:
        kept = [place_of[name] for name in require_names(options.columns, names, "to forecast", source)]
        empty = [names[place] for place in kept if not count[place]]
        # These rows of a long table may be just the series that lack the column.
        if empty and not (means and observations.series.column and len(empty) < len(kept)):
            raise InputError(
                f"{source} has no values in {listing(empty)}. Give data that has, or other --columns."
            )
    else:
        kept = []
        signals = [place for name, place in place_of.items() if name not in observations.series.keys]
        least = 0 if keep_sparse else _LEAST_SHARE * count[signals].max(initial=0)
        for place in signals:
            if not count[place] and names[place].startswith(UNNAMED):
                continue  # a separator at the end of each line
            if not count[place]:
                layout.ignored.setdefault(names[place], "no values")
            elif count[place] < least:
                layout.ignored[names[place]] = "mostly missing (name it in --columns to keep it)"
            else:
                kept.append(place)
        if not kept:
            raise no_numbers(source, layout.ignored)
    if huge := [names[place] for place in kept if max(-low[place], high[place]) > MAX_MAGNITUDE]:
        raise InputError(
            f"{source} has values beyond {MAX_MAGNITUDE:g} in {listing(huge)}. "
            "Rescale them, or name them with --missing-values if they stand for missing."
        )
    if rows > 1 and (constant := [names[place] for place in kept if low[place] == high[place]]):
        layout.notes.append(f"Kept {listing(constant)}, though constant.")
    observations.repairs.update(
        values_infinite=int(infinite[kept].sum()), values_coded_missing=int(coded[kept].sum())
    )
    return Survey(np.array(kept), codes[kept], bool((count[kept] == rows).all()), means)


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
    if folded:
        wide = operation.reduce(rows[:folded].reshape(folded // 64, -1))
        rows = np.concatenate([wide.reshape(64, -1), rows[folded:]])
    return operation.reduce(rows)
