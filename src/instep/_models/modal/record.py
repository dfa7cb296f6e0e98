"""From measurements to pieces for an estimator: scaled by their noise, filled, and cut at events."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from instep._models.modal.delays import components, interpolated, prediction_errors, recurrence

FEWEST_ROWS = 32
_LEAST_NOISE = 1e-3  # of a channel's spread: no system is linear to more digits than that
_SPECTRUM_ROWS = 4096
_MOST_COMPONENTS = 12
_ROWS_A_CYCLE = 12
_QUIET = 25  # the mean square in the rows after an event, as a multiple of the variance before it
_AHEAD = 8  # how many such rows
_SURPRISE = 8  # standard deviations


@dataclass(frozen=True)
class Piece:
    """Rows that follow one another with no event between them."""

    start: int  # the caller's number for the first row
    values: np.ndarray
    seen: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def part(self, start: int, stop: int, stride: int = 1) -> "Piece":
        return Piece(self.start + start * stride, self.values[start:stop], self.seen[start:stop])


@dataclass(frozen=True)
class Record:
    pieces: list[Piece]  # the longest first, in units of `noise`
    noise: np.ndarray  # of each channel
    stride: int  # how many of the caller's rows were averaged into one


def prepare(stretches: Sequence[Piece]) -> Record:
    """Each stretch has at least FEWEST_ROWS."""
    pieces = [replace(piece, values=_bridged(piece)) for piece in stretches]
    noise = noise_levels([piece.values for piece in pieces])
    pieces = [replace(p, values=p.values / noise, seen=p.seen & ~_spikes(p.values / noise)) for p in pieces]
    pieces = [replace(piece, values=_bridged(piece)) for piece in pieces]
    if (stride := _spare_rows([piece.values for piece in pieces])) > 1:
        pieces = [_averaged(piece, stride) for piece in pieces if len(piece) >= stride * FEWEST_ROWS]
        noise = noise / np.sqrt(stride)
    longest = max(map(len, pieces))
    basis = components([piece.values for piece in pieces], _MOST_COMPONENTS)
    pieces = _interpolated(pieces, basis)
    weights = recurrence([piece.values @ basis for piece in pieces], min(16, longest // 8))
    parts = [
        piece.part(start, stop, stride)
        for piece in pieces
        for start, stop in _between_events(piece.values, basis, weights)
    ]
    return Record(sorted(parts or pieces, key=len, reverse=True), noise, stride)


def without_gaps(piece: Piece) -> np.ndarray:
    """Its values, with the unseen ones interpolated."""
    values = _bridged(piece)
    noise = noise_levels([values])
    scaled = replace(piece, values=values / noise)
    (scaled,) = _interpolated([scaled], components([scaled.values], _MOST_COMPONENTS))
    filled = scaled.values * noise
    levels = (piece.values - filled).sum(axis=0, where=piece.seen) / piece.seen.sum(axis=0).clip(1)
    return np.where(piece.seen | ~piece.seen.any(axis=0), piece.values, filled + levels)


def _interpolated(pieces: list[Piece], basis: np.ndarray) -> list[Piece]:
    """The recurrence and the values in the gaps each improve the other."""
    for _ in range(0 if all(piece.seen.all() for piece in pieces) else 3):
        weights = recurrence([piece.values @ basis for piece in pieces], min(32, max(map(len, pieces)) // 8))
        pieces = [replace(piece, values=interpolated(piece.values, piece.seen, weights)) for piece in pieces]
    return pieces


def noise_levels(stretches: Sequence[np.ndarray]) -> np.ndarray:
    """Each channel's white noise, from the floor of its spectrum. Modes fill few of the frequencies."""
    lengths = [len(rows) for rows in stretches]
    floors = [np.median(np.vstack(_spectra(rows, _SPECTRUM_ROWS)), axis=0) / np.log(2) for rows in stretches]
    spread = np.average([rows.var(axis=0) for rows in stretches], axis=0, weights=lengths)
    variances = np.maximum(np.average(floors, axis=0, weights=lengths), _LEAST_NOISE**2 * spread)
    return np.sqrt(np.where(variances > 0, variances, 1))  # a window may hold nothing but stillness


