"""The data as models see it: scaled and encoded once, in files that the ranks of a host map and share."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._data.dataset import Dataset
from instep._forecast.problem.inputs import static_values
from instep._forecast.problem.padding import Padding
from instep._forecast.problem.problem import Member, Problem, targets_of
from instep._forecast.problem.scaling import series_moments
from instep._models.catalog import MODELS

_CELLS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class TableFile:
    path: str
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def write(
        cls, path: Path, count: int, make: Callable[[np.ndarray], np.ndarray], dtype: str
    ) -> "TableFile":
        """Write `make(rows)` a block at a time. The cast comes last: float32 is too coarse at 60 Hz."""
        row = make(np.arange(1)).shape[1:]
        at_once = max(1, _CELLS_AT_ONCE // int(np.prod(row)))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                for start in range(0, count, at_once):
                    file.write(
                        np.ascontiguousarray(make(np.arange(start, min(start + at_once, count))), dtype).data
                    )
        except OSError as error:
            size = count * np.prod(row) * np.dtype(dtype).itemsize / 1e6
            raise InputError(
                f"the scaled data ({size:,.0f} MB) cannot be written to {path}: {error.strerror}. "
                f"Make room, or choose another {setting('out')}."
            ) from error
        return cls(str(path.absolute()), (count, *row), dtype)

    def tensor(self) -> Any:
        import torch  # the process that writes the table has no other use for torch

        mapped = np.memmap(self.path, self.dtype, "r", shape=tuple(self.shape))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(np.asarray(mapped))


def write_table(
    folder: Path,
    dataset: Dataset,
    problem: Problem,
    members: list[Member],
    padding: Padding,
    learnt: np.ndarray,
    dtype: str,
) -> dict[str, TableFile]:
    """`rows`, and what lies beside them, by row or by series. A series is scaled by its `learnt` range."""
    targets, series = targets_of(dataset, len(problem.targets)), len(dataset.series)

    def values(rows: np.ndarray) -> np.ndarray:
        unpadded = padding.rows == len(dataset.values)
        return problem.scaling.apply(
            targets.values[slice(rows[0], rows[-1] + 1) if unpadded else padding.data_rows(rows)[0]]
        )

    parts: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray], str]] = {
        "rows": (padding.rows, values, dtype)
    }
    if members[0].masked or (targets.observed is not None and not targets.observed.all()):
        parts["observed"] = padding.rows, lambda rows: observed_at(targets, padding, rows), "bool"
    if problem.step_days and any(
        m.name not in MODELS or "calendar" in MODELS[m.name].options for m in members
    ):
        parts["times"] = padding.rows, padding.days, "float64"
    if problem.past.width:
        parts["past"] = (
            padding.rows,
            lambda rows: problem.past(problem.raw("past", dataset, padding, rows)),
            "float32",
        )
    if problem.known.width:
        parts["known"] = (
            padding.rows,
            lambda rows: problem.known(problem.raw("known", dataset, padding, rows)),
            "float32",
        )
    if problem.static.width:
        parts["static"] = (
            series,
            problem.static(static_values(dataset, problem.static.columns)).__getitem__,
            "float32",
        )
    if any(member.scaling == "series" for member in members):
        parts["moments"] = (
            series,
            scaled_moments(problem, series_moments(targets, learnt)).__getitem__,
            "float64",
        )
    return {name: TableFile.write(folder / name, *part) for name, part in parts.items()}


def observed_at(targets: Dataset, padding: Padding, rows: np.ndarray) -> np.ndarray:
    sources, real = padding.data_rows(rows)
    return real[..., None] & (
        np.ones(len(targets.columns), bool) if targets.observed is None else targets.observed[sources]
    )


def truth_at(targets: Dataset, padding: Padding, rows: np.ndarray) -> np.ndarray:
    return np.where(observed_at(targets, padding, rows), targets.values[padding.data_rows(rows)[0]], np.nan)


def scaled_moments(problem: Problem, moments: np.ndarray) -> np.ndarray:
    return np.stack([problem.scaling.apply(moments[:, 0]), moments[:, 1] / problem.scaling.scale], axis=1)
