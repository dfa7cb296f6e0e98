"""A free response: a few damped sinusoids in white noise, fitted by maximum likelihood.

The delays' Gram matrix gives the order and first poles (ESPRIT). Variable projection then moves the poles to
where the observed cells are fitted best, and the curvature there gives their covariance.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh

from instep._models.modal.delays import components, delay_gram, prediction_errors, recurrence
from instep._models.modal.estimate import FITTED_ROWS, Estimate

_MOST_DELAYS = 256
_MOST_COMPONENTS = 12
_MOST_POLES = 32
_ABOVE_NOISE = 9  # times the median eigenvalue: more than white noise reaches in one channel
_MOST_GROWTH = 30  # in e-folds over a piece
_LEAST_GAIN = 20  # in chi-square, for a mode to stand out from the best of all those that noise offers


def fit_ringdown(pieces: Sequence[np.ndarray], seen: Sequence[np.ndarray]) -> Estimate | None:
    """None unless a few poles leave nothing but white noise. Unseen cells hold a first guess."""
    basis = components(pieces, _MOST_COMPONENTS)
    delays = min(_MOST_DELAYS, max(map(len, pieces)) // 3)
    gaps = not all(part.all() for part in seen)
    for last in (False, False, True) if gaps else (True,):
        reduced = [piece @ basis for piece in pieces]
        order, subspace = _signal_space(reduced, delays)
        if not 0 < order <= min(_MOST_POLES, delays // 4):
            return None
        # A system that is kept moving fills more dimensions with every delay, and a free one does not.
        if last and order > 1.25 * _signal_space(reduced, delays // 2, slack=3)[0] + 1:
            return None
        shift = np.linalg.lstsq(subspace[:-1], subspace[1:], rcond=None)[0]
        fit = _fit(_logarithms(np.linalg.eigvals(shift)), pieces, seen)
        if fit.misfit > sum(piece.size + len(piece) * piece.var(axis=0).sum() for piece in pieces) * 0.55:
            return None  # the waves explain under half of the motion, and refining them would take long
        fit = _refined(fit, pieces, seen)
        pieces = [np.where(s, piece, own) for piece, s, own in zip(pieces, seen, fit.fitted, strict=True)]
    residuals = [piece - own for piece, own in zip(pieces, fit.fitted, strict=True)]
    left = [part @ basis for part in residuals]
    if _signal_space(left, delays // 2)[0] or not _beats_random_motion(fit, reduced, left, basis):
        return None
    # The residuals tell each channel's noise better than its spectrum did.
    freedom = sum(part.sum(axis=0) - order - 1 for part in seen)
    noise = np.sqrt(
        np.maximum(sum((part**2).sum(axis=0) for part in residuals) / np.maximum(freedom, 1), 1e-8)
    )
    pieces = [piece / noise for piece in pieces]
    return _estimate(
        _refined(_fit(fit.poles, pieces, seen), pieces, seen), np.vstack(residuals) / noise, noise
    )


def _signal_space(pieces: Sequence[np.ndarray], delays: int, slack: float = 1) -> tuple[int, np.ndarray]:
    values, vectors = eigh(delay_gram(pieces, delays), driver="evd")
    order = int(np.sum(values > _ABOVE_NOISE / slack * max(np.median(values), 1)))
    return order, vectors[:, delays - order :]


def _logarithms(eigenvalues: np.ndarray) -> np.ndarray:
    """Real poles, then one of each pair, then their conjugates. What flips sign every row is no mode."""
    eigenvalues = eigenvalues.astype(complex)
    upper = np.log(eigenvalues[eigenvalues.imag > 0])
    return np.concatenate(
        [np.log(eigenvalues[(eigenvalues.imag == 0) & (eigenvalues.real > 0)]), upper, upper.conj()]
    )


@dataclass
class _Fit:
    """The best amplitudes for these poles, and the Gauss-Newton equations for a better set."""

    poles: np.ndarray
    misfit: float
    gradient: np.ndarray
    curvature: np.ndarray
    fitted: list[np.ndarray]
    swings: list[np.ndarray]  # of each piece, (poles, channels): amplitudes of waves of unit length
    gains: np.ndarray  # what each pole takes off the misfit, which the others could not


def _fit(poles: np.ndarray, pieces: Sequence[np.ndarray], seen: Sequence[np.ndarray]) -> _Fit:
    count = len(poles)
    poles = poles.real.clip(-5, _MOST_GROWTH / max(map(len, pieces))) + 1j * poles.imag
    fit = _Fit(
        poles, 0.0, np.zeros(count, complex), np.zeros((count, count), complex), [], [], np.zeros(count)
    )
    for piece, known in zip(pieces, seen, strict=True):
        rows = np.arange(len(piece))[:, None]
        waves = np.exp(rows * np.append(poles, 0))  # the last is the offset
        waves /= np.linalg.norm(waves, axis=0)
        both = np.hstack([waves, rows * waves[:, :count]])  # beside their derivatives by the poles
        grams = (both.conj().T @ both)[None]
        if not known.all():  # each channel then has equations of its own
            grams = grams - np.stack([(lost := both[~own]).conj().T @ lost for own in known.T])
            piece = piece * known
        own, mixed, slopes = (
            grams[:, : count + 1, : count + 1],
            grams[:, : count + 1, count + 1 :],
            grams[:, count + 1 :, count + 1 :],
        )
        inverse = np.linalg.inv(own + 1e-12 * np.eye(count + 1))
        swings = (inverse @ _project(waves, piece).T[..., None])[..., 0].T
        fitted = waves.real @ swings.real - waves.imag @ swings.imag
        residuals = (piece - fitted) * known
        swings = swings[:count]
        unexplained = slopes - mixed.conj().transpose(0, 2, 1) @ inverse @ mixed
        fit.misfit += float(np.vdot(residuals, residuals))
        fit.gradient += (swings.conj() * _project(both[:, count + 1 :], residuals)).sum(axis=1)
        fit.curvature += (unexplained * swings.T.conj()[:, :, None] * swings.T[:, None]).sum(axis=0)
        fit.gains += (abs(swings.T) ** 2 / abs(np.einsum("ckk->ck", inverse)[:, :count]) - 1).sum(axis=0)
        fit.fitted.append(fitted)
        fit.swings.append(swings)
    return fit


def _beats_random_motion(
    fit: _Fit, pieces: Sequence[np.ndarray], residuals: Sequence[np.ndarray], basis: np.ndarray
) -> bool:
    """Whether the poles describe the record more briefly than an autoregression does.

    Enough sinusoids follow any short random drift, but each amplitude and pole costs the digits that it
    needs (minimum description length).
    """
    rows, width = sum(map(len, pieces)), basis.shape[1]

    def cost(errors: Sequence[np.ndarray]) -> float:
        return float(rows * np.log(np.vstack(errors).var(axis=0) + 1e-6).sum())

    amplitudes = sum(np.log1p(abs(swings @ basis) ** 2).sum() for swings in fit.swings)
    poles = np.log1p(abs(fit.curvature.diagonal()) * abs(fit.poles) ** 2).sum()
    for order in (1, 2, 4, 8, 12):
        weights = recurrence(pieces, order)
        errors = [prediction_errors(piece, weights) for piece in pieces]
        if cost(errors) + (order + width) * np.log(rows) < cost(residuals) + amplitudes + poles:
            return False
    return True


def _project(waves: np.ndarray, values: np.ndarray) -> np.ndarray:
    """waves^H values, without a complex copy of the values."""
    parts = np.hstack([waves.real, waves.imag]).T @ values
    return parts[: waves.shape[1]] - 1j * parts[waves.shape[1] :]


def _refined(best: _Fit, pieces: Sequence[np.ndarray], seen: Sequence[np.ndarray]) -> _Fit:
    """By Levenberg and Marquardt's method, until a step would gain far less than one standard error."""
    partners, caution = _partners(best.poles), 1e-6
    for _ in range(25):
        damped = best.curvature + np.diag(caution * abs(best.curvature.diagonal()) + 1e-12)
        step = np.linalg.solve(damped, best.gradient)
        if np.vdot(best.gradient, step).real < 1e-3:
            break
        trial = _fit(best.poles + (step + step[partners].conj()) / 2, pieces, seen)
        best, caution = (trial, caution / 10) if trial.misfit < best.misfit else (best, caution * 100)
    return best


