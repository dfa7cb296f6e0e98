"""Forecast the rows that follow each series."""

import logging
from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from instep._base.errors import InputError
from instep._data import forecast_table, last_windows
from instep._forecast import layout
from instep._forecast.trained import TrainedModel
from instep._models.contract import Windows

logger = logging.getLogger(__name__)

_SERIES_AT_ONCE = 256
_LEAST_COVERAGE = 0.8


def predict(
    model: TrainedModel, data: Any, interval: float | None, runtime: str, reading: Mapping[str, Any]
) -> pa.Table:
    width = None if interval is None else model.half_widths(interval)
    if interval is not None and width is None:
        raise InputError(
            f"an interval needs validation residuals, and {model.folder} has no {layout.INTERVALS}. "
            "Train with a validation part in --split."
        )
    held = model.result.get("test", {}).get("coverage", {}).get("0.9")
    if interval is not None and held is not None and held < _LEAST_COVERAGE:
        logger.warning(
            "This run's 90%% intervals held only %.0f%% of its test values, so these are likely too narrow. "
            "Train with a larger or more varied validation part (--split).",
            100 * held,
        )
    dataset = model.read(data, reading).reshaped(repeat_columns=model.settings.repeat_columns)
    lookback, forecaster = model.spec.lookback, model.forecaster(runtime)
    starts = last_windows(dataset, lookback)
    pieces, reaches = [], []
    for first in range(0, len(starts), _SERIES_AT_ONCE):
        places = (starts[first : first + _SERIES_AT_ONCE, None] + np.arange(lookback)).ravel()
        rows = torch.from_numpy(model.scaling.apply(dataset.values[places]).astype(model.dtype))
        windows = Windows(rows, torch.arange(0, len(rows), lookback), lookback)
        pieces.append(forecaster(windows).double().numpy())
        if width:
            reaches.append(width(windows).numpy())
    forecast = model.scaling.undo(np.concatenate(pieces))
    figures = {"": forecast}
    if width is not None:
        reach = np.concatenate(reaches) * model.scaling.scale
        figures |= {"_lower": forecast - reach, "_upper": forecast + reach}
    named = enumerate(dataset.columns)
    columns = {
        name + suffix: figures[suffix][..., place] for suffix, (place, name) in product(figures, named)
    }
    return forecast_table(dataset, columns)
