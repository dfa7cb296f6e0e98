"""Very many series are learnt from whole. A sample of them states the problem, validates and tests.

So only the training windows need every series, and a rank that holds a share of them can do its part.
"""

from dataclasses import dataclass

import numpy as np

from instep._base.order.permutation import spread
from instep._data.dataset import Dataset
from instep._data.shares.whole import Whole
from instep._forecast.config.settings import Settings
from instep._forecast.problem.folds import Folds
from instep._forecast.problem.padding import Padding

MOST_SERIES, FEWEST_SERIES, MOST_CELLS = 5_000, 100, 1 << 24
MOST_SCORED = 10_000  # windows of a part


@dataclass(frozen=True, eq=False)
class Population:
    """What the sample was drawn from. The folds and padding are those of this process's series."""

    whole: Whole
    folds: Folds
    padding: Padding
    rows: int
    windows: int  # to train on


def sample_size(series: int, cells: int) -> int:
    return min(series, MOST_SERIES, max(FEWEST_SERIES, MOST_CELLS * series // max(cells, 1)))


def is_many(series: int, cells: int) -> bool:
    return sample_size(series, cells) < series


def may_sample(settings: Settings) -> bool:
    """A split by series counts them in order, and each part would need a sample of its own."""
    return settings.split_by != "series" and not settings.series_counts


def sampled_from(dataset: Dataset, settings: Settings) -> tuple[Dataset, Whole | None]:
    """The sample and what it was drawn from, or else all the data and None."""
    many = (
        dataset.kind == "table" and may_sample(settings) and is_many(len(dataset.series), dataset.values.size)
    )
    if not (many or dataset.is_share):
        return dataset, None
    whole = Whole.of(dataset)
    size = sample_size(whole.series, whole.total(dataset.values.size, "cells"))
    if size == whole.series:
        return whole.taken(np.arange(size)), None
    return whole.taken(np.argsort(spread(whole.series))[:size]), whole
