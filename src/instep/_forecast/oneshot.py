"""`instep.forecast`: train, then predict."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

from instep._base.files import read_json, to_json, write_text
from instep._base.logs import withheld
from instep._forecast.run import Run, train
from instep._runs import claim, names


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
    with trained(data, run, settings) as own:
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
    data, horizon = model.read(data, {}), model.problem.horizon
    if future is not None and model.problem.given:
        future = model.read(future, {}, model.problem.given)
        if not (settings.get("horizon") or settings.get("config")):
            bounds = future.series_bounds()
            horizon = min(horizon, int((bounds[1:] - bounds[:-1]).max()))
    return {"data": data, "future": future, "horizon": horizon}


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
def trained(data: Any, folder: str | os.PathLike[str] | None, settings: dict[str, Any]) -> Iterator[Run]:
    with TemporaryDirectory(prefix="instep-") as scratch, withheld("instep._data.reading", only_repeats=True):
        try:
            run = train(data, **{"runs_folder": scratch, "out": folder} | settings)
        except KeyboardInterrupt:
            if folder is None:  # there will be nothing to resume
                raise KeyboardInterrupt from None
            raise
        yield run
