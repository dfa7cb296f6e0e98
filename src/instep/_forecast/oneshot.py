"""`instep.forecast`: train, then predict."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from instep._base.files import read_json, to_json, write_text
from instep._base.logs import withheld
from instep._forecast.config.request import Request
from instep._forecast.run import Run
from instep._runs import claim, names

if TYPE_CHECKING:
    from instep._forecast.problem.preparation import Prepared
    from instep._forecast.problem.problem import Problem


def forecast(
    data: Any,
    *,
    future: Any = None,
    interval: float | None = None,
    keep_readings: bool = False,
    out: str | os.PathLike[str] | None = None,
    run: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Any:
    """Train on `data`, and forecast the rows that follow each of its series.

    Args:
        data: Paths, or a frame or array. Rows at the end whose targets are empty are the future.
        future: The known inputs of the rows to forecast, if they are not in `data`.
        interval: Such as 0.9. Adds `NAME_lower` and `NAME_upper`.
        keep_readings: Believe even a reading that lies far outside its own forecast.
        out: A file to write the forecast to as well.
        run: A folder in which to keep the run and its report. Otherwise it is thrown away.
        **settings: Those of `instep.train`, such as `horizon`, `known` and `quantiles`.

    Returns:
        A frame of the kind that `data` is, or else pandas.
    """
    from instep._data import as_frame
    from instep._forecast.serve.output import check_destination, write_prediction
    from instep._forecast.serve.prediction import predict
    from instep._ranks.world import placement

    if out is not None:
        check_destination(out, [data, future])
    with trained(data, future, run, settings) as own:
        asked = question(own, data, future, settings)
        made = predict(own._model, **asked, interval=interval, keep_readings=keep_readings)
        if run is not None and placement().rank == 0:
            open_report_with(own, **asked, keep_readings=keep_readings)
    if out is not None:
        write_prediction(made, out)
    return as_frame(made.table(), data, made.dataset)


def question(run: Run, data: Any, future: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """`predict`'s data and future, read once, and its horizon, which by default ends with a short future."""
    model = run._model
    if future is not None and model.problem.given:
        future = model.read(future, {}, model.problem.given)
    return {
        "data": model.read(data, {}),
        "future": future,
        "horizon": _horizon(model.problem, future, settings),
    }


def _horizon(problem: "Problem", future: Any, settings: dict[str, Any]) -> int:
    if future is None or not problem.given or settings.get("horizon") or settings.get("config"):
        return problem.horizon
    bounds = future.series_bounds()
    return min(problem.horizon, int((bounds[1:] - bounds[:-1]).max()))


def _check_future(future: Any, settings: dict[str, Any], prepared: "Prepared") -> None:
    """Refuse now what `predict` would refuse after the training."""
    from instep._data import read
    from instep._forecast.serve.recent import Histories

    dataset, problem = prepared.dataset, prepared.problem
    if problem.given:
        if future is not None:
            future = read(future, layout=dataset.layout.only(problem.given), log_notes=False)
            future = future.with_columns(problem.given)
        Histories(dataset, future, problem, 1, _horizon(problem, future, settings))


def open_report_with(run: Run, data: Any, future: Any, horizon: int, keep_readings: bool) -> None:
    """Training never saw `future`, so the next forecast that it stored starts from an earlier origin."""
    import numpy as np

    from instep._forecast.fit.upcoming import curves_of, few_of, upcoming_document
    from instep._forecast.problem.folds import history_ends
    from instep._report import write_report

    problem = run._model.problem
    if future is None or not problem.given:
        return
    few = data.take(few_of(np.arange(len(data.series)), horizon, len(problem.targets)))
    targets = few.with_columns(problem.targets)
    made = curves_of(run._model, few, future=future, horizon=horizon, keep_readings=keep_readings)
    shown = upcoming_document(targets, made | {"last_rows": history_ends(targets) - 1})
    with claim(run.folder, [names.RESULT, names.FORECASTS, names.REPORT], "run"):
        path = run.folder / names.FORECASTS
        write_text(path, to_json(read_json(path) | {"next": shown}, indent=None))
        write_report([run.folder], run.folder / names.REPORT)


@contextmanager
def trained(
    data: Any, future: Any, folder: str | os.PathLike[str] | None, settings: dict[str, Any]
) -> Iterator[Run]:
    from instep._forecast.fit import job

    with TemporaryDirectory(prefix="instep-") as scratch, withheld("instep._data.reading", only_repeats=True):
        flags = {"runs_folder": scratch, "out": folder} | settings
        request = Request.gather(data, flags.pop("config", None), flags)
        try:
            made = job.train(request, partial(_check_future, future, settings))
        except KeyboardInterrupt:
            if folder is None:  # there will be nothing to resume
                raise KeyboardInterrupt from None
            raise
        yield Run(made.folder, made.result, trust_code=made.trusted)
