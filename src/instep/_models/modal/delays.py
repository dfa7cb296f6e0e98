"""What all channels share in time: the Gram matrix of their delays, and the recurrence that it gives."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import solveh_banded
from scipy.ndimage import correlate1d


def components(pieces: Sequence[np.ndarray], most: int) -> np.ndarray:
    """The directions (channels, count) that stand above the noise, strongest first; at least one."""
    rows = sum(map(len, pieces))
    centred = (piece - piece.mean(axis=0) for piece in pieces)
    variances, directions = np.linalg.eigh(sum(piece.T @ piece for piece in centred) / rows)
    edge = (1 + np.sqrt(len(variances) / rows)) ** 2  # Marchenko and Pastur's, for unit noise
    return directions[:, ::-1][:, : np.clip(np.sum(variances > 1.1 * edge), 1, most)]


def delay_gram(pieces: Sequence[np.ndarray], delays: int) -> np.ndarray:
    """G[i, j], the mean over rows t and channels of y[t + i] y[t + j], with each delay's mean taken out.

    One move down a diagonal gains a product and loses one, so only the first row is summed in full.
    """
    steps, means, cells = np.zeros((delays, delays)), np.zeros((delays, delays)), 0
    for piece in pieces:
        if (count := len(piece) - delays + 1) < 2:
            continue
        piece = np.ascontiguousarray(piece - piece.mean(axis=0))
        flat, width = piece.ravel(), piece.shape[1]
        steps[0] += np.einsum(
            "jt,t->j", sliding_window_view(flat, count * width)[::width], flat[: count * width]
        )
        gained, lost = piece[count:], piece[: delays - 1]
        steps[1:, 1:] += gained @ gained.T - lost @ lost.T
        running = np.cumsum(np.vstack([np.zeros(width), piece]), axis=0)
        totals = running[count:] - running[:delays]
        means += totals @ totals.T / count
        cells += count * width
    steps[1:, 0] = steps[0, 1:]
    for row in range(1, delays):
        steps[row, 1:] += steps[row - 1, :-1]
    return (steps - means) / max(cells, 1)


def recurrence(pieces: Sequence[np.ndarray], order: int) -> np.ndarray:
    """The weights of `order` + 1 rows, oldest first and the last 1, whose sum is the error of prediction."""
    gram = delay_gram(pieces, order + 1) + np.eye(order + 1) * 1e-2
    return np.append(-np.linalg.solve(gram[:-1, :-1], gram[:-1, -1]), 1)


def prediction_errors(piece: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row that has enough rows before it."""
    order = len(weights) - 1
    return correlate1d(piece, weights, axis=0)[(order + 1) // 2 : len(piece) - order // 2]


def interpolated(piece: np.ndarray, seen: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """With the unseen cells set to what makes the errors of prediction least, forwards and backwards.

    A straight line across a gap would cut the crest off a swing, and so add damping that is not there.
    """
    order = len(weights) - 1
    if seen.all() or len(piece) <= 2 * order:
        return piece
    mean = piece.mean(axis=0)
    channels, rows = np.nonzero(~seen.T)
    # The normal equations are banded: diagonals[k, t] couples row t to row t + k.
    slope, diagonals = np.zeros(piece.shape), np.zeros((order + 2, len(piece)))
    for taps in (weights, weights[::-1]):
        errors = prediction_errors(piece - mean, taps)
        slope += prediction_errors(np.pad(errors, ((order, order), (0, 0))), taps[::-1])
        for k in range(order + 1):
            coupling = np.convolve(np.ones(len(errors)), taps[: order + 1 - k] * taps[k:])
            diagonals[k, : len(coupling)] += coupling
    places = channels * (len(piece) + order + 1) + rows
    band = np.zeros((min(order + 1, len(rows)), len(rows)))
    for k in range(len(band)):
        apart = places[k:] - places[: len(rows) - k]
        band[k, : len(apart)] = diagonals[np.minimum(apart, order + 1), rows[: len(apart)]]
    band[0] += 1e-6
    filled = piece.copy()
    filled[rows, channels] -= solveh_banded(band, slope[rows, channels], lower=True)
    return filled
