"""A random walk added to each training window, through its history and its targets alike.

From a short history a network learns by heart where each level led. With a walk on top it must follow the
level that it sees, as it will have to on new rows.
"""

import numpy as np
import torch

from instep._models.contract import Batch, ModelSpec, Windows

_WALK = 1 << 17  # rows of the one walk that all stretches are cut from
_PACE = 1.8  # the most that a walk moves in a season, in the window's own changes from season to season
PLENTY = 12_000  # columns of windows. So many cannot be learnt by heart, and get no walk


class Wandering:
    def __init__(self, spec: ModelSpec, windows: int) -> None:
        self._spec, rows = spec, spec.lookback + spec.horizon
        steps = np.random.default_rng(0).normal(size=_WALK + rows) / spec.season**0.5
        self._stretches = torch.from_numpy(steps.cumsum()).unfold(0, rows, 1)
        self._pace = _PACE * (1 - (windows * spec.columns / PLENTY) ** 0.5 / 1.25)

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        """Each window has two `draws` from 0 to 1: its stretch of the walk, and its pace."""
        lookback, observed = self._spec.lookback, batch.inputs.beside["observed"]
        windows, targets = batch.inputs.copied_out(), batch.targets.copied_out()
        season = min(self._spec.season, lookback - 1) or 1
        both = observed[:, season:] & observed[:, :-season]
        changes = (windows[:, season:] - windows[:, :-season]).abs_().mul_(both)
        change = changes.sum(1, keepdim=True) / both.sum(1, keepdim=True).clamp_min(1)
        walks = self._stretches[torch.from_numpy((draws[:, 0] * _WALK).astype(np.int64))][..., None].to(
            windows
        )
        walks -= walks[:, lookback - 1 : lookback].clone()
        walks *= change * windows.new_tensor(self._pace * draws[:, 1, None, None] ** 2)
        scored = batch.scored_cells()
        return Batch(
            Windows.of(windows + walks[:, :lookback], batch.inputs.beside),
            Windows.of(targets + walks[:, lookback:]),
            None if scored is None else scored.flatten(0, 1),
        )
