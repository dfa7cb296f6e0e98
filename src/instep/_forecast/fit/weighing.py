"""How much each member of a blend counts, from its forecasts of rows that it never learnt."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from instep._forecast.evaluate.bands import independent_windows
from instep._forecast.evaluate.scoring import shared_out
from instep._forecast.problem.parts import Part
from instep._models.blend import point
from instep._models.contract import ModelSpec, Predict
from instep._models.transform import Scaled
from instep._ranks.world import World

_FOLDS = 4
_PICKS = 12
_LEAST = 0.04
_LARGE_ODDS = 0.6  # at equal errors. The others gain from the rows that they have yet to learn


@dataclass(frozen=True)
class HeldOut:
    part: Part
    forecasts: list[torch.Tensor]  # each member's, of every window of the part
    errors: np.ndarray  # (members, windows, cells), in each window's scale, and 0 where nothing is scored
    products: np.ndarray  # (members, members): the mean products of their errors on standardised columns
    cells: int
    truth: torch.Tensor  # NaN where nothing is scored

    @classmethod
    def of(cls, members: Sequence[Predict], spec: ModelSpec, part: Part, world: World) -> "HeldOut":
        """The ranks share out the windows, and all get the whole. `spec` gives the scale."""
        chunks, problem = part.chunks(), part.table.problem
        first = part.batch(range(1)).inputs
        forecasts = [
            torch.zeros(len(part), *predict(first).shape[1:], dtype=torch.float64) for predict in members
        ]
        truth, weight = torch.zeros(2, len(part), part.horizon, part.columns, dtype=torch.float64)

        def made(chunk: range) -> list[torch.Tensor]:
            batch = part.batch(chunk)
            scored, inputs = batch.scored_cells(), batch.inputs.tail(spec.lookback)
            scale = Scaled.of(spec, inputs.copied_out(), inputs.beside).scale
            own = [predict(batch.inputs) for predict in members]
            return [*own, batch.targets.copied_out(), (1 if scored is None else scored) / scale]

        for number, pieces in shared_out(made, chunks, world):
            for whole, piece in zip((*forecasts, truth, weight), pieces, strict=True):
                whole[chunks[number].start : chunks[number].stop] = piece
        for values in (*forecasts, truth, weight):
            world.allreduce_(values, name="held-out forecasts")
        misses = torch.stack([point(forecast) - truth for forecast in forecasts]).nan_to_num_(1e6) * (
            weight > 0
        )
        cells = max(int(weight.count_nonzero()), 1)
        standard = (misses * torch.from_numpy(problem.scaling.scale / problem.deviation)).flatten(1)
        errors = (misses * weight).clamp_(-50, 50).flatten(2).float().numpy()
        return cls(
            part,
            forecasts,
            errors,
            (standard @ standard.T).numpy() / cells,
            cells,
            truth.masked_fill(weight == 0, torch.nan),
        )

    @property
    def squares(self) -> np.ndarray:
        return self.products.diagonal()

    def figures(self) -> list[dict[str, float]]:
        losses = np.abs(self.errors).sum(axis=(1, 2), dtype=np.float64) / self.cells
        return [
            {"val_mse": mse, "val_loss": loss}
            for mse, loss in zip(self.squares.tolist(), losses.tolist(), strict=True)
        ]

    def weights(self, trusted: Sequence[bool], *, choose: bool) -> np.ndarray:
        """With `choose`, all goes to the member with the least squared error."""
        if choose:
            return np.eye(len(self.squares))[self.squares.argmin()]
        origins, numbers = self.part.origins, np.arange(len(self.part))
        series = origins.series[origins.bounds.searchsorted(numbers, side="right") - 1]
        first, stop = series.searchsorted(series, "left"), series.searchsorted(series, "right")
        independent = independent_windows(self.part) * self.part.columns**0.5
        return blend_weights(
            self.errors, (numbers - first + 0.5) / (stop - first), np.array(trusted), independent
        )

    def share_of_a_large_model(self) -> float:
        """It is the second of two. So few windows can show that one is far worse, and little more."""
        others, own = np.abs(self.errors).mean(axis=(1, 2), dtype=np.float64).clip(1e-30)
        odds = _LARGE_ODDS * (others / own) ** 3
        share = round(float(odds / (1 + odds)), 2)
        return share * (share >= _LEAST)

    def misfit(self, forecasts: torch.Tensor) -> float:
        """The mean error, in units of the reach of the quantiles on its side."""
        errors, offsets = self.truth - point(forecasts), forecasts - point(forecasts)[..., None]
        reach = torch.where(errors > 0, offsets.clamp_min(0).sum(-1), offsets.clamp_max(0).sum(-1))
        return float((errors / reach).clamp_max(1).nanmean().nan_to_num(1).clamp_min(1e-3))


def blend_weights(
    errors: np.ndarray, lateness: np.ndarray, trusted: np.ndarray, independent: float
) -> np.ndarray:
    """`errors` is (members, windows, cells), each in its window's scale, with 0 where nothing is scored.

    The windows are cut into folds by their `lateness`. Each fold picks its own weights, and their mean is
    drawn towards all members whose errors are near the least, the `trusted` ones most, as far as there are
    few `independent` windows.
    """
    folds = [fold for fold in np.array_split(np.argsort(lateness, kind="stable"), _FOLDS) if len(fold)]
    weights = np.mean([_picked(errors[:, fold].reshape(len(errors), -1)) for fold in folds], axis=0)
    losses = np.abs(errors).mean(axis=(1, 2))
    doubt = 0.2 + 0.8 * 60 / (60 + independent)
    near = np.exp(-(losses / max(losses.min(), 1e-30) - 1) / (0.25 * doubt)) * np.where(trusted, 1, 0.4)
    weights = (1 - doubt) * weights + doubt * near / near.sum()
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
