"""A system that is kept moving, or has many modes: subspace identification.

The state is what the past tells about the future (canonical variates). With P the features of the past, F
those of the future, and F+ the same one row later,

    cov(F, P) = O G        cov(F+, P) = O A G

Noise in the future is unrelated to the past, so it drops out of both and does not bias A. A feature is a mean
over some rows: few near the present, and more far from it. Any linear features give the same poles.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.ndimage import uniform_filter1d

from instep._models.modal.delays import components
from instep._models.modal.estimate import FITTED_ROWS, Estimate

_MOST_FEATURES = 480
_MOST_MEANS = 32
_CHUNK = 4096  # windows that are centred together, whichever rank has them
_FREE = 5  # what the past may leave unexplained in a free response, as a multiple of the noise


@dataclass(frozen=True)
class Share:
    """This process's part of the sums: every `size`th chunk from `rank`. `total` adds up all parts."""

    rank: int = 0
    size: int = 1
    total: Callable[[np.ndarray], np.ndarray] = np.asarray


@dataclass(frozen=True)
class Features:
    """Means of each component between `edges`, which count rows from the present. White noise gives 1."""

    basis: np.ndarray  # (channels, components)
    edges: np.ndarray

    @classmethod
    def spanning(cls, basis: np.ndarray, span: int) -> "Features":
        steps = np.arange(1 + (means := min(span, _MOST_MEANS, _MOST_FEATURES // basis.shape[1])))
        return cls(basis, steps + np.round((span - means) * (steps / means) ** 1.5).astype(int))

    @property
    def span(self) -> int:
        return int(self.edges[-1])

    @property
    def size(self) -> int:
        return (len(self.edges) - 1) * self.basis.shape[1]

    def crowding(self, windows: int) -> float:
        """Features for each window. Windows share the w rows of a mean, so it counts about 2w/3 times."""
        widths = np.diff(self.edges)
        return float((np.sqrt(self.basis.shape[1] * np.sum(2 * widths + 1 / widths) / 3) + 1) ** 2 / windows)

    def chunks(self, pieces: Sequence[np.ndarray]) -> list[np.ndarray]:
        chunks = []
        for piece in pieces:
            if (windows := len(piece) - 2 * self.span) > 8:
                bounds = np.linspace(0, windows, -(-windows // _CHUNK) + 1).astype(int)
                chunks += [piece[start : stop + 2 * self.span] for start, stop in pairwise(bounds)]
        return chunks

    def of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """P, F and F+ for each window, centred."""
        rows, count = rows @ self.basis, len(rows) - 2 * self.span
        running = np.cumsum(np.vstack([np.zeros(rows.shape[1]), rows - rows.mean(axis=0)]), axis=0)

        def sums(marks: np.ndarray, count: int) -> np.ndarray:
            parts = [
                (running[b:][:count] - running[a:][:count]) / abs(b - a) ** 0.5 for a, b in pairwise(marks)
            ]
            return np.hstack(parts)

        past, future = sums(self.span - self.edges, count), sums(self.span + self.edges, count + 1)
        now, later = future[:-1], future[1:]
        return past - past.mean(axis=0), now - now.mean(axis=0), later - later.mean(axis=0)


@dataclass(frozen=True)
class Covariances:
    """Of the past (p), the future (f), the future one row later, and the channels now (y)."""

    pp: np.ndarray
    ff: np.ndarray
    fp: np.ndarray
    later_fp: np.ndarray
    yp: np.ndarray
    windows: int

    @classmethod
    def of(cls, pieces: Sequence[np.ndarray], features: Features, share: Share) -> "Covariances":
        chunks, size = features.chunks(pieces), features.size
        sums = np.zeros((4 * size + len(features.basis), size))
        for chunk in chunks[share.rank :: share.size]:
            past, future, later = features.of(chunk)
            now = chunk[features.span - 1 :][: len(past)]
            sums += np.vstack(
                [past.T @ past, future.T @ future, future.T @ past, later.T @ past, now.T @ past]
            )
        windows = sum(len(chunk) - 2 * features.span for chunk in chunks)
        pp, ff, fp, later_fp, yp = np.split(share.total(sums) / windows, size * np.arange(1, 5))
        return cls(pp, ff, fp, later_fp, yp, windows)


@dataclass(frozen=True)
class StateSpace:
    """state = past @ instruments, and next state = operator @ state. A state's parts have variance 1.

    They come strongest first, so the first n of them make the system of order n.
    """

    instruments: np.ndarray
    variates: np.ndarray  # the same state, from the future
    operator: np.ndarray
    correlations: np.ndarray

    @classmethod
    def identify(cls, sums: Covariances, past: np.ndarray, future: np.ndarray) -> "StateSpace":
        """`past` and `future` whiten their features."""
        left, correlations, right = np.linalg.svd(future.T @ sums.fp @ past, full_matrices=False)
        instruments, variates = past @ right.T, future @ left / correlations.clip(1e-12)
        return cls(instruments, variates, variates.T @ sums.later_fp @ instruments, correlations)

    def poles(self, order: int) -> np.ndarray:
        return np.log(np.linalg.eigvals(self.operator[:order, :order]) + 1e-300j)


def _whitening(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Variances, largest first, and their directions divided by their spread."""
    variances, directions = np.linalg.eigh(covariance)
    variances = variances[::-1].clip(0) + 1e-2  # noise-free data is given a little noise
    return variances, directions[:, ::-1] / np.sqrt(variances)


def fit_subspace(pieces: Sequence[np.ndarray], share: Share) -> Estimate:
    """The longest piece comes first."""
    basis = components(pieces, _MOST_FEATURES // 4)
    return _free(pieces, basis, share) or _driven(pieces, basis, share)


def _free(pieces: Sequence[np.ndarray], basis: np.ndarray, share: Share) -> Estimate | None:
    """Free responses fill few directions, so windows can be long. None if the system is kept moving."""
    if len(pieces[0]) > _CHUNK:
        return None
    basis = basis[:, : _MOST_FEATURES // 8]
    features = Features.spanning(basis, min(len(pieces[0]) // 6, max(48, 256 // basis.shape[1])))
    sums = Covariances.of(pieces, features, share)
    edge = 1.2 * (1 + np.sqrt(features.crowding(sums.windows))) ** 2  # the most that noise has
    past, (after, future) = _whitening(sums.pp)[1], _whitening(sums.ff)
    rank = int(np.sum(after > edge))
    if not 0 < rank <= sums.windows / 10:
        return None
    explained = ((future[:, :rank].T @ sums.fp @ past[:, :rank]) ** 2).sum(axis=1)
    if explained.mean() < 0.5 or np.median((1 - explained) * after[:rank]) > _FREE:
        return None
    system, *others = (
        StateSpace.identify(sums, past[:, :size], future[:, :size])
        for size in (rank, rank + 2, rank + max(4, rank // 5))
    )
    rivals = [other.poles(len(other.operator)) for other in others]
    return _estimate(pieces, features, sums, system, int(np.sum(system.correlations > 0.5)), rivals, share)


def _driven(pieces: Sequence[np.ndarray], basis: np.ndarray, share: Share) -> Estimate:
    """Chance correlation grows with the cells that a window covers, so there are ten rows for each."""
    cells = sum(map(len, pieces)) // 10
    basis = basis[:, : max(1, cells // 10)]
    width = basis.shape[1]
    features = Features.spanning(
        basis, min(len(pieces[0]) // 6, cells // width, np.clip(320 // width, 12, 128))
    )
    sums = Covariances.of(pieces, features, share)
    system = StateSpace.identify(sums, _whitening(sums.pp)[1], _whitening(sums.ff)[1])
    crowding = min(0.5, features.crowding(sums.windows))
    chance = 2 * np.sqrt(crowding * (1 - crowding))  # Wachter's bound on the correlations of unrelated data
    order, more, most = (int(np.sum(system.correlations > part * chance)) for part in (1.1, 0.8, 0.5))
    rivals = [system.poles(max(more, order + 2)), system.poles(max(most, order + 4))]
    return _estimate(pieces, features, sums, system, order, rivals, share)


def _estimate(
    pieces: Sequence[np.ndarray],
    features: Features,
    sums: Covariances,
    system: StateSpace,
    order: int,
    rivals: Sequence[np.ndarray],
    share: Share,
) -> Estimate:
    """A pole's error is that of sampling, and how far it moves in `rivals`: the systems of other orders."""
    eigenvalues, vectors = np.linalg.eig(system.operator[:order, :order])
    kept = eigenvalues.imag > 0
    eigenvalues, right, left = (
        eigenvalues[kept] + 0j,
        vectors[:, kept] + 0j,
        np.linalg.pinv(vectors)[kept] + 0j,
    )
    states = system.instruments[:, :order]
    variates, instruments = system.variates[:, :order] @ left.T, states @ right
    variances = np.zeros(len(eigenvalues))
    for chunk in features.chunks(pieces)[share.rank :: share.size]:
        past, future, later = features.of(chunk)
        errors = _apply(later, variates) - eigenvalues * _apply(future, variates)
        variances += _variance_of_sum(errors, _apply(past, instruments), features.span)
    poles = np.log(eigenvalues)
    variances = share.total(variances) / (sums.windows * abs(eigenvalues)) ** 2
    # A pole of noise may land beside a true one and push it aside, but seldom at both orders.
    variances += np.min(
        [abs(poles[:, None] - rival).min(axis=1, initial=np.pi) ** 2 for rival in rivals], axis=0
    )

    output = sums.yp @ states
    shapes = (output @ right * np.sqrt(2) * np.linalg.norm(left, axis=1)).T
    # The fit is a forecast, a whole span ahead: a state rebuilds the row that it was taken from for free.
    first, span = pieces[0][:FITTED_ROWS], features.span
    ahead = output @ np.linalg.matrix_power(system.operator[:order, :order], span)
    fitted = np.full(first.shape, np.nan)
    fitted[2 * span - 1 : -1] = features.of(first)[0] @ states @ ahead.T + first[2 * span - 1 : -1].mean(
        axis=0
    )
    memory = 1 / np.maximum(abs(poles.real), 2 / len(pieces[0]))
    return Estimate(
        poles,
        variances[:, None, None] * np.eye(2) / 2,
        shapes,
        np.sqrt(variances / 2) * memory,
        fitted,
        "subspace",
    )


def _apply(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """features @ weights, without a complex copy of the features."""
    return (features @ np.ascontiguousarray(weights).view(float)).view(complex)


def _variance_of_sum(errors: np.ndarray, instruments: np.ndarray, span: int) -> np.ndarray:
    """Of errors times instruments over the rows: that sum is how far an eigenvalue is off.

    Both are correlated in time, so it is the product of their spectra. The errors remember only `span` rows,
    and their spectrum is smooth on that scale.
    """
    rows = len(errors)
    spectrum = abs(np.fft.fft(errors, axis=0)) ** 2
    smooth = uniform_filter1d(spectrum, max(5, rows // (8 * span) | 1), axis=0, mode="wrap")
    return (smooth * abs(np.fft.fft(instruments.conj(), axis=0)) ** 2).sum(axis=0) / rows**2
