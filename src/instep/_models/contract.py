"""What every model is built from, what it is fed, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray


@dataclass(frozen=True)
class ModelSpec:
    """All that decides a model's shape. `options` holds what only some models read, as JSON values."""

    name: str
    columns: int
    lookback: int
    horizon: int
    anchor: bool = True
    adjacency: NDArray[np.float64] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Windows:
    """Windows of `length` rows, as places in one table. Overlapping windows share their rows."""

    rows: torch.Tensor  # (rows, columns), scaled and contiguous
    starts: torch.Tensor  # (windows,), int64 and ascending
    length: int

    def __len__(self) -> int:
        return len(self.starts)

    def copied_out(self) -> torch.Tensor:
        """The plain form: (windows, length, columns)."""
        return self.rows.unfold(0, self.length, 1).transpose(1, 2)[self.starts]


@dataclass(frozen=True)
class Batch:
    """One or more training windows. `scored` is 1 or 0 for each cell of `targets.rows`; None means all 1."""

    inputs: Windows
    targets: Windows
    scored: torch.Tensor | None = None


class Predictor(Protocol):
    """Any model, as evaluation and storage see it."""

    def predict(self, inputs: Windows) -> torch.Tensor:
        """(windows, horizon, columns) in the dtype of `inputs`, with the anchor added back."""

    def state(self) -> dict[str, torch.Tensor]:
        """The weights, under the same names and in the same layout in every engine and framework."""

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None: ...


@runtime_checkable
class Network(Predictor, Protocol):
    """A model that learns by gradient steps.

    `weights` and `gradient` are flat and of one size: float64 for fp64, and float32 for every other
    precision. The optimizer changes `weights` in place between calls.
    """

    weights: torch.Tensor
    gradient: torch.Tensor

    def backward(self, batch: Batch, scale: float) -> float:
        """Return the batch's loss, and overwrite `gradient` with that of `scale` times the loss.

        The loss is a sum over windows of: squared error over scored cells / (horizon * columns).
        """


@runtime_checkable
class Solver(Predictor, Protocol):
    """A model fitted in closed form, from sums that add up over batches and ranks."""

    def zero_sums(self) -> torch.Tensor:
        """The sums of no data: flat float64."""

    def sums(self, batch: Batch) -> torch.Tensor: ...

    def solve(self, sums: torch.Tensor) -> None: ...
