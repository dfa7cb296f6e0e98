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
from instep._data import Dataset
from instep._forecast.evaluate.learnt import first_new_rows
from instep._forecast.evaluate.scoring import score
from instep._forecast.problem.folds import Folds, history_ends
from instep._forecast.problem.parts import Part, Table
from instep._forecast.problem.preparation import cut, padding_for, shaped
from instep._forecast.problem.problem import targets_of
from instep._forecast.problem.sample import MOST_SCORED, sampled_from
from instep._forecast.problem.table import write_table
from instep._forecast.serve.runtimes import on_runtime
from instep._forecast.serve.trained import TrainedModel
from instep._models.contract import Predict
from instep._runs import names
from instep._runs.result import Scores
from instep._runs.tensors import read_tensors

logger = logging.getLogger(__name__)

_TIMING_SECONDS = 0.2
_THROUGHPUT_BATCH = 256


def evaluate(model: TrainedModel, data: Any, runtimes: Sequence[str], reading: Mapping[str, Any]) -> Scores:
    source = model.result["config"]["data"] if data is None else data
    if source is None:
        raise InputError(f"{model.folder} was trained on data in memory. Give the data to score.")
    if not runtimes:
        raise InputError("no runtime was named. Give torch, onnx, onnx-fp16 or onnx-int8.")
    model, part = _rows_to_score(model, model.read(source, reading), named=data is not None)
    each = {
        runtime: score(on_runtime(model, runtime), model.forecaster.spec, model.bands, part)
        for runtime in runtimes
    }
    figures = {
        runtime: {"mse": own["mse"], **_speed(on_runtime(model, runtime), part)}
        for runtime, own in each.items()
    }
    return each[runtimes[0]] | {"runtimes": figures}


def part_of(model: TrainedModel, dataset: Dataset, folds: Folds) -> Part:
    """The test windows of these folds."""
    problem, members = model.problem, model.members
    padding = padding_for(dataset, problem, members)
    with TemporaryDirectory() as scratch:
        files = write_table(
            Path(scratch), dataset, problem, members, padding, folds.ranges("train"), model.dtype
        )
        table = Table({name: file.tensor() for name, file in files.items()}, problem, padding, folds)
    return table.part("test", problem.lookback, members[0].masked).within_reach_of(members)


def _rows_to_score(model: TrainedModel, dataset: Dataset, *, named: bool) -> tuple[TrainedModel, Part]:
    """Rows, and a fit of the run that has not learnt from them."""
    settings, count = model.settings, len(model.problem.targets)
    as_trained = replace(shaped(dataset, settings), adjacency=model.problem.adjacency)
    sample, whole = (
        sampled_from(as_trained, settings) if "sample" in model.result["data"] else (as_trained, None)
    )
    if (whole or sample).fingerprint() == model.result["data"]["fingerprint"]:
        if "test" not in model.result:
            raise InputError(
                f"{model.folder} kept no test part of {dataset.source}. Give other data to score."
            )
        model = model.as_tested()
        logger.info("Scoring the test part of %s, by the fit that had not seen it.", dataset.source)
        part = part_of(model, sample, cut(targets_of(sample, count), settings))
        return model, part.thinned(MOST_SCORED) if whole else part
    if not named:
        raise InputError(
            f"{dataset.source} has changed since {model.folder} was trained, so its test part is unknown. "
            "Name the data, to score the rows that the run has not learnt."
        )
    dataset = dataset.reshaped(repeat_columns=settings.repeat_columns)
    targets, starts, marks = (
        targets_of(dataset, count),
        dataset.series_bounds()[:-1],
        model.folder / names.LEARNT,
    )
    firsts = first_new_rows(targets, read_tensors(marks, "numpy")["marks"]) if marks.exists() else starts
    ends, learnt = history_ends(targets), int((firsts - starts).sum())
    part = part_of(model, dataset, Folds(np.column_stack([starts, firsts, firsts, ends]), ends, "time"))
    if not len(part):
        raise InputError(
            f"{dataset.source} has no window to score: the run has learnt {learnt:,} of its "
            f"{len(dataset.values):,} "
            f"rows, and a window needs {model.problem.horizon} new ones after its lookback. Give newer rows."
        )
    logger.info(
        "Scoring %s%s.", dataset.source, f", less the {learnt:,} rows that the run has learnt" * bool(learnt)
    )
    return model, part


def _speed(forecaster: Predict, part: Part) -> dict[str, float]:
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
