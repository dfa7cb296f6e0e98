"""Which models a job fits, and the sizes that the user left to the data. Ranks play no part."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from instep._base.errors import InputError, suggest
from instep._base.spelling import setting
from instep._data.calendars.spellings import MONTH_SECONDS, parse_period
from instep._data.dataset import Dataset
from instep._forecast.config.forms import MOST_ROWS
from instep._forecast.config.settings import Settings
from instep._forecast.problem.problem import Member
from instep._models.catalog import BLENDS, MODELS, entry

logger = logging.getLogger(__name__)

HORIZON, LOOKBACK = 30, 60
OWN_LEVELS = (0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975)
_MOST_DMD_COLUMNS = 512
_PRETRAINED_ROWS = 2048


def model_names(settings: Settings) -> list[str]:
    if settings.model not in BLENDS:
        return [settings.model]
    given = (settings.model_options or {}).get("members", BLENDS[settings.model])
    names = given.split(",") if isinstance(given, str) else list(given)
    for name in names or [""]:
        if name not in MODELS:
            raise InputError(f"a blend has no member {name!r}. {suggest(str(name), MODELS)}")
    return list(dict.fromkeys(names))


def takes_any_series(settings: Settings) -> bool:
    return any(entry(name).any_series for name in model_names(settings))


def in_rows(span: int | str, name: str, dataset: Dataset) -> int:
    if isinstance(span, int):
        return span
    seconds, months = parse_period(span)
    seconds, calendar, step = seconds or months * MONTH_SECONDS, dataset.calendar, dataset.step_seconds
    if not step:
        raise InputError(
            f"{setting(name, span)} is a span of time, and {dataset.source} has no times. Give rows."
        )
    rows = seconds / step
    if (
        calendar.has_dates and 1 < rows <= MOST_ROWS and calendar.unit != "fixed"
    ):  # weekends and nights are skipped
        ahead = calendar.advance(dataset.first_times[:1], np.array([0, 10_080]))
        rows = seconds / (float(ahead[1] - ahead[0]) / 1e6 / 10_080)
    if not 0.9 <= rows <= MOST_ROWS:
        raise InputError(
            f"{setting(name, span)} is {rows:.3g} rows of {dataset.source}, "
            f"which has one every {calendar.describe()}. "
            f"It must be from 1 to {MOST_ROWS:,} rows."
        )
    return round(rows)


def window_sizes(
    settings: Settings, dataset: Dataset, rows: np.ndarray, seasons: tuple[int, ...], future: int
) -> tuple[int, int]:
    """The lookback and the horizon. `rows` are each series' training rows; `future` rows await a forecast."""
    rows = rows[rows > 0] if rows.any() else np.ones(1, np.int64)
    usual, longest = int(np.median(rows)), int(rows.max())
    if settings.horizon or future:
        horizon = in_rows(settings.horizon or future, "horizon", dataset)
    elif (horizon := HORIZON if longest >= LOOKBACK + HORIZON else max(1, longest // 4)) < HORIZON:
        logger.warning("With %d rows to train on, the horizon is %d and not %d.", longest, horizon, HORIZON)
    if settings.lookback:
        return in_rows(settings.lookback, "lookback", dataset), horizon
    if takes_any_series(settings):
        return max(2, min(_wanted_lookback(horizon, seasons), int(1.5 * longest))), horizon
    if usual < LOOKBACK + horizon:
        lookback = max(min(3, longest - horizon), (usual - horizon) // 2, 1)
        logger.warning("With %d rows to train on, the lookback is %d and not %d.", usual, lookback, LOOKBACK)
        return lookback, horizon
    return LOOKBACK, horizon


def _wanted_lookback(horizon: int, seasons: tuple[int, ...]) -> int:
    if len(seasons) == 2:
        short, long = seasons
        return max(long + 4 * short if long > 20 * short else 2 * long + short, min(2 * horizon, 1024))
    season = seasons[0] if seasons else 1
    return max(min(8 * season, max(3 * season, 192)), min(3 * horizon, 1024), 40)


def members_of(
    settings: Settings,
    dataset: Dataset,
    rows: np.ndarray,
    lookback: int,
    horizon: int,
    seasons: tuple[int, ...],
) -> list[Member]:
    """`rows` are each series' training rows."""
    names, options = model_names(settings), dict(settings.model_options or {})
    blended, masked = settings.model in BLENDS, takes_any_series(settings)
    chosen = options.pop("members", None) if blended else None
    options.pop("choose" if blended else "", None)
    if not blended and settings.model not in MODELS:
        understood = list(options)
    else:
        understood = [option for name in names for option in MODELS[name].options]
    for option in options.keys() - {"features", *understood}:
        raise InputError(
            f"{settings.model} has no option {option!r}. {suggest(option, understood or ['none'])}"
        )
    options = {"features": dataset.features, **options}
    days = float(rows.max()) * (dataset.step_seconds or 0) / 86400
    scaling = settings.scaling if settings.scaling in ("series", "window") else "column"
    members = []
    for name in names:
        model = entry(name)
        member = Member(
            name,
            lookback,
            settings.anchor,
            options,
            scaling,
            masked=masked,
            inputs=not blended or (model.inputs and (name != "linear" or "harmonic" not in names)),
        )
        if "calendar" in model.options:
            member = replace(member, options=options | {"days": days})
        if model.pretrained:
            seen = (
                min(_PRETRAINED_ROWS, 2 * int(rows.max())) if blended or not settings.lookback else lookback
            )
            member = replace(
                member,
                lookback=max(seen, lookback),
                options=options | {"pretrained": _place(settings.pretrained)},
            )
        if name == "harmonic":  # it returns to the calendar's level, so it needs no anchor and few rows
            short = min(lookback, max(2, min(2 * (seasons[0] if seasons else 6) + 2, int(rows.sum()) // 30)))
            member = replace(member, anchor=False, lookback=short if blended else lookback)
        if model.any_series:
            own = {"anchor": False, "scaling": "window", "quantiles": OWN_LEVELS, "loss": "pinball"}
            member = replace(member, **own)  # type: ignore[arg-type]
        elif masked and model.solver and not chosen:
            member = replace(
                member, lookback=min(member.lookback, max(2, int(np.median(rows[rows > 0])) // 3))
            )
            windows = int(np.maximum(rows - member.lookback - horizon + 1, 0).sum())
            if windows * len(dataset.columns) < 8 * member.lookback or not _suits(name, dataset, scaling):
                continue
        elif not model.solver or (model.quantiles and not blended):
            member = _with_output(member, settings)
        members.append(member)
    return members


def _suits(name: str, dataset: Dataset, scaling: str) -> bool:
    """Two models take the columns for one system, and so need them in one scale."""
    system = {"dmd": 1 < len(dataset.columns) <= _MOST_DMD_COLUMNS, "graph": dataset.adjacency is not None}
    return name not in system or (system[name] and scaling == "column")


def _place(name: str | None) -> str | None:
    return str(Path(name).absolute()) if name and Path(name).exists() else name


def _with_output(member: Member, settings: Settings) -> Member:
    """A network that can learn the quantiles does. Any other gets them from its errors on validation."""
    able = entry(member.name).quantiles
    if settings.quantiles and ":" in member.name:
        from instep._models.factory import gives_quantiles

        able = gives_quantiles(member.name)
    levels = {round(level, 9) for asked in settings.quantiles or () for level in (asked, 1 - asked, 0.5)}
    if able and len(levels) > 1 and settings.loss != "squared" and settings.framework == "torch":
        return replace(member, quantiles=tuple(sorted(levels)), loss=settings.loss or "pinball")
    return replace(member, loss=settings.loss or "squared")
