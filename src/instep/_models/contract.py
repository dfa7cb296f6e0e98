"""What every model is built from, what it is fed, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from instep._models.arrays import Tensor, contiguous, flatten, library

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class ModelSpec:
    """The problem as a model sees it. `options` holds what only some models read, as JSON values."""

    name: str
    columns: int
    lookback: int
    horizon: int
    anchor: bool = True
    adjacency: NDArray[np.float64] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    past: int = 0  # how many numbers the inputs of each role come to, once categories are spread out
    known: int = 0
    static: int = 0
    quantiles: tuple[float, ...] = ()  # symmetric about 0.5, and ascending. Empty for a point forecast
    loss: str = "squared"
    scaling: str = "column"  # or "series" or "window"
    seasons: tuple[int, ...] = ()  # in rows, the shortest first
    step_days: float | None = None  # None where the rows have no dates
    masked: bool = False  # absent values are filled from the window itself, by its mask
    quiet: tuple[float, ...] = ()  # for each column, the scale of a window that stands still at zero

    @property
    def has_inputs(self) -> bool:
        return bool(self.past or self.known or self.static)

    @property
    def is_plain(self) -> bool:
        """Columns in, the same columns out, and squared error: what the fast engines compute."""
        return not self.has_inputs and not self.quantiles and self.loss == "squared"

    @property
    def season(self) -> int:
        """The shortest season that a window holds, or 1."""
        return next((rows for rows in self.seasons if rows <= self.lookback), 1)


@dataclass(frozen=True)
class Windows:
    """Windows of `length` rows, as places in one table. Overlapping windows share their rows.

    They are torch's tensors, or NumPy's arrays where a stored run is served.

    `beside` holds what else is known of each window. A module gets those that its `forward` names:

        observed  (windows, lookback, columns)  False where the value is only filled in
        past      (windows, lookback, past)
        known     (windows, lookback + horizon, known)
        static    (windows, static)
        times     (windows, lookback + horizon)  days from 1970 on the local clock, in float64
        zero      (windows, 1, columns)  where the data's own zero lies, in the units of the window
        moments   (windows, 2, columns)  the centre and scale of the window's series
    """

    rows: Tensor  # (rows, columns), scaled and contiguous
    starts: Tensor  # (windows,), int64 and ascending
    length: int
    beside: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, copied_out: Tensor, beside: Mapping[str, Tensor] | None = None) -> Windows:
        """From the plain form, laid end to end."""
        count, length, _ = copied_out.shape
        rows, starts = contiguous(flatten(copied_out, 0, 1)), library(copied_out).arange(count) * length
        return cls(rows, starts, length, {} if beside is None else beside)

    def __len__(self) -> int:
        return len(self.starts)

    def copied_out(self) -> Tensor:
        """The plain form: (windows, length, columns)."""
        if library(self.rows) is np:
            return self.rows[self.starts[:, None] + np.arange(self.length)]
        return self.rows.unfold(0, self.length, 1).transpose(1, 2)[self.starts]

    def tail(self, length: int) -> Windows:
        """The last `length` rows of each."""
        skipped = self.length - length
        if not skipped:
            return self
        return Windows(self.rows, self.starts + skipped, length, skipping(self.beside, skipped))


def skipping(beside: Mapping[str, Tensor], rows: int) -> dict[str, Tensor]:
    along_time = ("observed", "past", "known", "times")
    return {name: value[:, rows:] if name in along_time else value for name, value in beside.items()}


@dataclass(frozen=True)
class Batch:
    """One or more training windows. `scored` is 1 or 0 for each cell of `targets.rows`; None means all 1."""

    inputs: Windows
    targets: Windows
    scored: torch.Tensor | None = None

    def scored_cells(self) -> torch.Tensor | None:
        """(windows, horizon, columns): which targets count. None if all do."""
        if self.scored is None:
            return None
        return Windows(self.scored, self.targets.starts, self.targets.length).copied_out()


Predict = Callable[[Windows], Tensor]


class Predictor(Protocol):
    """Any model, as evaluation and storage see it."""

    def predict(self, inputs: Windows) -> Tensor:
        """(windows, horizon, columns[, quantiles]) in the dtype of `inputs`, with the anchor added back."""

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
    emulated: bool  # its 16-bit numbers are multiplied in float32

    def backward(self, batch: Batch, scale: float) -> float:
        """Return the batch's loss, and overwrite `gradient` with that of `scale` times the loss.

        The loss is a sum over windows of: the error of the scored cells / (horizon * columns).
        """


@runtime_checkable
class Solver(Predictor, Protocol):
    """A model fitted in closed form, from sums that add up over batches and ranks."""

    def zero_sums(self) -> torch.Tensor:
        """The sums of no data: flat float64."""

    def sums(self, batch: Batch) -> torch.Tensor: ...

    def solve(self, sums: torch.Tensor) -> bool | None:
        """True asks for another pass over the windows, with new sums."""
