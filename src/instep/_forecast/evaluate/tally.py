"""Sums of errors by lead, column, series and time, and the scores that they come to."""

from typing import Any

import numpy as np
import torch

from instep._base.row_blocks import row_blocks
from instep._data.dataset import spans
from instep._data.shares.whole import Whole
from instep._forecast.evaluate.baselines import Baselines
from instep._forecast.problem.parts import Part
from instep._models.contract import Batch
from instep._models.losses import loss_named
from instep._ranks.world import World
from instep._runs.result import Scores

QUANTILES = (0.05, 0.1, 0.5, 0.9, 0.95)
INTERVALS = {"0.8": (1, 3), "0.9": (0, 4)}
MOST_COLUMNS_APART = 12
_pinball = loss_named("pinball")


class Tally:
    """Windows are added in any order, on any rank. Each sum is in the table's units.

    A forecaster's name holds its absolute errors, `NAME^2` their squares, and `cells` how many were scored.
    """

    def __init__(self, part: Part, season: int, among: int | None = None) -> None:
        """`among` counts the series of all ranks, where the part may be of a share."""
        self.windows = len(part)
        self.part, self.baselines = part, Baselines(part, season)
        self.forecasters = ["model", *self.baselines.periods]
        self.series = np.unique(part.origins.series)
        self.changes = self.baselines.changes(self.series, among or len(self.series))
        self.days = _days_of(part)
        problem = part.table.problem
        self.deviations = problem.scaling.scale / problem.deviation
        everywhere = ["cells", "bias", *self.forecasters]
        bands = ["banded", "pinball", *(f"within {level}" for level in INTERVALS)]
        squares = [f"{name}^2" for name in self.forecasters]
        views = 1 + min(part.columns, MOST_COLUMNS_APART)
        self._stacks: list[torch.Tensor] = []
        self.by_lead = self._zeros([*everywhere, *bands, *squares], part.horizon, part.columns)
        self.by_series = self._zeros(["cells", *self.forecasters], len(self.series), part.columns)
        self.by_hour = self._zeros(everywhere, 24, views)
        self.by_day = self._zeros(everywhere, len(self.days), views)

    def add(
        self,
        origins: np.ndarray,
        batch: Batch,
        windows: torch.Tensor,
        forecast: torch.Tensor,
        quantiles: torch.Tensor | None,
    ) -> None:
        """`batch` and its copied-out `windows` are those at `origins`. `quantiles` are at `QUANTILES`."""
        truth, scored = batch.targets.copied_out(), batch.scored_cells()

        def counted(values: torch.Tensor) -> torch.Tensor:
            return values if scored is None else torch.where(scored.bool(), values, 0)

        found = {"cells": counted(torch.ones_like(truth)), "bias": counted(forecast - truth)}
        found["model"] = found["bias"].abs()
        for name, values in self.baselines(origins, batch, windows).items():
            found[name] = counted(values - truth).abs_()
        self._add_by_series_and_time(origins, found)
        found |= {f"{name}^2": found[name].square() for name in self.forecasters}
        if quantiles is not None:
            found["banded"] = found["cells"]
            found["pinball"] = counted(_pinball(quantiles[..., 1:4], truth, QUANTILES[1:4]))
            for level, (low, high) in INTERVALS.items():
                inside = (quantiles[..., low] <= truth) & (truth <= quantiles[..., high])
                found[f"within {level}"] = inside if scored is None else inside & scored.bool()
        for name, values in found.items():
            self.by_lead[name] += values.sum(0).cpu().numpy()

    def add_up_over(self, world: World) -> None:
        whole = torch.cat([stack.flatten() for stack in self._stacks])
        world.allreduce_(whole, name="test errors")
        for stack, total in zip(self._stacks, whole.split([s.numel() for s in self._stacks]), strict=True):
            stack.copy_(total.view_as(stack))

    def join_shares(self, whole: Whole) -> None:
        """Each rank has tallied its own series. They are now numbered as in the whole."""
        if whole.world is None:
            return

        def joined(sums: dict[str, np.ndarray], places: np.ndarray) -> dict[str, np.ndarray]:
            everyone = whole.joined(np.stack(list(sums.values()), 1), "errors")
            total = np.zeros((places.max(initial=-1) + 1, *everyone.shape[1:]))
            np.add.at(total, places, everyone)
            return dict(zip(sums, total.swapaxes(0, 1), strict=True))

        self.series, places = np.unique(
            whole.joined(whole.numbers[self.series], "scored"), return_inverse=True
        )
        self.by_series, self.changes = joined(self.by_series, places), joined({"": self.changes}, places)[""]
        self.days, places = np.unique(whole.joined(self.days, "days"), return_inverse=True)
        self.by_day = joined(self.by_day, places)
        self.by_lead = joined(self.by_lead, np.tile(np.arange(self.part.horizon), whole.world.size))
        self.by_hour = joined(self.by_hour, np.tile(np.arange(24), whole.world.size))
        self.windows = whole.total(self.windows, "windows")

    def viewed(self, name: str, sums: np.ndarray) -> np.ndarray:
        """From (..., columns): all columns together and standardised, then the first in their own units."""
        scale, is_error = self.part.table.problem.scaling.scale, name in ("bias", *self.forecasters)
        apart = sums[..., :MOST_COLUMNS_APART] * (scale[:MOST_COLUMNS_APART] if is_error else 1)
        together = (sums * self.deviations if is_error else sums).sum(-1, keepdims=True)
        return np.concatenate([together, apart], axis=-1)

    def scaled_errors(self, name: str) -> np.ndarray:
        """(series, columns): MASE. NaN where nothing was scored, or the series never changed."""
        return ratio(self.by_series[name], self.by_series["cells"] * self.changes)

    def scores(self) -> Scores:
        problem, sums, deviations = self.part.table.problem, self.by_lead, self.deviations
        scale = problem.scaling.scale

        def mean(name: str, weights: Any, axis: int | None = None, among: str = "cells") -> Any:
            return ratio((sums[name] * weights).sum(axis), sums[among].sum(axis))

        def errors(name: str, **more: np.ndarray) -> dict[str, Any]:
            each = {"mae": mean(name, scale, 0), "rmse": np.sqrt(mean(f"{name}^2", 1, 0)) * scale}
            each |= {"mase": mean_of_known(self.scaled_errors(name), 0), **more}
            rows = np.column_stack(list(each.values())).tolist()
            return {
                "mse": float(mean(f"{name}^2", deviations**2)),
                "mae": float(mean(name, deviations)),
                "mase": float(mean_of_known(self.scaled_errors(name))),
                "columns": {
                    target: dict(zip(each, row, strict=True))
                    for target, row in zip(problem.targets, rows, strict=True)
                },
            }

        banded = bool(sums["banded"].any())
        held = {"coverage": mean("within 0.9", 1, 0, "banded")} if banded else {}
        by_lead = {name: mean(f"{name}^2", deviations**2, 1).tolist() for name in self.forecasters}
        scores: Any = errors("model", bias=mean("bias", scale, 0), **held) | {
            "bias": float(mean("bias", deviations)),
            "windows": self.windows,
            "baselines": {
                name: errors(name) | ({"period": rows} if rows > 1 else {})
                for name, rows in self.baselines.periods.items()
            },
            "by_lead": {"mse": by_lead.pop("model"), **by_lead},
            "coverage": {
                level: float(mean(f"within {level}", 1, among="banded")) for level in INTERVALS if banded
            },
        }
        return scores | ({"pinball": float(mean("pinball", deviations, among="banded"))} if banded else {})

    def _zeros(self, names: list[str], *shape: int) -> dict[str, np.ndarray]:
        self._stacks.append(torch.zeros(len(names), *shape, dtype=torch.float64))
        return dict(zip(names, self._stacks[-1].numpy(), strict=True))

    def _add_by_series_and_time(self, origins: np.ndarray, found: dict[str, torch.Tensor]) -> None:
        padding = self.part.table.padding
        series = self.series.searchsorted(padding.series[padding.segment(origins)])
        firsts = np.flatnonzero(np.diff(series, prepend=-1))
        for name, sums in self.by_series.items():
            sums[series[firsts]] += np.add.reduceat(found[name].sum(1).cpu().numpy(), firsts, dtype=float)
        if not len(self.days):
            return
        # Neighbouring windows forecast the same rows, so few rows are left to place on the calendar.
        fresh = np.minimum(np.diff(origins, append=origins[-1] + self.part.horizon), self.part.horizon)
        rows = spans(origins, fresh)
        places = torch.from_numpy((np.cumsum(fresh) - fresh)[:, None] + np.arange(self.part.horizon))
        days, hours = _day_and_hour(self.part, rows)
        for name, values in found.items():
            values = values.flatten(0, 1)
            index = places.to(values.device).view(-1, 1).expand_as(values)
            by_row = values.new_zeros(len(rows), values.shape[1]).scatter_add_(0, index, values)
            viewed = self.viewed(name, by_row.cpu().double().numpy())
            np.add.at(self.by_hour[name], hours, viewed)
            np.add.at(self.by_day[name], self.days.searchsorted(days), viewed)


def ratio(sums: Any, counts: Any) -> Any:
    """NaN where nothing was counted."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(counts > 0, sums / counts, np.nan)


def mean_of_known(values: np.ndarray, axis: int | None = None) -> Any:
    return ratio(np.nansum(values, axis), np.isfinite(values).sum(axis))


def _days_of(part: Part) -> np.ndarray:
    """Those that the part's windows forecast, counted from 1970. None where the rows have no dates."""
    if not part.table.padding.calendar.has_dates:
        return np.zeros(0, np.int64)
    origins = part.origins
    counts = (np.diff(origins.bounds) - 1) * origins.shift + part.horizon
    days = [
        np.unique(_day_and_hour(part, spans(origins.firsts[block], counts[block]))[0])
        for block in row_blocks(0, len(counts), part.horizon)
    ]
    return np.unique(np.concatenate([np.zeros(0, np.int64), *days]))


def _day_and_hour(part: Part, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    seconds = np.rint(part.table.padding.days(rows) * 86400).astype(np.int64)
    return np.divmod(seconds // 3600, 24)
