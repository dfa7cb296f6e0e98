"""Forecasts that need no training, and the seasonal change in which MASE measures an error."""

import numpy as np
import torch

from instep._base.row_blocks import row_blocks
from instep._data.dataset import spans
from instep._forecast.problem.padding import Padding
from instep._forecast.problem.parts import Part
from instep._models.contract import Batch
from instep._models.transform import filled

_CELLS_FOR_CHANGES = 1 << 20


class Baselines:
    """Each repeats the last `period` rows. `season` is the shortest that a window holds, or 1."""

    def __init__(self, part: Part, season: int) -> None:
        self._part, self._season = part, season
        self._beginnings = _beginnings(part.table.padding)
        self.periods = {"persistence": 1} | ({"seasonal": season} if season > 1 else {})
        self.periods |= {f"seasonal_{rows}": rows for rows in part.table.problem.seasons if rows != season}

    def __call__(self, origins: np.ndarray, batch: Batch, windows: torch.Tensor) -> dict[str, torch.Tensor]:
        """Where a long season reaches back to an absent value, the shorter one stands in."""
        forecasts: dict[str, torch.Tensor] = {}
        for name, period in self.periods.items():
            phases = np.arange(self._part.horizon) % period
            if period in (1, self._season):
                masked = self._part.stops is not None
                history = filled(windows, batch.inputs.beside["observed"], period) if masked else windows
                latest = history[:, -period:][:, phases]
            else:
                values, seen = self._at(origins[:, None] - period + phases, origins[:, None])
                latest = torch.where(seen, values, latest)
            forecasts[name] = latest
        return forecasts

    def changes(self, series: np.ndarray, among: int) -> np.ndarray:
        """(series, columns): the mean size of the change over the first season, in the table's units.

        It is taken from each series' latest rows before its test part, or from all of a series with few.
        The more series these are `among`, the fewer rows.
        """
        period, columns = next(iter(self._part.table.problem.seasons), 1), self._part.columns
        most = max(_CELLS_FOR_CHANGES // (among * columns), 2 * period + 30)
        changes = np.zeros((len(series), columns))
        for block in row_blocks(0, len(series), most * columns):
            changes[block] = self._changes(series[block], period, most)
        return changes

    def _changes(self, series: np.ndarray, period: int, most: int) -> np.ndarray:
        table = self._part.table
        edges = table.folds.edges[series]
        stops = np.where(edges[:, 2] - edges[:, 0] > period + 1, edges[:, 2], edges[:, 3])
        counts = np.clip(stops - edges[:, 0], 1, most)
        rows = table.padding.places(spans(stops - counts, counts))
        (now, seen), (before, seen_before) = self._at(rows, rows), self._at(rows - period, rows)
        both, firsts = (seen & seen_before).expand_as(now).cpu().numpy(), np.cumsum(counts) - counts
        sizes = np.add.reduceat((now - before).abs().cpu().numpy() * both, firsts, dtype=np.float64)
        with np.errstate(invalid="ignore"):
            return np.where(sizes > 0, sizes / np.add.reduceat(both, firsts, dtype=np.int64), np.nan)

    def _at(self, rows: np.ndarray, later: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """The values of these rows, and whether each was observed and lies in step with its `later` row."""
        tensors, padding = self._part.table.tensors, self._part.table.padding
        places = torch.from_numpy(np.maximum(rows, 0))
        seen = torch.from_numpy(rows >= self._beginnings[padding.segment(later)])[..., None]
        seen = seen.to(tensors["rows"].device)
        return tensors["rows"][places], seen & tensors["observed"][places] if "observed" in tensors else seen


def _beginnings(padding: Padding) -> np.ndarray:
    """For each segment, the earliest row from which the table keeps time with it."""
    apart = padding.before > 0 if padding.before.any() else np.ones(len(padding.starts), bool)
    return np.maximum.accumulate(padding.starts * apart)
