"""The cells of a sweep: each combination of the values given, once for each repeat."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from instep._base.errors import InputError
from instep._base.spelling import flag
from instep._forecast.config.settings import Settings, checked
from instep._sweep.tuning import OPTION, Tuning, applied

AXES = ("model", "framework", "precision", "engine", "batch_size", "ranks")
SCALINGS = ("strong", "weak")
MOST_CELLS = 1000  # the largest job array that Slurm allows by default
WEAK_BATCH = 256


@dataclass(frozen=True)
class Cell:
    """One run. Under weak scaling `batch_size` is each rank's; under strong, the global one or None."""

    model: str
    framework: str
    precision: str
    engine: str
    batch_size: int | None
    ranks: int
    scaling: str
    repeat: int
    tuning: Tuning = ()

    def __post_init__(self) -> None:  # JSON gives lists
        object.__setattr__(self, "tuning", tuple(sorted(map(tuple, self.tuning))))

    @property
    def curve(self) -> str:
        """What this cell shares with those that differ from it only in ranks and repeat."""
        usual = Settings()
        choices = [getattr(self, axis) for axis in AXES[1:4] if getattr(self, axis) != getattr(usual, axis)]
        batch = [f"b{self.batch_size}"] if self.batch_size else []
        tuned = [_as_file_name(name.removeprefix(OPTION) + "=" + text) for name, text in self.tuning]
        return "-".join(
            [_as_file_name(self.model), *tuned, *choices, *batch, *["weak"] * (self.scaling == "weak")]
        )

    @property
    def name(self) -> str:
        """It depends on this cell alone, so that a sweep can grow."""
        return f"{self.curve}-r{self.ranks}" + (f"-{self.repeat}" if self.repeat > 1 else "")

    def settings(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        own = {axis: getattr(self, axis) for axis in AXES}
        if self.scaling == "weak":
            own["batch_size"] *= self.ranks
        return {**applied(shared, self.tuning), **own, "seed": shared.get("seed", 0) + self.repeat - 1}


def cells_of(
    axes: Mapping[str, Sequence[Any]],
    scalings: Sequence[str],
    repeats: int,
    tunings: Sequence[Sequence[Tuning]] = (),
) -> list[Cell]:
    """Repeats are outermost, so that a noisy spell does not fall on all repeats of one cell."""
    if repeats < 1:
        raise InputError(f"--repeats is {repeats}. It must be 1 or more.")
    if not scalings or set(scalings) - set(SCALINGS):
        raise InputError(f"--scaling is {','.join(scalings)!r}. Choose from: strong, weak, or strong,weak.")
    values = [_values(axis, axes.get(axis)) for axis in AXES]
    check_size(math.prod(map(len, [*values, *tunings])) * len(set(scalings)) * repeats)
    cells = []
    grid = product(range(1, repeats + 1), scalings, product(*values), product(*tunings))
    for repeat, scaling, combination, tuned in grid:
        chosen = dict(zip(AXES, combination, strict=True))
        if scaling == "weak":
            chosen["batch_size"] = chosen["batch_size"] or WEAK_BATCH
        cells.append(Cell(**chosen, scaling=scaling, repeat=repeat, tuning=sum(tuned, ())))
    return list(dict.fromkeys(cells))


def check_size(cells: int) -> None:
    if cells > MOST_CELLS:
        raise InputError(
            f"this sweep has {cells:,} runs, and the limit is {MOST_CELLS:,}. Split it into several, "
            "each with its own --out."
        )


def _values(axis: str, given: Sequence[Any] | None) -> list[Any]:
    if given is None:
        # A sweep compares machines, so its default is a workload and not the blend.
        return [{"ranks": 1, "model": "lstm"}.get(axis) or getattr(Settings(), axis)]
    if not given:
        raise InputError(f"{flag(axis)} is empty. Give one or more values, with commas between.")
    return list(dict.fromkeys(checked({axis: value}).get(axis) for value in given))


def _as_file_name(text: str) -> str:
    """Of a model, or of NAME=VALUE."""
    if re.fullmatch(r"[a-z0-9][a-z0-9-]*|[a-z_]{1,30}=[a-z0-9.-]{1,20}", text):
        return text
    readable = re.sub(r"[^A-Za-z0-9]+", "_", text)[-40:].strip("_")
    return f"{readable}_{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:6]}"
