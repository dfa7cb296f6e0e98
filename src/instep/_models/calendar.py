"""Times as features: where each row lies in the day, the week and the year."""

import math

import torch

from instep._models.contract import ModelSpec

YEAR_DAYS = 365.2425


class CalendarFeatures(torch.nn.Module):
    """Only cycles that the data has shown: one that it has seen part of would be mistaken for a trend."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        step = spec.step_days if spec.options.get("calendar", True) else None
        span = spec.options.get("days", math.inf)
        self.weekdays = step is not None and step < 2 and span >= 14
        cycles: list[float] = []
        if step is not None and step < 0.5 and span >= 2:
            cycles += [harmonic for harmonic in (1, 2, 3, 4) if 2 * harmonic * step <= 1]
        if step is not None and step < 200 and span >= 1.2 * YEAR_DAYS:
            harmonics = (1, 2) if step < 0.5 else (1, 2, 3, 4, 6)
            cycles += [harmonic / YEAR_DAYS for harmonic in harmonics if 2 * harmonic * step <= 370]
        self.per_day = torch.tensor(cycles, dtype=torch.float64)
        self.width = 2 * len(cycles) + 7 * self.weekdays

    def forward(self, times: torch.Tensor) -> torch.Tensor:
        """(..., width) in float32, from days since 1970."""
        # Features come first until the end: torch is slow along a short last axis.
        each = (-1, *[1] * times.dim())
        turns = times * self.per_day.to(times.device).view(each) if len(self.per_day) else times[None][:0]
        angles = 2 * math.pi * (turns - turns.floor()).float()
        features = [angles.sin(), angles.cos()] if len(self.per_day) else []
        if self.weekdays:
            weekday = (times - 7 * (times / 7).floor()).floor().float()
            features.append((1 - (weekday - torch.arange(7.0, device=times.device).view(each)).abs()).relu())
        if not features:
            return times[..., None][..., :0].float()
        return torch.cat(features).permute(*range(1, times.dim() + 1), 0)
