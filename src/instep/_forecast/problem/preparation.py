"""Read the data, state the problem, cut the folds, and settle what the user left open. No torch is needed."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from instep._base.errors import InputError, listing
from instep._base.spelling import setting
from instep._data import Dataset, Layout, ReadOptions, read
from instep._data.names import require_names
from instep._data.shares.agreement import read_share
from instep._data.shares.division import Division, divide
from instep._data.shares.whole import Whole
from instep._forecast.config.settings import Settings
from instep._forecast.config.trust import check_trusted
from instep._forecast.problem.folds import DEFAULT_PARTS, Folds, Origins, fitted_counts
from instep._forecast.problem.inputs import Encoding, check_roles
from instep._forecast.problem.members import members_of, window_sizes
from instep._forecast.problem.padding import Padding
from instep._forecast.problem.problem import Member, Problem, targets_of
from instep._forecast.problem.sample import Population, is_many, may_sample, sampled_from
from instep._forecast.problem.scaling import FIXED, Scaling, series_moments
from instep._forecast.problem.seasons import find_seasons
from instep._models.catalog import BLENDS, auto_run_length, entry
from instep._models.transform import ROLES
from instep._ranks.world import init
from instep._runs.result import Data, Result, read_result

logger = logging.getLogger(__name__)

_LEARNING_RATES = {"adam": 3e-3, "adagrad": 0.02, "sgd": 0.1}
_EPOCHS = 20
DRAWN_BATCH = 128


@dataclass(frozen=True)
class Prepared:
    settings: Settings  # with nothing left to choose
    dataset: Dataset  # the targets, then the inputs. Of very many series, it is a sample
    problem: Problem
    members: list[Member]
    folds: Folds
    padding: Padding
    fingerprint: str
    population: Population | None
    seconds: float = 0

    @property
    def targets(self) -> Dataset:
        return targets_of(self.dataset, len(self.problem.targets))

    @property
    def learnt(self) -> str:
        """The part that the stored fit learns."""
        return "all" if self.settings.refit or self.settings.start_from else "train"

    def origins(self, part: str) -> Origins:
        problem = self.problem
        return self.folds.origins(
            part, self.padding, problem.lookback, problem.horizon, self.members[0].masked
        )

    def description(self) -> Data:
        dataset, population = self.dataset, self.population
        described: Data = {
            "kind": dataset.kind,
            "series": len(dataset.series),
            "rows": len(dataset.values),
            "columns": self.problem.targets,
            "step_seconds": dataset.step_seconds,
            "windows": {part: len(self.origins(part)) for part in ("train", "val", "test")},
            "fingerprint": self.fingerprint,
        }
        if population:
            described["sample"], described["windows"]["train"] = len(dataset.series), population.windows
            described["series"], described["rows"] = population.whole.series, population.rows
        return described

    def announcement(self, folder: Path) -> str:
        windows = self.description()["windows"]
        return (
            f"Training {self.settings.model} on {windows['train']:,} windows of "
            f"{len(self.problem.targets):,} column{'s' * (len(self.problem.targets) > 1)} "
            f"({windows['val']:,} to validate, {windows['test']:,} to test), in {folder}"
        )

    def check_same_as(self, earlier: Result) -> None:
        now: Any = self.description() | {"lookback": self.problem.lookback, "horizon": self.problem.horizon}
        then: Any = earlier["data"] | earlier["problem"]
        differences = [
            f"it had {then.get(key)} {key if key in ('series', 'rows') else 'rows of ' + key} and now has "
            f"{now[key]}"
            for key in ("series", "rows", "lookback", "horizon")
            if now[key] != then.get(key)
        ]
        if now["columns"] != then.get("columns"):
            differences.append(
                f"its columns were {listing(then['columns'])} and are {listing(now['columns'])}"
            )
        if differences or now["fingerprint"] != then.get("fingerprint"):
            raise InputError(
                f"{self.settings.out} cannot be resumed with other data: "
                f"{'; '.join(differences) or 'its shape is the same, but values or the graph differ'}. "
                f"Give the data that it trained on, or start a new run with another {setting('out')}."
            )


def prepare(data: Any, settings: Settings, ranks: int) -> Prepared:
    started = perf_counter()
    if data is None:
        raise InputError(
            f"no data was named. Give files or folders, or `data` in a {setting('config')} file."
        )
    parent = read_result(Path(settings.start_from)) if settings.start_from else None
    dataset, roles = read_with_roles(data, settings, parent)
    dataset, whole = sampled_from(dataset, settings)
    targets = targets_of(dataset, len(roles["target"]))
    settings = _with_split_and_scaling(settings, dataset)
    folds = cut(targets, settings)
    if parent:
        problem, members = Problem.from_result(parent), [Member(**own) for own in parent["model"]["members"]]
        _check_history(dataset, parent["data"]["rows"] if not whole else 0)
        for member in members:
            named = member.name == settings.model
            check_trusted(Path(settings.start_from or ""), member.name, named or settings.trust_code)
    else:
        problem, members = _state(dataset, roles, folds, settings)
    padding = padding_for(dataset, problem, members)
    population = _population(whole, settings, problem, members) if whole else None
    fingerprint = (whole or dataset).fingerprint()
    prepared = Prepared(settings, dataset, problem, members, folds, padding, fingerprint, population)
    _check_windows(prepared)
    return replace(prepared, settings=_settled(prepared, ranks), seconds=perf_counter() - started)


def _check_history(dataset: Dataset, rows_before: int) -> None:
    """An update solves its closed forms afresh, so the new rows alone would replace what they have learnt."""
    if 2 * len(dataset.values) < rows_before:
        raise InputError(
            f"{dataset.source} has {len(dataset.values):,} rows, and the run learnt from {rows_before:,}. "
            "An update needs the history with the new rows in it. To learn from these alone, train afresh."
        )


def _population(whole: Whole, settings: Settings, problem: Problem, members: list[Member]) -> Population:
    folds = cut(targets_of(whole.own, len(problem.targets)), settings)
    padding = padding_for(whole.own, problem, members)
    windows = len(folds.origins("train", padding, problem.lookback, problem.horizon, members[0].masked))
    return Population(
        whole, folds, padding, whole.total(len(whole.own.values), "rows"), whole.total(windows, "windows")
    )


def divided(data: Any, settings: Settings) -> Division | None:
    """How the ranks share out the data, if they can.

    A rank then computes the windows that it holds. Exact sums and a user's own module need fixed slices.
    """
    if settings.exact or ":" in settings.model or not may_sample(settings):
        return None
    parent = read_result(Path(settings.start_from)) if settings.start_from else None
    return divide(data, _options(settings, parent), is_many)


def read_for_training(data: Any, settings: Settings, parent: Result | None = None) -> Dataset:
    options = _options(settings, parent)
    return read_share(data, options, init()) if isinstance(data, Division) else read(data, options)


def _options(settings: Settings, parent: Result | None) -> ReadOptions:
    roles, reading = settings.roles, settings.reading
    check_roles(roles)
    if roles["target"] and reading.columns:
        raise InputError(
            f"{setting('target')} and {setting('columns')} both say what to forecast. Give one of them."
        )
    inputs = tuple(name for role in ROLES for name in roles[role])
    if inputs and settings.repeat_columns > 1:
        raise InputError(
            f"{setting('repeat_columns')} widens a job that has no inputs. Leave it out, or them."
        )
    wanted = roles["target"] or tuple(name for name in reading.columns or () if name not in inputs)
    options = replace(reading, columns=wanted or None, inputs=inputs or None)
    return options.under(Layout.from_json(parent["layout"])) if parent and parent["layout"] else options


def shaped(dataset: Dataset, settings: Settings) -> Dataset:
    rows = {"last_rows" if dataset.kind == "grid" else "first_rows": settings.series_rows}
    return dataset.reshaped(repeat_columns=settings.repeat_columns, **rows)


def cut(targets: Dataset, settings: Settings) -> Folds:
    return Folds.cut(targets, settings.split, settings.split_by, settings.window_shift, settings.leave_last)


def padding_for(dataset: Dataset, problem: Problem, members: list[Member]) -> Padding:
    return (
        Padding.of(dataset, problem.lookback, problem.horizon) if members[0].masked else Padding.of(dataset)
    )


def auto_batch_size(windows: int) -> int:
    """The largest power of two, from 32 to 1,024, that still gives an epoch 12 steps or more."""
    return min(1024, max(32, 1 << max(0, (windows // 12).bit_length() - 1)))


def read_with_roles(
    data: Any, settings: Settings, parent: Result | None
) -> tuple[Dataset, dict[str, list[str]]]:
    """The data with its targets first, and each role's columns as the data spells them."""
    dataset = shaped(
        data if isinstance(data, Dataset) else read_for_training(data, settings, parent), settings
    )
    roles = {
        role: require_names(
            dataset.expand(settings.roles[role]), dataset.columns, f"for {setting(role)}", dataset.source
        )
        for role in ROLES
    }
    inputs = [name for role in ROLES for name in roles[role]]
    roles["target"] = (
        parent["problem"]["targets"] if parent else [n for n in dataset.columns if n not in inputs]
    )
    if not roles["target"]:
        raise InputError(
            f"every signal of {dataset.source} is an input, so none is left to forecast. "
            f"Name a {setting('target')}."
        )
    return dataset.with_columns([*roles["target"], *inputs]), roles


