"""`instep.backtest`: train at past origins, forecast from each, and score the forecasts."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from instep._base.errors import InputError
from instep._base.files import to_json, write_json
from instep._base.spelling import setting
from instep._base.urls import without_secrets
from instep._forecast.config.forms import span
from instep._forecast.config.request import Request, as_paths
from instep._ranks.world import placement
from instep._report.backtest import backtest_page, describe, trial_of
from instep._report.notebook import card
from instep._report.verdict import verdict
from instep._runs import claim, names
from instep._runs.result import Scores

FORMAT = 1
RECORD, TABLE = "backtest.json", "forecasts.csv"
MOST_FOLDS = 1000


@dataclass(frozen=True, repr=False)
class Backtest:
    """What `instep.backtest` returns.

    Attributes:
        forecasts: A frame of the kind that was passed in, or else pandas. It has the series and time
            columns, `origin` (the last time that the forecast knew), and for each target `NAME_truth`, the
            forecast `NAME`, and `NAME_q0.1` and so on.
        result: What `backtest.json` holds.
        folder: Where its files are, if `out` was given.
    """

    forecasts: Any
    result: dict[str, Any]
    folder: Path | None

    @property
    def scores(self) -> Scores:
        """Over all origins, in the shape of a run's `result["test"]`."""
        return self.result["scores"]

    def __repr__(self) -> str:
        return f"<{describe(self.result)}>"

    def _repr_html_(self) -> str:
        trial, lines = trial_of(self.result), [f"Report: {self.folder / names.REPORT}"] if self.folder else []
        return card(describe(self.result), trial, verdict(trial), lines)


def backtest(
    data: Any = None,
    *,
    folds: int = 5,
    step: int | str | None = None,
    afresh: bool = False,
    keep_readings: bool = False,
    out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Backtest:
    """Forecast from past origins, each from its own past alone and with the true known inputs.

    Args:
        data: Paths, or a frame or array. A frame may be Spark's or Dask's.
        folds: How many origins. The last lies one horizon before the data's end.
        step: Rows from one origin to the next, or a span such as "7d". The default is the horizon.
        afresh: Train from the start at each origin. Otherwise the first origin's run is updated.
        keep_readings: Believe even a reading that lies far outside its own forecast.
        out: A folder for the table, the scores and the report. Otherwise nothing is written.
        config: A TOML file of settings. `settings` win over it.
        **settings: Those of `instep.train`, such as `horizon`, `known` and `quantiles`.
    """
    from instep._data import as_frame, write_table
    from instep._data.spilling import on_disk
    from instep._forecast.backtest.walk import route_of, walk, walk_in_shares
    from instep._forecast.problem.preparation import divided

    request = Request.gather(data, config, settings)
    _check(request, folds, out)
    try:
        step = None if step is None else span(step)
    except ValueError as wanted:
        raise InputError(f"{setting('step')} is {step!r}. {wanted}") from None
    how = {"afresh": afresh, "keep_readings": keep_readings}
    with ExitStack() as stack:
        held = replace(request, data=stack.enter_context(on_disk(request.data, out)))
        if (request.settings.ranks or 1) > 1 and (division := divided(held.data, request.settings)):
            walked = walk_in_shares(held, division, folds, step, stack.enter_context(_workplace(out)), **how)
        else:
            walked = walk(route_of(held, folds, step), stack.enter_context(_workplace(out)), **how)
        paths = [*map(without_secrets, as_paths(request.data) or ())] or None
        record = {
            "format": FORMAT,
            "generator": "instep",
            "config": walked.config | {"data": paths, "out": out and os.fspath(out)},
            "afresh": afresh,
            "step_seconds": walked.step_seconds,
            "scores": walked.scores,
            "origins": walked.by_origin,
        }
        record, shown = json.loads(to_json([record, walked.shown], indent=None))  # NaN becomes None
        table, folder = walked.table, None if out is None else Path(out)
        if folder:
            write_table(table, folder / TABLE)
            backtest_page(folder.resolve().name, record, shown).write(folder / names.REPORT)
            write_json(folder / RECORD, record)
    return Backtest(as_frame(table, request.data, alike=walked.alike), record, folder)


def _check(request: Request, folds: int, out: str | os.PathLike[str] | None) -> None:
    if isinstance(folds, bool) or not isinstance(folds, int) or not 1 <= folds <= MOST_FOLDS:
        raise InputError(
            f"{setting('folds')} is {folds!r}. It must be a whole number from 1 to {MOST_FOLDS:,}."
        )
    if request.data is None:
        raise InputError(
            f"no data was named. Give files or folders, or `data` in a {setting('config')} file."
        )
    if placement().size > 1:
        raise InputError(
            f"a backtest starts its own ranks. Run it without a launcher, and give {setting('ranks')}."
        )
    for name in {"resume", "start_from", "leave_last"} & {k for k, value in request.given.items() if value}:
        raise InputError(
            f"a backtest learns from each origin's own past, so it takes no {name}. Leave it out."
        )
    if out is not None and Path(out).suffix.lower() in (".csv", ".tsv", ".parquet", ".html", ".json"):
        raise InputError(f"{setting('out', out)} names a file, and a backtest writes three. Give a folder.")
    if out is not None and (Path(out) / RECORD).exists():
        raise InputError(f"{out} already holds a backtest, which is kept. Choose another {setting('out')}.")


@contextmanager
def _workplace(out: str | os.PathLike[str] | None) -> Iterator[Path]:
    if out is None:
        with TemporaryDirectory(prefix="instep-") as scratch:
            yield Path(scratch)
    else:
        with claim(out, writes=[RECORD, TABLE, names.REPORT]) as held:
            yield held.scratch
