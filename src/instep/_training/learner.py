"""What the loop needs from the thing that it trains."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch


class Learner(Protocol):
    """A model with its data and optimizer, on one rank."""

    gradient: torch.Tensor  # flat
    tallies: int  # how many sums `backward` returns

    def load(self, epoch: int, batch: range, part: int, parts: int) -> Any:
        """One of `parts` slices of the global batch at these positions, or None if the slice is empty."""

    def backward(self, samples: Any, scale: float) -> Sequence[float]:
        """Overwrite `gradient` with that of `scale` times the slice's summed loss.

        Return sums over the slice: the loss, the number of samples, and any others.
        """

    def update(self, gradient: torch.Tensor, step: int) -> None:
        """Apply the batch's mean gradient. `step` counts from the start of the run."""

    def end_epoch(self, epoch: int, totals: Sequence[float]) -> dict[str, Any]:
        """Validate, given the epoch's totals of what `backward` returned, and add to its history entry."""

    def first_bad_tensor(self, gradient: torch.Tensor) -> str:
        """Words for the first weight or gradient that is not finite."""

    def state(self) -> dict[str, torch.Tensor]:
        """All that a resumed run needs."""

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None: ...
