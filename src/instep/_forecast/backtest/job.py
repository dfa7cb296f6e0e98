"""`instep.backtest`: train at past origins, forecast from each, and score the forecasts."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from instep._base.errors import InputError
from instep._base.files import to_json, write_json
from instep._base.logs import withheld
from instep._base.urls import without_secrets
from instep._forecast.config.forms import span
from instep._forecast.config.request import Request, as_paths
from instep._forecast.fit import job as training
from instep._forecast.run import train
from instep._ranks.world import placement
from instep._report.backtest import backtest_page, describe, trial_of
from instep._report.notebook import card
from instep._report.verdict import verdict
from instep._runs import claim, names
from instep._runs.result import Scores

if TYPE_CHECKING:
    from instep._data import Dataset
    from instep._forecast.backtest.ledger import Ledger
    from instep._forecast.backtest.origins import Origin

logger = logging.getLogger(__name__)

FORMAT = 1
RECORD, TABLE = "backtest.json", "forecasts.csv"
MOST_FOLDS = 1000
_ALREADY_APPLIED = ("series_rows", "repeat_columns", "out")
_KEPT_BY_AN_UPDATE = ("ranks", "threads", "backend", "device", "stall_timeout", "max_restarts")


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
        data: Paths, or a frame or array.
        folds: How many origins. The last lies one horizon before the data's end.
        step: Rows from one origin to the next, or a span such as "7d". The default is the horizon.
        afresh: Train from the start at each origin. Otherwise the first origin's run is updated.
        keep_readings: Believe even a reading that lies far outside its own forecast.
        out: A folder for the table, the scores and the report. Otherwise nothing is written.
        config: A TOML file of settings. `settings` win over it.
        **settings: Those of `instep.train`, such as `horizon`, `known` and `quantiles`.
    """
    from instep._data import as_frame, write_table

    request = Request.gather(data, config, settings)
    _check(request, folds, out)
    dataset, origins, given = _plan(request, folds, step)
    with _workplace(out) as scratch:
        ledger, first = _walk(dataset, origins, given, scratch, afresh=afresh, keep_readings=keep_readings)
        paths = [*map(without_secrets, as_paths(request.data) or ())] or None
        record = {
            "format": FORMAT,
            "generator": "instep",
            "config": first["config"] | {"data": paths, "out": out and os.fspath(out)},
            "afresh": afresh,
            "step_seconds": dataset.step_seconds,
            "scores": ledger.scores(),
            "origins": ledger.by_origin,
        }
        record, shown = json.loads(to_json([record, ledger.shown()], indent=None))  # NaN becomes None
        table, folder = ledger.table(), None if out is None else Path(out)
        if folder:
            write_table(table, folder / TABLE)
            backtest_page(folder.resolve().name, record, shown).write(folder / names.REPORT)
            write_json(folder / RECORD, record)
    return Backtest(as_frame(table, request.data, alike=ledger.alike), record, folder)


def _check(request: Request, folds: int, out: str | os.PathLike[str] | None) -> None:
    if isinstance(folds, bool) or not isinstance(folds, int) or not 1 <= folds <= MOST_FOLDS:
        raise InputError(f"folds (--folds) is {folds!r}. It must be a whole number from 1 to {MOST_FOLDS:,}.")
    if request.data is None:
        raise InputError("no data was named. Give files or folders, or `data` in a --config file.")
    if placement().size > 1:
        raise InputError("a backtest starts its own ranks. Run it without a launcher, and give --ranks.")
    for name in {"resume", "start_from", "leave_last"} & {k for k, value in request.given.items() if value}:
        raise InputError(
            f"a backtest learns from each origin's own past, so it takes no {name}. Leave it out."
        )
    if out is not None and Path(out).suffix.lower() in (".csv", ".tsv", ".parquet", ".html", ".json"):
        raise InputError(f"--out {out} names a file, and a backtest writes three. Give a folder.")
    if out is not None and (Path(out) / RECORD).exists():
        raise InputError(f"{out} already holds a backtest, which is kept. Choose another --out.")


def _plan(
    request: Request, folds: int, step: int | str | None
) -> tuple["Dataset", list["Origin"], dict[str, Any]]:
    """The data with its targets first, its origins, and the settings to train with."""
    from instep._forecast.backtest.origins import default_horizon, origins_of
    from instep._forecast.problem.members import in_rows
    from instep._forecast.problem.preparation import read_with_roles
    from instep._forecast.problem.problem import targets_of

    settings = request.settings
    try:
        step = None if step is None else span(step)
    except ValueError as wanted:
        raise InputError(f"step (--step) is {step!r}. {wanted}") from None
    dataset, roles = read_with_roles(request.data, settings, None)
    targets = targets_of(dataset, len(roles["target"]))
    horizon = in_rows(settings.horizon or default_horizon(targets, folds), "horizon", dataset)
    origins = origins_of(targets, folds, horizon, in_rows(step or horizon, "step", dataset))
    given = {name: value for name, value in request.given.items() if name not in _ALREADY_APPLIED}
    return dataset, origins, {"refit": True} | given | {"model": settings.model, "horizon": horizon}


@contextmanager
def _workplace(out: str | os.PathLike[str] | None) -> Iterator[Path]:
    if out is None:
        with TemporaryDirectory(prefix="instep-") as scratch:
            yield Path(scratch)
    else:
        with claim(out, writes=[RECORD, TABLE, names.REPORT]) as held:
            yield held.scratch


def _walk(
    dataset: "Dataset",
    origins: list["Origin"],
    given: dict[str, Any],
    scratch: Path,
    *,
    afresh: bool,
    keep_readings: bool,
) -> tuple["Ledger", Any]:
    """Returns the first origin's result too."""
    from instep._forecast.backtest.ledger import Ledger
    from instep._forecast.serve.rewinding import rewound

    def trained(number: int, earlier: Any) -> Any:
        origin, out = origins[number], scratch / f"origin-{number + 1}"
        logger.info("[%d/%d] Learning from the rows up to %s", number + 1, len(origins), origin.label)
        past = rewound(dataset, origin.stops)
        try:
            with withheld(training.__name__):  # it would name the scratch folder
                if earlier is None or afresh:
                    return train(past, out=out, **given)
                return earlier.update(
                    past, out=out, **{k: given[k] for k in _KEPT_BY_AN_UPDATE if k in given}
                )
        except InputError as error:
            raise InputError(f"at the origin {origin.label}: {error}") from error
        except KeyboardInterrupt:
            raise KeyboardInterrupt("interrupted. A backtest keeps nothing until it ends.") from None

    first = run = trained(0, None)
    ledger = Ledger(dataset, origins, first._model, scratch / "table")
    for number, origin in enumerate(origins):
        if number:
            earlier, run = run, trained(number, run)
            shutil.rmtree(earlier.folder)
        ledger.add(origin, run._model, keep_readings=keep_readings)
    return ledger, first.result
