"""Which rows and columns of a record can show an oscillation."""

import numpy as np
from scipy.ndimage import grey_opening

from instep._base.errors import InputError, listing
from instep._base.spelling import setting
from instep._data import Dataset
from instep._data.notes import sentences
from instep._models.modal.record import FEWEST_ROWS, Piece

_FROZEN_ROWS = 25


def reading_notes(dataset: Dataset) -> list[str]:
    """The reader fills a gap with the last value, which the estimators never use."""
    filled = dataset.repairs.get("values_filled", 0)
    untrue = sentences({"values_filled": filled}, {})
    return [f"Bridged {filled:,} missing values." if note in untrue else note for note in dataset.notes]


def usable_stretches(
    dataset: Dataset, ranges: np.ndarray | None = None, most_rows: int | None = None
) -> tuple[list[Piece], np.ndarray, list[str]]:
    """The stretches that are long enough, the places of their live columns, and notes on the rest.

    `ranges` are the rows to use, as a start and a stop for each series.
    """
    series, starts, stops = (dataset.segments[name] for name in ("series", "start", "stop"))
    if ranges is not None:
        starts, stops = (np.clip(rows, *ranges[series].T) for rows in (starts, stops))
    if most_rows is not None:
        stops = starts + np.diff(np.cumsum(stops - starts).clip(max=most_rows), prepend=0)
    bounds = list(zip(starts.tolist(), stops.tolist(), strict=True))
    long = [(start, stop) for start, stop in bounds if stop - start >= FEWEST_ROWS]
    if not long:
        raise InputError(
            f"{dataset.source} has at most {max(stop - start for start, stop in bounds):,} rows in one "
            f"stretch, and modes needs {FEWEST_ROWS}. Give a longer record, or raise {setting('max_gap')}."
        )
    notes = []
    if short := len(bounds) - len(long):
        notes.append(f"Left out {short:,} of {len(bounds):,} stretches: under {FEWEST_ROWS} rows.")
    pieces, frozen = [], np.zeros(len(dataset.columns), int)
    for start, stop in long:
        values = dataset.values[start:stop]
        seen = np.ones(values.shape, bool) if dataset.observed is None else dataset.observed[start:stop]
        stuck = _frozen(values, seen)
        frozen += stuck.sum(axis=0)
        pieces.append(Piece(start, values, seen & ~stuck))
    rows, counts = sum(map(len, pieces)), sum(piece.seen.sum(axis=0) for piece in pieces)
    varies = np.any([np.ptp(piece.values, axis=0) > 0 for piece in pieces], axis=0)
    live, names = varies & (counts >= rows / 2), np.array(dataset.columns)
    for columns, text in (
        (~varies, "Left out {}: constant, as a dead channel is."),
        (varies & ~live, f"Left out {{}}: missing or frozen in more than half of the {rows:,} rows."),
        (live & (frozen > 0), f"Took {frozen[live].sum():,} values of {{}} for missing: the reading froze."),
    ):
        notes += [text.format(listing(names[columns]))] * bool(columns.any())
    if not live.any():
        raise InputError(f"{dataset.source} has no column that can show a mode. {' '.join(notes)}")
    if not live.all():
        pieces = [Piece(piece.start, piece.values[:, live], piece.seen[:, live]) for piece in pieces]
    return pieces, np.flatnonzero(live), notes


def _frozen(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Long runs of one value, in a channel that otherwise changes with every row, while most others move."""
    same = np.pad(values[1:] == values[:-1], ((1, 0), (0, 0)))
    if not (same & seen).any():
        return np.zeros(values.shape, bool)
    runs = grey_opening(same, size=(_FROZEN_ROWS, 1), mode="constant")
    restless = (same & seen & ~runs).sum(axis=0) <= 0.2 * (seen & ~runs).sum(axis=0)
    return runs & seen & restless & (runs.mean(axis=1, keepdims=True) <= 0.5)
