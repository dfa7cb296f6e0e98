"""One lookback-to-horizon matrix for all columns, by least squares on sums that add up over ranks.

An anchored window spans the same space as its first differences, and the regression runs on those: smooth
signals have nearly collinear levels, which would leave the normal equations with few correct digits.
"""

from itertools import pairwise

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from instep._base.errors import InputError
from instep._models.closed_form.compact import compact_batch
from instep._models.closed_form.noise import Noise, asked_noise, noise_in_steps
from instep._models.contract import Batch, ModelSpec
from instep._models.formulas.regression import LinearMap
from instep._models.solver import Array, SolvedModel, as_array

RIDGE = 1e-8  # of the regressors' mean square
MAX_LOOKBACK = 4096
_CORRECTION_CELLS = 1 << 19
_CHUNK_CELLS = 1 << 21
_SHORTEST_RUN = 2
_STRENGTHS = (1.0, 0.25, 4.0, 16.0)


class Linear(SolvedModel):
    """The sums are X'X and X'Y over every window and column, and X'X again over the filled targets.

    Each lead leaves out other samples, so each has its own correction to X'X. Where that would take too much
    memory, neighbouring leads share one, and a sample is left out of all of them if any is filled.
    """

    strengths: tuple[float, ...] = ()

    def __init__(self, spec: ModelSpec) -> None:
        if spec.lookback > MAX_LOOKBACK:
            raise InputError(
                f"lookback is {spec.lookback}, and linear takes at most {MAX_LOOKBACK}. "
                "Lower the lookback, or resample the data."
            )
        super().__init__(spec, LinearMap(spec))
        asked_noise(spec)
        self.noise = Noise()
        self._width = spec.lookback - spec.anchor
        groups = min(spec.horizon, max(1, _CORRECTION_CELLS // spec.lookback**2))
        edges = [spec.horizon * group // groups for group in range(groups + 1)]
        self._lead_groups = [slice(*pair) for pair in pairwise(edges)]

    def zero_sums(self) -> torch.Tensor:
        columns = self._width * (1 + len(self._lead_groups)) + self.spec.horizon
        return torch.zeros(self._width * columns + 1, dtype=torch.float64)

    def sums(self, batch: Batch) -> torch.Tensor:
        sums = self.zero_sums()
        if not len(batch.inputs) or not self._width:
            return sums
        sums[-1] = len(batch.inputs) * batch.inputs.rows.shape[1]
        xx, xy, xx_filled = self._parts(sums)
        batch = compact_batch(batch, torch.float64)
        rows, targets = as_array(batch.inputs.rows), as_array(batch.targets.rows)
        lookback, horizon = self.spec.lookback, self.spec.horizon
        x_anchor = np.zeros((self._width, 1))
        runs = _runs(batch)
        if len(batch.inputs) < _SHORTEST_RUN * len(runs):
            self._add_plainly(batch, xx, xy)
            runs = runs[:0]
        for start, target_start, count in runs.tolist():
            x = self._regressors(rows[start : start + count + lookback - 1])
            _add_steps(xx, x, x, count)
            _add_steps(xy, x, targets[target_start : target_start + count + horizon - 1], count)
            if self.spec.anchor:
                _add_steps(x_anchor, x, rows[start + lookback - 1 :][:count], count)
        if len(runs):
            _sum_diagonals(xx)
            _sum_diagonals(xy)
            xy -= x_anchor
        if batch.scored is not None:
            self._take_out_filled(batch, xy, xx_filled)
        return sums

    def solve(self, sums: torch.Tensor) -> None:
        self._sums, xx = sums, self._parts(sums)[0]
        steps = xx if self.spec.anchor else np.diff(np.diff(xx, axis=0), axis=1)
        self.noise = Noise.of(self.spec, steps / max(float(sums[-1]), 1))
        self.strengths = _STRENGTHS if self.noise.lacking else ()
        self.regularise(1)

    def regularise(self, strength: float) -> None:
        """Data that is noisy enough already is fitted as it is."""
        xx, xy, xx_filled = self._parts(self._sums)
        ridge = RIDGE * np.trace(xx) / max(self._width, 1)
        if added := strength * self.noise.lacking * float(self._sums[-1]):
            xx = xx + added * (noise_in_steps if self.spec.anchor else np.eye)(self._width)
            xy = xy.copy()
            xy[-1] -= added * self.spec.anchor  # the last row's noise is in the anchored targets too
        solution = np.zeros_like(xy)
        if ridge > 0:
            xx = xx + ridge * np.eye(self._width)
            if xx_filled.any():
                for leads, correction in zip(self._lead_groups, xx_filled, strict=True):
                    solution[:, leads] = np.linalg.solve(xx - correction, xy[:, leads])
            else:
                solution = np.linalg.solve(xx, xy)
        if self.spec.anchor:  # back from differences to levels
            solution = -np.diff(solution, axis=0, prepend=0, append=0)
        self.load_state({"weight": torch.from_numpy(solution.T)})

    def _parts(self, sums: torch.Tensor) -> tuple[Array, Array, Array]:
        width, horizon = self._width, self.spec.horizon
        xx, xy, xx_filled = np.split(as_array(sums)[:-1], [width * width, width * (width + horizon)])
        groups = len(self._lead_groups)
        return xx.reshape(width, width), xy.reshape(width, horizon), xx_filled.reshape(groups, width, width)

    def _regressors(self, rows: Array) -> Array:
        return np.diff(rows, axis=0) if self.spec.anchor else rows

    def _add_plainly(self, batch: Batch, xx: Array, xy: Array) -> None:
        """For windows that share no rows, as those with a scale of their own."""
        levels, y = (
            as_array(windows.copied_out().transpose(0, 1).flatten(1))
            for windows in (batch.inputs, batch.targets)
        )
        x = self._regressors(levels)
        xx += x @ x.T
        xy += x @ (y - levels[-1] if self.spec.anchor else y).T

    def _take_out_filled(self, batch: Batch, xy: Array, xx_filled: Array) -> None:
        assert batch.scored is not None
        starts, target_starts = batch.inputs.starts.numpy(), batch.targets.starts.numpy()
        inputs = sliding_window_view(as_array(batch.inputs.rows), self.spec.lookback, axis=0)
        targets = sliding_window_view(as_array(batch.targets.rows), self.spec.horizon, axis=0)
        filled = sliding_window_view(~batch.scored.numpy(), self.spec.horizon, axis=0)
        chunk = max(1, _CHUNK_CELLS // self.spec.lookback)
        for leads, correction in zip(self._lead_groups, xx_filled, strict=True):
            windows, columns = np.nonzero(filled[target_starts, :, leads].any(axis=2))
            for first in range(0, len(windows), chunk):
                window, column = windows[first : first + chunk], columns[first : first + chunk]
                levels = inputs[starts[window], column]
                y = targets[target_starts[window], column, leads]
                x = self._regressors(levels.T)
                correction += x @ x.T
                xy[:, leads] -= x @ (y - levels[:, -1:] if self.spec.anchor else y)


def _runs(batch: Batch) -> NDArray[np.int64]:
    """Each stretch of consecutive windows: its first input row, its first target row and its length."""
    starts: NDArray[np.int64] = batch.inputs.starts.numpy()
    target_starts: NDArray[np.int64] = batch.targets.starts.numpy()
    breaks = np.flatnonzero((np.diff(starts) != 1) | (np.diff(target_starts) != 1)) + 1
    firsts = np.append(0, breaks)
    return np.column_stack([starts[firsts], target_starts[firsts], np.diff(firsts, append=len(starts))])


def _add_steps(steps: Array, a: Array, b: Array, count: int) -> None:
    """Add the first row and column of M[i, j] = sum over t < count of a[t+i] . b[t+j], and its steps.

    One move down a diagonal gains a product and loses one:
        M[i+1, j+1] - M[i, j] = a[count+i] . b[count+j] - a[i] . b[j]
    So a run costs count * (I + J) + 2 * I * J dot products of rows, where the plain sum costs count * I * J.
    """
    cells, stride = count * a.shape[1], a.shape[1]
    flat_a, flat_b = a.ravel(), b.ravel()
    steps[0] += np.einsum("jt,t->j", sliding_window_view(flat_b, cells)[::stride], flat_a[:cells])
    steps[1:, 0] += np.einsum("it,t->i", sliding_window_view(flat_a, cells)[stride::stride], flat_b[:cells])
    steps[1:, 1:] += np.hstack([a[count:], -a[:-count]]) @ np.hstack([b[count:], b[:-count]]).T


def _sum_diagonals(steps: Array) -> None:
    for row in range(1, len(steps)):
        steps[row, 1:] += steps[row - 1, :-1]
