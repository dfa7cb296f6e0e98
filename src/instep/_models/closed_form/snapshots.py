"""`dmd` for noise-free data: dynamic mode decomposition with delays, from sums that add up over ranks.

A snapshot x is the last `delays` rows of a window, side by side, and y is the same one row later. With the
leading eigenvectors U and eigenvalues s of XX', the reduced operator is U' YX' U / s. An anchored model works
on first differences, which have the same modes but for a constant offset.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from instep._base.errors import InputError
from instep._models.closed_form.compact import compact_batch
from instep._models.contract import Batch, ModelSpec
from instep._models.formulas.dmd import MAX_SNAPSHOT, ReducedOperator, snapshot_delays
from instep._models.options import whole_option
from instep._models.solver import SolvedModel, as_array, in_torch

logger = logging.getLogger(__name__)

_FLOOR = 1e-10  # eigenvalues of XX' below this share of the largest have few correct digits
_SNAPSHOTS_PER_RANK = 4
_MODES_REPORTED = 32
_CHUNK_CELLS = 1 << 21


class SnapshotDmd(SolvedModel):
    """The sums are two Gram matrices of x beside the next row: where that row was observed, and where not."""

    module: ReducedOperator

    def __init__(self, spec: ModelSpec) -> None:
        most = spec.lookback - spec.anchor
        self._delays = snapshot_delays(spec)
        self._size = self._delays * spec.columns
        self._rank = whole_option(spec, "rank")
        if self._delays > most:
            raise InputError(
                f"lookback is {spec.lookback}, but dmd with delays = {self._delays} needs at least "
                f"{self._delays + spec.anchor}. Raise lookback or lower delays."
            )
        if self._size > MAX_SNAPSHOT:
            raise InputError(
                f"dmd takes at most {MAX_SNAPSHOT} values in a snapshot, but delays = {self._delays} times "
                f"{spec.columns} columns is {self._size}. Lower delays, or choose fewer columns."
            )
        if self._rank and self._rank > self._size:
            raise InputError(
                f"rank is {self._rank}, but delays = {self._delays} times {spec.columns} columns allows at "
                f"most {self._size}. Lower rank or raise delays."
            )
        super().__init__(spec, ReducedOperator(spec))

    def zero_sums(self) -> torch.Tensor:
        return torch.zeros(2 * (1 + self._size * (self._size + self.spec.columns)), dtype=torch.float64)

    def sums(self, batch: Batch) -> torch.Tensor:
        sums = self.zero_sums()
        batch = compact_batch(batch, torch.float64)
        rows, targets = as_array(batch.inputs.rows), as_array(batch.targets.rows)
        starts, next_rows = batch.inputs.starts.numpy(), batch.targets.starts.numpy()
        observed = np.ones(len(starts), dtype=bool)
        if batch.scored is not None:
            observed = batch.scored.numpy()[next_rows].all(axis=1)
        recent = np.arange(self.spec.lookback - self._delays - self.spec.anchor, self.spec.lookback)
        chunk = max(1, _CHUNK_CELLS // self._size)
        for part, chosen in zip(sums.numpy().reshape(2, -1), (observed, ~observed), strict=True):
            windows = np.flatnonzero(chosen)
            part[0] = len(windows)
            gram = part[1:].reshape(self._size, -1)
            for first in range(0, len(windows), chunk):
                some = windows[first : first + chunk]
                both = np.concatenate([rows[starts[some, None] + recent], targets[next_rows[some], None]], 1)
                flat = (np.diff(both, axis=1) if self.spec.anchor else both).reshape(len(some), -1)
                gram += (flat.T @ flat)[: self._size]  # NumPy computes half of a symmetric product
        return sums

    def solve(self, sums: torch.Tensor) -> None:
        used, partly_filled = as_array(sums).reshape(2, -1)
        if used[0] < min(partly_filled[0], self._size):
            logger.warning(
                "Only %d rows have every column observed, so dmd also fits filled values.", used[0]
            )
            used = used + partly_filled
        gram = used[1:].reshape(self._size, -1) / max(used[0], 1)
        variances, vectors = np.linalg.eigh(gram[:, : self._size])
        variances, vectors = variances[::-1], vectors[:, ::-1]
        rank = int(np.sum(variances > _FLOOR * variances[0]))
        rank = min(rank, self._rank or max(1, int(used[0]) // _SNAPSHOTS_PER_RANK))
        if not rank:  # nothing varies
            self.load_state(ReducedOperator(self.spec).state_dict())
            return
        variances, basis = variances[:rank], vectors[:, :rank]
        # Signs are arbitrary, and would otherwise change with the order in which ranks add their sums.
        basis = basis * np.where(np.cos(np.arange(self._size)) @ basis < 0, -1, 1)
        advance = gram[:, self.spec.columns :].T @ basis / variances
        state = {
            "encoder": basis.T,
            "operator": basis.T @ advance,
            "decoder": advance[-self.spec.columns :],
            "variances": variances,
        }
        self.load_state({name: torch.from_numpy(value.copy()) for name, value in state.items()})

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        self.module = in_torch(ReducedOperator(self.spec, len(state.get("operator", ()))), self.dtype)
        super().load_state(state)

    def findings(self, step_seconds: float | None) -> dict[str, Any]:
        """The strongest modes, a pair once. Where rows have no times, a row counts as one second."""
        eigenvalues, vectors = np.linalg.eig(self.module.operator.numpy())
        energies = np.abs(np.linalg.pinv(vectors)) ** 2 @ self.module.variances.numpy()
        kept = (eigenvalues.imag >= 0) & (eigenvalues != 0)
        energies = (energies * np.where(eigenvalues.imag > 0, 2, 1))[kept]
        rates = np.log(eigenvalues[kept].astype(complex)) / (step_seconds or 1.0)
        modes = [
            {
                "frequency_hz": float(abs(rate.imag) / (2 * np.pi)),
                "damping_ratio": float(-rate.real / abs(rate)) if rate else 0.0,
                "growth_per_second": float(rate.real),
                "energy": float(energy / energies.sum()),
            }
            for rate, energy in zip(rates, energies, strict=True)
        ]
        return {"modes": sorted(modes, key=lambda mode: -mode["energy"])[:_MODES_REPORTED]}
