"""Windows as places in the scaled table. Nothing is copied here."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from instep._base.order import share
from instep._data import WindowSet
from instep._models.contract import Batch, Windows

_CELLS_IN_A_CHUNK = 1 << 21
_MOST_IN_A_CHUNK = 512
_FEWEST_CHUNKS = 4


@dataclass(frozen=True)
class Part:
    """The training, validation or test windows of a table."""

    windows: WindowSet
    rows: torch.Tensor
    scored: torch.Tensor | None
    lookback: int
    horizon: int

    def __len__(self) -> int:
        return len(self.windows)

    def batch(self, samples: NDArray[np.int64] | range) -> Batch:
        starts = torch.from_numpy(self.windows.starts(np.sort(np.asarray(samples, np.int64))))
        inputs = Windows(self.rows, starts, self.lookback)
        return Batch(inputs, Windows(self.rows, starts + self.lookback, self.horizon), self.scored)

    def chunks(self, count: int | None = None) -> list[range]:
        """The first `count` numbers in pieces that fit in cache, the same pieces at any rank count."""
        count = len(self) if count is None else count
        cells = (self.lookback + self.horizon) * self.rows.shape[1]
        size = min(_MOST_IN_A_CHUNK, max(1, _CELLS_IN_A_CHUNK // cells))
        pieces = min(count, max(_FEWEST_CHUNKS, -(-count // size)))
        return [share(range(count), piece, pieces) for piece in range(pieces)]


def scored_cells(batch: Batch) -> torch.Tensor | None:
    """(windows, horizon, columns): which targets were observed. None if all were."""
    if batch.scored is None:
        return None
    return Windows(batch.scored, batch.targets.starts, batch.targets.length).copied_out()