def _with_split_and_scaling(settings: Settings, dataset: Dataset) -> Settings:
    if settings.split is None and settings.series_counts and settings.split_by != "time":
        counts = fitted_counts(settings.series_counts, len(dataset.series), dataset.source)
        settings = replace(settings, split=counts, split_by="series")
    # Scenarios and months are of one system. Other series may be of any sizes.
    unlike = len(dataset.series) > 1 and dataset.kind not in ("grid", "climate")
    return replace(settings, scaling=settings.scaling or ("window" if unlike else "standard"))


def _state(
    dataset: Dataset, roles: dict[str, list[str]], folds: Folds, settings: Settings
) -> tuple[Problem, list[Member]]:
    """From the training rows alone, so that no later row changes a forecast that is scored."""
    targets, ranges = targets_of(dataset, len(roles["target"])), folds.ranges("train")
    rows, dated = ranges[:, 1] - ranges[:, 0], dataset.calendar.has_dates
    if not rows.any():
        raise InputError(
            f"{setting('split')} gives no training window from {dataset.source}. Raise its first number."
        )
    if settings.holidays and not dated:
        raise InputError(
            f"{setting('holidays')} needs dates, and {dataset.source} has none. "
            f"Name its {setting('time_column')}."
        )
    if settings.holidays and dataset.calendar.zone == "UTC":
        logger.warning(
            "The times are in UTC, so holidays begin at its midnight. For local days, give %s.",
            setting("timezone"),
        )
    seasons = find_seasons(targets, ranges)
    future = int((dataset.series_bounds()[1:] - folds.ends - settings.leave_last).min()) + dataset.empty_tail
    lookback, horizon = window_sizes(
        settings, dataset, rows, seasons, future if roles["known"] or dataset.empty_tail else 0
    )
    members = members_of(settings, targets, rows, lookback, horizon, seasons)
    standard = Scaling.fit(targets, ranges)
    scaling = Scaling.fixed(targets, settings.scaling) if settings.scaling in FIXED else standard
    quiet = np.ones(len(targets.columns))
    if len(dataset.series) > 1 and any(member.scaling == "window" for member in members):
        quiet = (
            np.quantile(series_moments(targets, ranges)[rows > 0, 1], 0.1, axis=0, method="lower")
            / scaling.scale
        )
    encodings: dict[str, Any] = {role: Encoding.fit(dataset, roles[role], ranges) for role in ROLES}
    problem = Problem(
        *(roles["target"], max(member.lookback for member in members), horizon, scaling, standard.scale),
        adjacency=dataset.adjacency,
        quantiles=settings.quantiles or (),
        seasons=seasons,
        step_days=dataset.step_seconds / 86400 if dated and dataset.step_seconds else None,
        quiet=tuple((0.1 * quiet).tolist()),
        **encodings,
    )
    return problem.with_holidays(settings.holidays), members


