"""Score a finished run, and time its runtimes."""

import logging
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np

from instep._base.errors import InputError
from instep._data import Dataset, WindowSet, split
from instep._forecast.batches import Part
from instep._forecast.preparation import shaped, split_as_set
from instep._forecast.scoring import Forecaster, mean_squared_error, score
from instep._forecast.table import TableFile
from instep._forecast.trained import TrainedModel

logger = logging.getLogger(__name__)

_TIMING_SECONDS = 0.2
_THROUGHPUT_BATCH = 256


def evaluate(
    model: TrainedModel, data: Any, runtimes: Sequence[str], reading: Mapping[str, Any]
) -> dict[str, Any]:
    source = model.result["config"]["data"] if data is None else data
    if source is None:
        raise InputError(f"{model.folder} was trained on data in memory. Give the data to score.")
    if not runtimes:
        raise InputError("no runtime was named. Give torch, onnx, onnx-fp16 or onnx-int8.")
    dataset, windows = _windows_to_score(model, model.read(source, reading), named=data is not None)
    with TemporaryDirectory() as scratch:
        rows = TableFile.write(
            Path(scratch, "rows"), dataset.values, model.dtype, model.scaling.apply
        ).tensor()
        observed = dataset.observed
        scored = (
            None if observed is None else TableFile.write(Path(scratch, "mask"), observed, "bool").tensor()
        )
    part = Part(windows, rows, scored, model.spec.lookback, model.spec.horizon)
    width = model.half_widths(0.9)
    widths = None if width is None else {"0.9": width}
    forecasters = {runtime: model.forecaster(runtime) for runtime in runtimes}
    scores = score(forecasters[runtimes[0]], part, model.units, season=dataset.season, half_widths=widths)
    scores["runtimes"] = {}
    for runtime, forecaster in forecasters.items():
        error = scores["mse"] if runtime == runtimes[0] else mean_squared_error(forecaster, part, model.units)
        scores["runtimes"][runtime] = {"mse": error, **_speed(forecaster, part)}
    return scores


def _windows_to_score(model: TrainedModel, dataset: Dataset, *, named: bool) -> tuple[Dataset, WindowSet]:
    settings = model.settings
    as_trained = replace(shaped(dataset, settings), adjacency=model.spec.adjacency)
    if as_trained.fingerprint() == model.result["data"]["fingerprint"]:
        windows = split_as_set(as_trained, settings).test
        if not len(windows):
            raise InputError(
                f"{model.folder} kept no test part of {dataset.source}. Give other data to score."
            )
        logger.info("Scoring the test part of %s.", dataset.source)
        return as_trained, windows
    if not named:
        raise InputError(
            f"{dataset.source} has changed since {model.folder} was trained, so its test part is unknown. "
            "Name the data, to score every window of it."
        )
    logger.info("Scoring every window of %s, which is not the data that the run trained on.", dataset.source)
    dataset = dataset.reshaped(repeat_columns=settings.repeat_columns)
    return dataset, split(dataset, (0, 0, 1), "time", settings.lookback, settings.horizon).test


def _speed(forecaster: Forecaster, part: Part) -> dict[str, float]:
    """On evenly spaced windows, which share little work: a service forecasts many series, not neighbours."""
    count = min(len(part), _THROUGHPUT_BATCH)
    one, many = part.batch(range(1)).inputs, part.batch(np.arange(count) * len(part) // count).inputs
    return {
        "latency_ms": 1e3 * _median_seconds(lambda: forecaster(one)),
        "windows_per_second": count / _median_seconds(lambda: forecaster(many)),
        "batch_size": count,
    }


def _median_seconds(call: Callable[[], object]) -> float:
    call()
    times: list[float] = []
    deadline = perf_counter() + _TIMING_SECONDS
    while len(times) < 3 or perf_counter() < deadline:
        started = perf_counter()
        call()
        times.append(perf_counter() - started)
    return statistics.median(times)
