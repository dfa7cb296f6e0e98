"""Standardise columns by their training rows, in float64."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from instep._data.dataset import Dataset
from instep._data.storing.blocks import row_blocks
from instep._data.windows import Split


@dataclass(frozen=True, eq=False)
class Scaling:
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, dataset: Dataset, split: Split) -> "Scaling":
        """The mean and standard deviation of what training rows observed. A constant gets scale 1."""
        width = len(dataset.columns)
        # Sums are taken about the first row, so that 60 +- 0.003 keeps its digits and a constant sums to 0.
        origin = dataset.values[split.train_rows[0, 0] if len(split.train_rows) else 0]
        count, total, squares = np.zeros(width), np.zeros(width), np.zeros(width)
        for deviations, seen in _deviations(dataset, split, origin):
            count += seen
            total += deviations.sum(axis=0)
        count = np.maximum(count, 1)
        mean = origin + total / count
        for deviations, _ in _deviations(dataset, split, mean):
            squares += np.einsum("ij,ij->j", deviations, deviations)
        spread = np.sqrt(squares / count)
        return cls(mean, np.where(spread > 1e-14 * np.abs(mean), spread, 1.0))

    def apply(self, values: np.ndarray) -> np.ndarray:
        scaled = values - self.mean
        scaled /= self.scale
        return scaled

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values * self.scale + self.mean

    def to_json(self) -> dict[str, list[float]]:
        return {"mean": self.mean.tolist(), "scale": self.scale.tolist()}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Scaling":
        return cls(np.array(document["mean"], np.float64), np.array(document["scale"], np.float64))


def _deviations(dataset: Dataset, split: Split, centre: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
    """Blocks of training rows less `centre`, 0 where filled, each with its count of observed values."""
    for start, stop in split.train_rows.tolist():
        for block in row_blocks(start, stop, len(centre)):
            deviations = dataset.values[block] - centre
            if dataset.observed is None:
                yield deviations, len(deviations)
            else:
                yield deviations * dataset.observed[block], dataset.observed[block].sum(axis=0)