def _check_windows(prepared: Prepared) -> None:
    dataset, problem, folds = prepared.dataset, prepared.problem, prepared.folds
    windows, size = prepared.description()["windows"], problem.lookback + problem.horizon
    lookback, horizon = setting("lookback", problem.lookback), setting("horizon", problem.horizon)
    wanted = f"one window of {size} rows ({lookback} and {horizon})"
    lower = f"Lower {setting('lookback')} or {setting('horizon')}"
    if prepared.members[0].masked:
        return
    segments = dataset.segments
    sizes = np.minimum(segments.stop, folds.ends[segments.series]) - segments.start
    if sizes.max() < size:
        gaps = len(segments) > len(dataset.series)
        bridge = f"raise {setting('max_gap')}, " * gaps
        raise InputError(
            f"{dataset.source} is shorter than {wanted}: its longest "
            f"{'stretch between gaps' if gaps else 'series'} has {max(sizes.max(), 0)} rows. "
            f"{lower}, {bridge}or use {setting('model', 'auto')}."
        )
    rows = np.diff(folds.edges).max(axis=0)
    if not windows["train"]:
        counted = folds.by == "time" and all(
            isinstance(part, int) for part in prepared.settings.split or [0.7]
        )
        hint = f"; whole numbers count rows unless {setting('split_by')} is series" * counted
        raise InputError(
            f"The training part of {dataset.source} is shorter than {wanted}: "
            f"it has at most {rows[0]} rows a series. {lower}, or change {setting('split')}{hint}."
        )
    for name, part, most in zip(("validation", "test"), ("val", "test"), rows[1:], strict=True):
        if most and not windows[part]:
            remedy = f"Change {setting('split')} or {setting('horizon')}."
            logger.warning("The %s part is too short for a window. %s", name, remedy)
    if short := len(dataset.series) - len(np.unique(segments.series[sizes >= size])):
        logger.warning(
            "%d of %d series are shorter than %s, and give none.", short, len(dataset.series), wanted
        )


