"""A run: how one is trained or opened, and what it can do."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._forecast.config.request import Request
from instep._forecast.config.settings import checked, decides_result
from instep._forecast.config.trust import check_trusted
from instep._runs.result import Result, Scores, read_result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from instep._forecast.serve.trained import TrainedModel


class Run:
    """A training run. `instep.train` and `instep.load` return one.

    Attributes:
        folder: Where its files are.
        result: What its `result.json` holds.
    """

    def __init__(self, folder: Path, result: Result, *, trust_code: bool = False) -> None:
        self.folder, self.result, self._trust_code = folder, result, trust_code

    def __repr__(self) -> str:
        return f"<Run {str(self.folder)!r}: {self.result['config'].get('model')}, {self.result['status']}>"

    def _repr_html_(self) -> str:
        from instep._report.notebook import run_card
        from instep._report.record import RunRecord

        return run_card(RunRecord.of(self.folder, self.result))

    def __getstate__(self) -> dict[str, Any]:
        """The model travels too, since the machine that receives it may not see the folder."""
        return self.__dict__ | ({"_model": self._model} if self.result["status"] == "done" else {})

    def predict(
        self,
        data: Any,
        *,
        future: Any = None,
        quantiles: Sequence[float] | None = None,
        interval: float | None = None,
        horizon: int | str | None = None,
        keep_readings: bool = False,
        runtime: str = "auto",
        output: str | None = None,
        **reading: Any,
    ) -> Any:
        """The next `horizon` rows of each series, in the data's units, with its times continued.

        Args:
            data: Paths, or a frame or array. It is read as training read its own.
            future: The known inputs of the rows to forecast, by series and time. They may instead be in
                rows at the end of `data` whose targets are empty.
            quantiles: Such as (0.1, 0.5, 0.9). Adds `NAME_q0.1` and so on. The default is training's.
            interval: Such as 0.9. Adds `NAME_lower` and `NAME_upper`.
            horizon: Rows, or a span such as "48h". Past the run's own, the bands grow wider.
            keep_readings: Believe even a reading that lies far outside its own forecast.
            runtime: `auto`, `torch`, `onnx`, `onnx-fp16` or `onnx-int8`. With `auto`, a default or
                closed-form run needs only NumPy.
            output: `pandas` or `arrow`. The default is the kind of frame that `data` is, or else pandas.
            **reading: Data flags, such as `time_column`, where the new rows differ from training's.
        """
        from instep._data import as_frame
        from instep._forecast.serve.prediction import predict

        if output not in (None, "pandas", "arrow"):
            raise InputError(f"output is {output!r}. Choose pandas or arrow.")
        asked: dict[str, Any] = {
            "future": future,
            "quantiles": quantiles,
            "interval": interval,
            "horizon": horizon,
        }
        made = predict(
            self._model, data, **asked, keep_readings=keep_readings, runtime=runtime, reading=reading
        )
        table = made.table()
        return table if output == "arrow" else as_frame(table, data if output is None else None, made.dataset)

    def plot(
        self,
        data: Any,
        *,
        future: Any = None,
        quantiles: Sequence[float] | None = None,
        interval: float | None = None,
        horizon: int | str | None = None,
        keep_readings: bool = False,
        runtime: str = "auto",
        panels: int = 8,
        **reading: Any,
    ) -> "Figure":
        """History, forecast and bands, as a matplotlib figure. It needs the `plot` extra.

        The arguments are those of `predict`. Where they name no band, the 50% and 90% ones are drawn. Each
        series and target gets a panel, up to `panels` of them.
        """
        from instep._forecast.serve.pictures import plot

        asked = {"future": future, "quantiles": quantiles, "interval": interval, "horizon": horizon}
        return plot(
            self._model, data, panels, **asked, keep_readings=keep_readings, runtime=runtime, reading=reading
        )

    def evaluate(self, data: Any = None, *, runtimes: Sequence[str] = ("torch",), **reading: Any) -> Scores:
        """Errors beside the baselines, in the shape of `result["test"]`, on rows that the fit has not learnt.

        The data that the run trained on, which is the default, is scored on its test part. Other data is
        scored on every new window. The errors are the first runtime's; `runtimes` has each one's error and
        speed.
        """
        from instep._forecast.serve.evaluation import evaluate

        return evaluate(self._model, data, [runtimes] if isinstance(runtimes, str) else runtimes, reading)

    def detect(
        self,
        data: Any,
        *,
        false_alarms: float = 1e-5,
        report: str | os.PathLike[str] | None = None,
        output: str | None = None,
        **reading: Any,
    ) -> Any:
        """The events in `data`: `series`, `start`, `end`, `score`, and the `columns` that departed first.

        Args:
            data: Paths, or a frame or array. It is read as training read its own.
            false_alarms: The share of ordinary rows that may raise an alarm.
            report: An HTML file to write, which marks the events.
            output: `pandas` or `arrow`. The default is the kind of frame that `data` is, or else pandas.
            **reading: Data flags, such as `time_column`, where the new rows differ from training's.
        """
        from instep._data import as_frame
        from instep._forecast.serve.detection import detect

        if output not in (None, "pandas", "arrow"):
            raise InputError(f"output is {output!r}. Choose pandas or arrow.")
        table = detect(self._model, data, false_alarms, None if report is None else Path(report), reading)
        return table if output == "arrow" else as_frame(table, data if output is None else None)

    def update(self, data: Any, **settings: Any) -> "Run":
        """A new run that has also learnt from the new rows, at a fraction of the cost of training.

        Args:
            data: The history with the new rows in it.
            **settings: Those of `instep.train` that do not change the result, such as `out` and `ranks`.
        """
        if refused := [name for name in checked(settings) if decides_result(name)]:
            raise InputError(f"an update keeps the run's own {refused[0]}. To change it, train a new run.")
        if self.result["status"] != "done":
            raise InputError(
                f"{self.folder} has no finished model to update. Finish it with {setting('resume', True)}."
            )
        for member in self.result["model"]["members"]:
            check_trusted(self.folder, member["name"], self._trust_code)
        check_trusted(self.folder, self.result["config"]["model"], self._trust_code)
        kept = {name: value for name, value in self.result["config"].items() if decides_result(name)}
        kept |= {"split": (1, 0, 0), "split_by": "time", "series_counts": None, "graph": None}
        return train(data, **kept | settings | {"start_from": self.folder})

    def export(
        self,
        out: str | os.PathLike[str],
        *,
        quantiles: Sequence[float] | None = None,
        precision: str = "fp32",
        io: str = "auto",
    ) -> dict[str, Any]:
        """Write the model as ONNX, in the data's units, and return its measured difference from `predict`.

        Args:
            out: The file to write.
            quantiles: Such as (0.1, 0.5, 0.9). Adds the output `quantiles`.
            precision: `fp32`, `fp16` or `int8`.
            io: The type of its inputs and outputs: `auto`, `float32` or `float64`.
        """
        from instep._forecast.serve.export import export

        path = Path(out)
        if path.exists() and path.suffix.lower() != ".onnx":
            raise InputError(f"{path} exists and is not an ONNX file, so it is left alone. Name a FILE.onnx.")
        levels = checked({"quantiles": quantiles}).get("quantiles", ())
        return export(
            self._model, path, precision, io, self._model.problem.quantiles if quantiles is None else levels
        )

    @cached_property
    def _model(self) -> "TrainedModel":
        from instep._forecast.serve.trained import TrainedModel

        return TrainedModel(self.folder, self.result, trust_code=self._trust_code)


def train(data: Any = None, *, config: str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Train a forecaster, and write its folder.

    Under `torchrun`, `mpiexec`, `srun` or `instep run`, call it on every rank.

    Args:
        data: A file, folder or glob, a list of them, or pandas, Arrow, Spark, Dask or NumPy data.
        config: A TOML file of settings, or a ProxyTSPRD JSON file. `settings` win over it.
        **settings: The flags of `instep train` by name, such as `model="lstm"`, `ranks=2` or `out="runs/a"`.

    Raises:
        InputError: The data or a setting cannot be used, or training diverged.
        RankError: A rank raised, died or stalled.
    """
    from instep._forecast.fit import job

    folder, result, trusted = job.train(Request.gather(data, config, settings))
    return Run(folder, result, trust_code=trusted)


def load(folder: str | os.PathLike[str], *, trust_code: bool = False) -> Run:
    """Open the run that `instep train` wrote to `folder`.

    Args:
        folder: The run's folder.
        trust_code: Let a run of your own model import the module that it names, which runs that module's
            code.
    """
    return Run(Path(folder), read_result(Path(folder)), trust_code=trust_code)