def _spectra(rows: np.ndarray, length: int) -> list[np.ndarray]:
    """Periodograms of up to 8 stretches spread over the rows. White noise of variance 1 gives 1."""
    length = min(length, len(rows))
    taper = np.hanning(length)[:, None]
    taper /= np.linalg.norm(taper)
    starts = np.linspace(0, len(rows) - length, min(8, len(rows) // length)).astype(int)
    parts = (rows[start : start + length] for start in starts)
    return [abs(np.fft.rfft(taper * (part - part.mean(axis=0)), axis=0)[1:]) ** 2 for part in parts]


def _bridged(piece: Piece) -> np.ndarray:
    values, rows = np.array(piece.values, float), np.arange(len(piece))
    for channel in np.flatnonzero(~piece.seen.all(axis=0)):
        seen = piece.seen[:, channel]
        values[:, channel] = np.interp(rows, rows[seen], values[seen, channel]) if seen.any() else 0
    return values - values.mean(axis=0)


def _spare_rows(stretches: Sequence[np.ndarray]) -> int:
    """How many rows can be averaged into one, where sampling is far faster than anything above the noise."""
    longest = max(stretches, key=len)
    if len(longest) < _SPECTRUM_ROWS:
        return 1
    strongest = longest @ components([longest], _MOST_COMPONENTS)
    spectra = _spectra(strongest, length := min(len(longest) // 8, 4 * _SPECTRUM_ROWS))
    loud = np.flatnonzero(np.mean(spectra, axis=0).max(axis=1) > 5)
    return int(np.clip(length / (loud[-1] + 1) / _ROWS_A_CYCLE, 1, len(longest) // 1024)) if len(loud) else 1


def _averaged(piece: Piece, stride: int) -> Piece:
    """Means of rows have the same poles, and their noise stays white."""
    values, seen = (
        part[: len(part) // stride * stride].reshape(-1, stride, part.shape[1])
        for part in (piece.values, piece.seen)
    )
    return Piece(piece.start, values.mean(axis=1) * np.sqrt(stride), seen.mean(axis=1) > 0.5)


def _spikes(values: np.ndarray) -> np.ndarray:
    """Lone readings far from both neighbours, which are themselves on a smooth path."""
    steps = abs(np.diff(values, axis=0))
    usual = np.maximum(np.maximum(steps[:-3], steps[3:]), abs(values[3:-1] - values[1:-3])).clip(1)
    return np.pad(np.minimum(steps[1:-2], steps[2:-1]) > _SURPRISE * usual, ((2, 2), (0, 0)))


def _between_events(values: np.ndarray, basis: np.ndarray, weights: np.ndarray) -> list[tuple[int, int]]:
    """The stretches of free motion. An event is a row that the recurrence does not foresee."""
    strongest = values @ basis
    order, first = len(weights) - 1, _onset(strongest)
    errors = prediction_errors(np.hstack([strongest, values]), weights)
    errors -= errors.mean(axis=0)
    errors = abs(errors)
    usual = np.maximum(1.25 * errors.mean(axis=0), 1)
    bounds, last = [], -order
    for row in (np.flatnonzero((errors > _SURPRISE * usual).any(axis=1)) + order).tolist():
        if row > last + order:  # until then, the last event is still among the rows that predict
            bounds.append((first, row - order // 2))
            first, last = max(first, row + 1), row
    return [(start, stop) for start, stop in [*bounds, (first, len(values))] if stop - start >= FEWEST_ROWS]


def _onset(rows: np.ndarray) -> int:
    """The end of a quiet start, or 0: the first row that is far outside all that came before it."""
    rows, count = rows - rows[0], np.arange(1, len(rows) + 1)
    sums, squares = np.cumsum(rows, axis=0), np.cumsum((rows**2).mean(axis=1))
    means = sums / count[:, None]
    noise = max(1, np.median((np.diff(rows, 2, axis=0) ** 2).mean(axis=1)) / 6)
    before = np.maximum(squares / count - (means**2).mean(axis=1), noise)
    away = np.stack(
        [
            ((rows[k : len(rows) - _AHEAD + k] - means[:-_AHEAD]) ** 2).mean(axis=1)
            for k in range(1, _AHEAD + 1)
        ]
    )
    before, count = before[:-_AHEAD], count[:-_AHEAD]
    # A few rows of any smooth motion look quiet, so those must be as still as noise.
    quiet = (count >= 3 * _AHEAD) | ((count >= 4) & (before < 2 * noise))
    if not (found := quiet & (away.mean(axis=0) > _QUIET * before)).any():
        return 0
    last = int(found.argmax())
    return last + 1 + int(np.argmax(away[:, last] > _QUIET * before[last]))
