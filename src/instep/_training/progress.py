"""Where a run stands. With the learner's state, this is all that a checkpoint holds."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    epoch: int = 0
    step: int = 0  # within the epoch
    totals: list[float] = field(default_factory=list)  # of this epoch's tallies
    train_seconds: float = 0.0  # of this epoch
    history: list[dict[str, Any]] = field(default_factory=list)
    loss_scale: float = 1.0
    good_streak: int = 0
    bad_streak: int = 0
    skipped_steps: int = 0
