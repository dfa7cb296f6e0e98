"""Times as features: where each row lies in the day, the week and the year."""

import math

import numpy as np

from instep._models.arrays import Tensor, cast, library, near, permute
from instep._models.contract import ModelSpec

YEAR_DAYS = 365.2425


class CalendarFeatures:
    """Only cycles that the data has shown: one that it has seen part of would be mistaken for a trend."""

    def __init__(self, spec: ModelSpec) -> None:
        step = spec.step_days if spec.options.get("calendar", True) else None
        span = spec.options.get("days", math.inf)
        self.weekdays = step is not None and step < 2 and span >= 14
        cycles: list[float] = []
        if step is not None and step < 0.5 and span >= 2:
            cycles += [harmonic for harmonic in (1, 2, 3, 4) if 2 * harmonic * step <= 1]
        if step is not None and step < 200 and span >= 1.2 * YEAR_DAYS:
            harmonics = (1, 2) if step < 0.5 else (1, 2, 3, 4, 6)
            cycles += [harmonic / YEAR_DAYS for harmonic in harmonics if 2 * harmonic * step <= 370]
        self.per_day = np.array(cycles, np.float64)
        self.width = 2 * len(cycles) + 7 * self.weekdays

    def __call__(self, times: Tensor) -> Tensor:
        """(..., width) in float32, from days since 1970."""
        # Features come first until the end: both libraries are slow along a short last axis.
        xp, each, features = library(times), (-1, *[1] * times.ndim), []
        if len(self.per_day):
            turns = times * near(self.per_day.reshape(each), times)
            angles = 2 * math.pi * cast(turns - xp.floor(turns), xp.float32)
            features += [xp.sin(angles), xp.cos(angles)]
        if self.weekdays:
            weekday = cast(xp.floor(times - 7 * xp.floor(times / 7)), xp.float32)
            days = near(np.arange(7, dtype=np.float32).reshape(each), times)
            features.append((1 - abs(weekday - days)).clip(min=0))
        if not features:
            return cast(times[..., None][..., :0], xp.float32)
        return permute(xp.concatenate(features), *range(1, times.ndim + 1), 0)
