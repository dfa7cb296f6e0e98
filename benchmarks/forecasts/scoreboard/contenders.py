"""Each takes a task and the rows to fit, and gives a function from history and future to quantiles.

Those are (rows of the future, targets, levels).
"""

from collections.abc import Callable
from functools import cache, partial
from statistics import NormalDist
from tempfile import mkdtemp

import numpy as np
import pandas as pd

from benchmarks.forecasts.scoreboard.tasks import Task

LEVELS = [0.1, 0.5, 0.9]
Forecast = Callable[[pd.DataFrame, pd.DataFrame], np.ndarray]


def one_at_a_time(task: Task, of_values: Callable[[np.ndarray], np.ndarray]) -> Forecast:
    def forecast(history: pd.DataFrame, _: pd.DataFrame) -> np.ndarray:
        pieces = [
            np.stack([of_values(rows[name].ffill().dropna().to_numpy(float)) for name in task.targets], 1)
            for _, rows in history.groupby("series")
        ]
        return np.concatenate(pieces)

    return forecast


def last_season(task: Task, _: pd.DataFrame) -> Forecast:
    """With the band of a seasonal random walk."""
    laps, place = np.divmod(np.arange(task.horizon), task.season)
    reach = np.outer(np.sqrt(laps + 1), [NormalDist().inv_cdf(level) for level in LEVELS])

    def of_values(values: np.ndarray) -> np.ndarray:
        step = np.sqrt(np.square(values[task.season :] - values[: -task.season]).mean())
        return values[place - task.season, None] + step * reach

    return one_at_a_time(task, of_values)


def with_instep(task: Task, rows: pd.DataFrame, model: str) -> Forecast:
    import instep

    roles = {"target": list(task.targets), "known": list(task.known), "past": list(task.past)}
    run = instep.train(
        rows,
        model=model,
        horizon=task.horizon,
        time_column="time",
        series_column="series",
        out=mkdtemp(),
        **roles,
    )

    def forecast(history: pd.DataFrame, future: pd.DataFrame) -> np.ndarray:
        made = run.predict(history, future=future if task.known else None, quantiles=LEVELS)
        made = made.sort_values("series", kind="stable")
        return np.stack([made[[f"{name}_q{level}" for level in LEVELS]] for name in task.targets], 1)

    return forecast


def statsforecast(task: Task, _: pd.DataFrame) -> Forecast:
    """AutoETS, or MSTL by day and week, fitted at every origin to the last 1,000 rows."""
    from statsforecast.models import MSTL, AutoETS

    def of_values(values: np.ndarray) -> np.ndarray:
        model = MSTL([task.season, 7 * task.season]) if task.season >= 24 else AutoETS(task.season)
        made = model.forecast(values[-1000:], task.horizon, level=[80])
        return np.stack([made["lo-80"], made["mean"], made["hi-80"]], 1)

    return one_at_a_time(task, of_values)


@cache
def _chronos_pipeline() -> object:
    from chronos import Chronos2Pipeline

    return Chronos2Pipeline.from_pretrained("amazon/chronos-2")


def chronos(task: Task, _: pd.DataFrame) -> Forecast:
    def arrays(rows: pd.DataFrame, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        numbers = rows.select_dtypes(["number", "bool"])
        return {name: rows[name].to_numpy(np.float32 if name in numbers else str) for name in names}

    def forecast(history: pd.DataFrame, future: pd.DataFrame) -> np.ndarray:
        inputs = [
            {
                "target": past[list(task.targets)].to_numpy(np.float32)[-2048:].T,
                "past_covariates": arrays(past[-2048:], task.known + task.past),
                "future_covariates": arrays(ahead, task.known),
            }
            for (_, past), (_, ahead) in zip(history.groupby("series"), future.groupby("series"), strict=True)
        ]
        made, _ = _chronos_pipeline().predict_quantiles(inputs, task.horizon, LEVELS, batch_size=64)
        return np.concatenate([own.numpy().swapaxes(0, 1) for own in made])

    return forecast


def nhits(task: Task, rows: pd.DataFrame) -> Forecast:
    """At its defaults, but for the quantile loss and padding for short series."""
    from neuralforecast import NeuralForecast
    from neuralforecast.losses.pytorch import MQLoss
    from neuralforecast.models import NHITS

    def long(frame: pd.DataFrame) -> pd.DataFrame:
        steps, values = frame.groupby("series").cumcount(), frame[task.targets[0]].astype(float)
        return pd.DataFrame({"unique_id": frame["series"], "ds": steps, "y": values})

    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    network = NHITS(
        task.horizon, 3 * task.horizon, loss=MQLoss(quantiles=LEVELS), start_padding_enabled=True, **quiet
    )
    fitted = NeuralForecast([network], freq=1)
    fitted.fit(long(rows))
    return lambda history, _: np.sort(fitted.predict(long(history)).to_numpy()[:, None, 2:].astype(float))


CONTENDERS = {
    "auto": partial(with_instep, model="auto"),
    "best": partial(with_instep, model="best"),
    "chronos": chronos,
    "statsforecast": statsforecast,
    "nhits": nhits,
}
# What no contender is timed on.
PREPARATIONS = {"chronos": _chronos_pipeline}
