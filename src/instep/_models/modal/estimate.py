"""What both estimators give back."""

from dataclasses import dataclass

import numpy as np

FITTED_ROWS = 1500
NINETY = 1.645  # standard errors each side of an estimate that hold the truth nine times in ten
FEWEST_CYCLES = 2
_MOST_DAMPING = 0.6


@dataclass(frozen=True)
class Estimate:
    """A conjugate pair counts once. Time is in rows: a mode goes as exp(pole * row)."""

    poles: np.ndarray  # (modes,), with a positive imaginary part
    covariances: np.ndarray  # (modes, 2, 2), of each pole's real and imaginary parts
    shapes: np.ndarray  # (modes, channels): each channel's root mean square swing, with its phase
    power_errors: np.ndarray  # (modes,): the standard error of a mode's mean square, as a share of it
    fitted: np.ndarray  # the first rows of the first piece, as all the poles rebuild them
    method: str

    @property
    def dampings(self) -> np.ndarray:
        return -self.poles.real / abs(self.poles)

    @property
    def damping_errors(self) -> np.ndarray:
        real, imag = self.poles.real, self.poles.imag
        slopes = np.stack([-(imag**2), real * imag], axis=1) / abs(self.poles)[:, None] ** 3
        return np.sqrt(np.einsum("ki,kij,kj->k", slopes, self.covariances, slopes).clip(0))

    @property
    def errors(self) -> np.ndarray:
        """The standard errors of the poles' real parts, and of their imaginary parts."""
        return np.sqrt(np.einsum("kii->ik", self.covariances).clip(0))

    def certain(self, rows: int) -> np.ndarray:
        """Which poles are oscillations that a record of so many rows pins down.

        Noise gives poles too, but they are known no better than they are wide. A peak is as wide as its
        decay, or as the record resolves.
        """
        width = np.maximum(abs(self.poles.real), 2 / rows)
        error = NINETY * self.errors.max(axis=0)
        swings = (self.poles.imag * rows > 2 * np.pi * FEWEST_CYCLES) & (abs(self.dampings) < _MOST_DAMPING)
        return swings & (error < width) & (error < 0.2 * self.poles.imag)
