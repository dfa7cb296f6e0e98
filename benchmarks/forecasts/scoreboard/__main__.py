"""Print scores, a JSON line a task: python -m benchmarks.forecasts.scoreboard DATA CONTENDER TASK..."""

import json
import logging
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd

from benchmarks.forecasts.scoreboard.contenders import CONTENDERS, LEVELS, PREPARATIONS, Forecast, last_season
from benchmarks.forecasts.scoreboard.tasks import TASKS, Task


def scores(task: Task, data: Path, fit: Callable[[Task, pd.DataFrame], Forecast]) -> dict[str, float]:
    folds, targets = list(task.folds(data)), list(task.targets)
    started = perf_counter()
    forecast = fit(task, folds[0][0])
    made = [forecast(history, truth[["series", "time", *task.known]]) for history, truth in folds]
    seconds, errors = perf_counter() - started, []
    for (history, truth), quantiles in zip(folds, made, strict=True):
        changes = history.groupby("series")[targets].diff(task.season).abs()
        unit = changes.groupby(history["series"]).mean().loc[truth["series"]].to_numpy(float)
        counted = truth[targets].notna().to_numpy() & (unit > 0)
        errors.append((truth[targets].to_numpy(float)[..., None] - quantiles)[counted] / unit[counted, None])
    error = np.concatenate(errors)
    return {
        "mase": np.abs(error[:, 1]).mean(),
        "sql": (error * (LEVELS - (error < 0))).mean(),
        "held": ((error[:, 0] >= 0) & (error[:, 2] <= 0)).mean(),
        "seconds": seconds,
    }


def main(data: str, contender: str, *names: str) -> None:
    logging.disable(logging.WARNING)
    PREPARATIONS.get(contender, lambda: None)()
    for name in names:
        base, own = (scores(TASKS[name], Path(data), fit) for fit in (last_season, CONTENDERS[contender]))
        print(json.dumps(own | {key: own[key] / base[key] for key in ("mase", "sql")}), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        main(*sys.argv[1:])
