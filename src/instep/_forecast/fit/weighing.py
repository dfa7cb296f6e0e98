"""How much each member of a blend counts, from its forecasts of rows that it never learnt."""

import numpy as np

_FOLDS = 4
_PICKS = 12
_RIVAL = 1.25  # a member within this of the best one's error is given the benefit of the doubt
_LEAST = 0.04


def blend_weights(
    errors: np.ndarray, lateness: np.ndarray, trusted: np.ndarray, independent: float
) -> np.ndarray:
    """`errors` is (members, windows, cells), each in its window's scale, with 0 where nothing is scored.

    The windows are cut into folds by their `lateness`. Each fold picks its own weights, and their mean is
    drawn towards equal weights for the `trusted` members, as far as there are few `independent` windows.
    """
    folds = [fold for fold in np.array_split(np.argsort(lateness, kind="stable"), _FOLDS) if len(fold)]
    weights = np.mean([_picked(errors[:, fold].reshape(len(errors), -1)) for fold in folds], axis=0)
    losses = np.abs(errors).mean(axis=(1, 2))
    doubt = 30 / (30 + independent)
    rivals = trusted & (losses <= (_RIVAL + 2 * doubt**2) * losses.min())
    if rivals.any():
        weights = (1 - doubt) * weights + doubt * rivals / rivals.sum()
    weights = np.where(weights < _LEAST, 0, weights)
    # Rounded, so that the order of a sum over ranks does not show in them.
    return np.round(weights / weights.sum(), 2)


def _picked(errors: np.ndarray) -> np.ndarray:
    """Keep adding the member that most lowers the absolute error of the mean (Caruana et al., 2004)."""
    total, counts = np.zeros(errors.shape[1], errors.dtype), np.zeros(len(errors))
    for _ in range(_PICKS):
        best = int(np.abs(total + errors).sum(axis=1).argmin())
        total += errors[best]
        counts[best] += 1
    return counts / _PICKS
