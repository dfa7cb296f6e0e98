"""What lets a closed form bear noise that its training data lacked.

White noise of variance v on a window w adds v B B' to the covariance of the regressors x = B w. A fit with
that term is the best one for noisy inputs, and needs no noise to be drawn.
"""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from scipy.linalg import eigh

from instep._base.errors import InputError
from instep._models.contract import Batch, ModelSpec, Predictor, Windows
from instep._models.formulas.formula import Formula
from instep._models.solver import Array, SolvedModel, as_array

_USUAL = 0.01  # of a column's spread
_MOST_OF_MOVEMENT = 0.03  # a series that wanders far in the long run is not measured worse for it
_LONGEST_PROBE = 64  # rows
_CHUNK_CELLS = 1 << 21


def asked_noise(spec: ModelSpec) -> float | None:
    noise = spec.options.get("noise")
    if noise is not None and (
        isinstance(noise, bool) or not isinstance(noise, int | float) or not 0 <= noise <= 10
    ):
        raise InputError(
            f"noise is {noise!r}, but {spec.name} needs a share of a column's spread, such as 0.01."
        )
    return noise


@dataclass(frozen=True)
class Noise:
    """Variances, in the table's units."""

    expected: float = 0.0  # in measurements
    lacking: float = 0.0  # as much of that as the training data does not have

    @classmethod
    def of(cls, spec: ModelSpec, steps: Array) -> "Noise":
        """`steps` is the mean product of a window's first differences."""
        size = asked_noise(spec)
        if size == 0 or not len(steps):
            return cls()
        if size is None:
            to_last = steps[::-1, ::-1].cumsum(0).cumsum(1).diagonal()
            size = min(_USUAL, _MOST_OF_MOVEMENT * np.sqrt(max(to_last.mean(), 0)))
        # The least variance of any filter is the floor of the spectrum, and so at least the noise.
        steps = steps[-_LONGEST_PROBE:, -_LONGEST_PROBE:]
        floor = eigh(steps, noise_in_steps(len(steps)), eigvals_only=True)[0]
        return cls(size**2, max(0.0, size**2 - max(floor, 0.0)))


def noise_in_steps(count: int) -> Array:
    """The covariance of white noise's first differences."""
    return 2 * np.eye(count) - np.eye(count, k=1) - np.eye(count, k=-1)


@runtime_checkable
class Regularised(Protocol):
    """A solved model that can be solved again from the same sums, as if for `strength` times the noise."""

    noise: Noise
    strengths: tuple[float, ...]

    def regularise(self, strength: float) -> None: ...


@dataclass(frozen=True)
class UnderNoise:
    """A model whose inputs get noise: the same for the same windows, whichever rank has them."""

    model: Predictor
    variance: float

    def predict(self, inputs: Windows) -> torch.Tensor:
        windows = inputs.copied_out()
        noise = torch.randn(windows.shape, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
        return self.model.predict(Windows.of(windows + self.variance**0.5 * noise.to(windows), inputs.beside))


class AcrossColumns(SolvedModel):
    """A regression of the horizon on features of all columns, in two passes.

    The first measures the noise, and whatever else `survey` sums. The second sums the normal equations. The
    columns share those, so a filled target cannot be left out: it is replaced by its forecast in a third.
    """

    strengths: tuple[float, ...] = (1.0, 1 / 16, 1 / 4, 4.0, 16.0, 256.0, 4096.0)
    enough_windows = 8192

    def __init__(self, spec: ModelSpec, module: Formula) -> None:
        super().__init__(spec, module)
        asked_noise(spec)
        self.noise, self._passes = Noise(), 0
        self._probe = min(spec.lookback - 1, _LONGEST_PROBE)

    def survey(self, windows: Array) -> Array:
        return np.zeros(0)

    def prepare(self, survey: Array) -> None: ...

    def products(self, windows: torch.Tensor, targets: torch.Tensor) -> Array:
        """Flat, and summed over the windows. Both are anchored."""
        raise NotImplementedError

    def regularise(self, strength: float) -> None:
        """From `self.means`, those of the products."""
        raise NotImplementedError

    def zero_sums(self) -> torch.Tensor:
        shape = (0, self.spec.lookback, self.spec.columns)
        windows = torch.zeros(shape, dtype=torch.float64)
        return torch.from_numpy(self._sums(windows, windows.new_zeros(0, self.spec.horizon, shape[2]), None))

    def sums(self, batch: Batch) -> torch.Tensor:
        inputs, targets, total = batch.inputs, batch.targets, self.zero_sums()
        at_once = max(1, _CHUNK_CELLS // ((inputs.length + targets.length) * self.spec.columns))
        for first in range(0, len(inputs), at_once):
            x, y = (Windows(w.rows, w.starts[first : first + at_once], w.length) for w in (inputs, targets))
            windows, ahead = (own.copied_out().to("cpu", torch.float64) for own in (x, y))
            total += torch.from_numpy(self._sums(windows, ahead, Batch(x, y, batch.scored).scored_cells()))
        return total

    def _sums(self, windows: torch.Tensor, targets: torch.Tensor, scored: torch.Tensor | None) -> Array:
        if self.spec.anchor:
            windows, targets = windows - windows[:, -1:], targets - windows[:, -1:]
        filled = 0 if scored is None else int((scored == 0).sum())
        if not self._passes:
            steps = windows[:, -self._probe - 1 :].diff(dim=1).transpose(0, 1).flatten(1).numpy()
            own = np.append(steps @ steps.T / self.spec.columns, self.survey(windows.numpy()))
        else:
            if scored is not None and filled:
                guess = self.module(windows) if self._passes > 1 else windows[:, -1:]
                guess = guess[..., guess.shape[3] // 2] if guess.dim() == 4 else guess
                targets = torch.where(scored.cpu() != 0, targets, guess)
            own = self.products(windows, targets)
        return np.append([len(windows), filled], own)

    def solve(self, sums: torch.Tensor) -> bool:
        (count, filled), own = np.split(as_array(sums), [2])
        self._passes += 1
        if self._passes == 1:
            steps, survey = np.split(own / max(count, 1), [self._probe**2])
            self.noise = Noise.of(self.spec, steps.reshape(self._probe, self._probe))
            self.prepare(survey)
            return True
        self.means = own / max(count, 1)
        self.regularise(1)
        return bool(filled) and self._passes < 3