def _settled(prepared: Prepared, ranks: int) -> Settings:
    settings, problem, members = prepared.settings, prepared.problem, prepared.members
    windows = prepared.description()["windows"]["train"]
    drawn = any(entry(member.name).any_series for member in members)
    batch_size = settings.batch_size or (settings.rank_batch_size or 0) * ranks
    batch_size = batch_size or (DRAWN_BATCH if drawn else auto_batch_size(windows))
    shares_rows = members[-1].scaling == "column" and not problem.inputs
    run_length = auto_run_length(members[-1].name, len(problem.targets), batch_size) if shares_rows else 1
    return replace(
        settings,
        ranks=ranks,
        lookback=members[0].lookback,
        horizon=problem.horizon,
        batch_size=batch_size,
        epochs=settings.epochs or (_drawn_epochs(windows * len(problem.targets)) if drawn else _EPOCHS),
        run_length=settings.run_length or run_length,
        lr=settings.lr or _LEARNING_RATES[settings.optimizer],
        refit=settings.model in BLENDS if settings.refit is None else settings.refit,
        split=settings.split or DEFAULT_PARTS,
        split_by=prepared.folds.by,
    )


def _drawn_epochs(windows: int) -> int:
    """More data bears more steps, but far from in proportion."""
    return int(np.clip(round(0.35 * windows**0.29), 2, 10))
