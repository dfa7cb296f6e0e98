"""From origin to origin: train, forecast and score. One process does it, or each rank for its own series."""

import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError
from instep._base.logs import withheld
from instep._data.shares.agreement import refilled
from instep._data.shares.division import Division
from instep._data.shares.whole import Whole
from instep._forecast.backtest.origins import Origin, default_horizon, origins_of
from instep._forecast.config.request import Request
from instep._forecast.fit import job as training
from instep._forecast.problem.members import in_rows
from instep._forecast.problem.preparation import read_with_roles
from instep._forecast.problem.problem import targets_of
from instep._forecast.run import train
from instep._forecast.serve.rewinding import rewound
from instep._ranks.world import init, placement

logger = logging.getLogger(__name__)

_ALREADY_APPLIED = ("series_rows", "repeat_columns", "out")
_OF_A_LAUNCHER = ("ranks", "max_restarts", "min_ranks")
_KEPT_BY_AN_UPDATE = ("ranks", "threads", "backend", "device", "stall_timeout", "max_restarts")


@dataclass(frozen=True)
class Route:
    whole: Whole  # with its targets first
    origins: list[Origin]
    given: dict[str, Any]  # the settings to train with


@dataclass(frozen=True)
class Walked:
    config: dict[str, Any]  # of the first origin's run
    step_seconds: float | None
    scores: Any
    by_origin: list[dict[str, Any]]
    shown: dict[str, Any]  # what the report draws
    alike: dict[str, str]  # the origin's column, and the time's
    table: pa.Table
    places: np.ndarray  # by which its rows sort among those of all ranks


def route_of(request: Request, folds: int, step: int | str | None) -> Route:
    settings = request.settings
    dataset, roles = read_with_roles(request.data, settings, None)
    targets, whole = targets_of(dataset, len(roles["target"])), Whole.of(dataset)
    horizon = in_rows(settings.horizon or default_horizon(targets, whole, folds), "horizon", dataset)
    origins = origins_of(targets, whole, folds, horizon, in_rows(step or horizon, "step", dataset))
    given = {name: value for name, value in request.given.items() if name not in _ALREADY_APPLIED}
    return Route(whole, origins, {"refit": True} | given | {"model": settings.model, "horizon": horizon})


def walk(route: Route, scratch: Path, *, afresh: bool, keep_readings: bool) -> Walked:
    from instep._forecast.backtest.ledger import Ledger  # torch loads once the data has proved usable

    whole, origins, given, rank = route.whole, route.origins, route.given, placement().rank

    def trained(number: int, earlier: Any) -> Any:
        origin, out = origins[number], scratch / f"runs/origin-{number + 1}"
        logger.info("[%d/%d] Learning from the rows up to %s", number + 1, len(origins), origin.label)
        past = rewound(whole.own, origin.stops)
        past = refilled(past, whole.world) if whole.world else past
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

    if rank == 0:
        shutil.rmtree(scratch / "runs", ignore_errors=True)  # those of an attempt before a restart
    first = run = trained(0, None)
    ledger = Ledger(whole, origins, first._model, scratch / f"table-{rank}")
    for number, origin in enumerate(origins):
        if number:
            earlier, run = run, trained(number, run)
            if rank == 0:
                shutil.rmtree(earlier.folder)
        ledger.add(origin, run._model, keep_readings=keep_readings)
    scores, shown = ledger.close()
    return Walked(
        *(first.result["config"], whole.own.step_seconds, scores, ledger.by_origin, shown, ledger.alike),
        *(ledger.table(), ledger.places()),
    )


def walk_in_shares(
    request: Request, division: Division, folds: int, step: int | str | None, scratch: Path, **how: bool
) -> Walked:
    """On ranks that this starts. `request.data` is the files."""
    with training.own_ranks(request.settings) as ranks:
        given = {name: value for name, value in request.given.items() if name not in _OF_A_LAUNCHER}
        job = Request(request.data, given), division, folds, step, scratch, how
        each: list[Walked] = [own for own in ranks.run(_walk_a_share, *job, folder=scratch) if own]
    tables = [
        pa.ipc.open_file(pa.memory_map(_table_file(scratch, rank))).read_all() for rank in range(len(each))
    ]
    order = np.concatenate([own.places for own in each]).argsort(kind="stable")
    return replace(each[0], table=pa.concat_tables(tables, promote_options="permissive").take(order))


def _walk_a_share(
    request: Request,
    division: Division,
    folds: int,
    step: int | str | None,
    scratch: Path,
    how: dict[str, bool],
) -> Walked | None:
    """Its table, which may be large, is left in a file."""
    world = init()
    route = route_of(replace(request, data=division), folds, step)
    if route.whole.total(sum(not origin.due.any() for origin in route.origins), "idle origins"):
        logger.warning("Every rank reads all of the data: a share has no series to forecast at some origin.")
        route = route_of(request, folds, step)
    walked = walk(route, scratch, **how)
    if world.rank and not route.whole.world:
        return None
    with pa.ipc.new_file(_table_file(scratch, world.rank), walked.table.schema) as file:
        file.write_table(walked.table)
    return replace(walked, table=walked.table.schema.empty_table())


def _table_file(scratch: Path, rank: int) -> str:
    return str(scratch / f"forecasts-{rank}.arrow")
