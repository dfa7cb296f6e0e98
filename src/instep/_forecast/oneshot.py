"""`instep.forecast`: train, then predict."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

from instep._base.logs import withheld
from instep._forecast.run import Run, train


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

    if out is not None:
        check_destination(out, [data, future])
    with trained(data, run, settings) as own:
        horizon = horizon_of(own, future, settings)
        made = predict(
            own._model, data, future=future, horizon=horizon, interval=interval, keep_readings=keep_readings
        )
    if out is not None:
        write_prediction(made, out)
    return as_frame(made.table(), data, made.dataset)


def horizon_of(run: Run, future: Any, settings: dict[str, Any]) -> int:
    """Where none was asked for, it ends with a short future."""
    model = run._model
    if future is None or not model.problem.given or settings.get("horizon") or settings.get("config"):
        return model.problem.horizon
    bounds = model.read(future, {}, model.problem.given).series_bounds()
    return min(model.problem.horizon, int((bounds[1:] - bounds[:-1]).max()))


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