def _partners(poles: np.ndarray) -> np.ndarray:
    """The place of each pole's conjugate."""
    return abs(poles[:, None] - poles.conj()).argmin(axis=1) if len(poles) else np.zeros(0, int)


def _estimate(fit: _Fit, residuals: np.ndarray, noise: np.ndarray) -> Estimate:
    chance = _LEAST_GAIN + 4 * np.sqrt(len(noise) * len(fit.fitted))
    kept = np.flatnonzero((fit.poles.imag > 0) & (fit.poles.imag < np.pi) & (fit.gains > chance))
    shapes = np.zeros((len(kept), len(noise)), complex)
    for place, pole in enumerate(kept):  # every event stirs the same shape, with its own size and phase
        _, sizes, directions = np.linalg.svd([own[pole] for own in fit.swings], full_matrices=False)
        shapes[place] = directions[0] * sizes[0]
    # Noise that the channels share does not average out: what counts is the noise along a mode's shape.
    along = (abs(_project(shapes.T, residuals.T)) ** 2).mean(axis=1) / (abs(shapes) ** 2).sum(axis=1)
    along = np.maximum(along, 1)
    # E|d|^2 and E d^2 of a pole's error d, from which follow those of its two parts.
    inverse = np.linalg.inv(fit.curvature + 1e-12 * np.eye(len(fit.poles)))
    spread, skew = abs(inverse[kept, kept]), inverse[kept, _partners(fit.poles)[kept]]
    covariances = np.array([[spread + skew.real, skew.imag], [skew.imag, spread - skew.real]]) * along / 2
    return Estimate(
        fit.poles[kept],
        covariances.transpose(2, 0, 1),
        shapes * noise * np.sqrt(2 / len(residuals)),
        np.sqrt(2 * along / fit.gains[kept]),
        fit.fitted[0][:FITTED_ROWS] * noise,
        "ring-down",
    )
