"""Past, known and static inputs as the numbers that a model reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._data.dataset import Dataset
from instep._forecast.problem.scaling import sampled

MOST_CATEGORIES = 64  # of one column; rarer ones count as never seen
HOLIDAY = "holidays"


@dataclass(frozen=True)
class Encoding:
    """A number is standardised. A category is a flag less its share, so an unknown one is all zeros.

    The other lists have an entry for each number that comes out.
    """

    columns: list[str] = field(default_factory=list)
    source: list[int] = field(default_factory=list)  # its place in `columns`
    code: list[int] = field(default_factory=list)  # its category, or -1 for a number
    mean: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)

    @classmethod
    def fit(cls, dataset: Dataset, columns: Sequence[str], ranges: np.ndarray) -> "Encoding":
        if not columns:
            return cls()
        own = dataset.with_columns(columns)
        learnt, whole = sampled(own, ranges), sampled(own, np.array([[0, len(own.values)]]))
        entries = []
        for place, name in enumerate(columns):
            values = next(
                (v[~np.isnan(v)] for v in (learnt[:, place], whole[:, place]) if np.isfinite(v).any()), None
            )
            if values is None:
                raise InputError(f"{dataset.source} has no values in the input {name!r}. Leave it out.")
            if name in dataset.layout.categories:
                codes, counts = np.unique(whole[whole[:, place] >= 0, place].astype(int), return_counts=True)
                for code in sorted(codes[np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]].tolist()):
                    entries.append((place, code, float(np.mean(values == code)), 1.0))
            else:
                spread = 1.0 if np.isin(values, (0, 1)).all() else values.std() or abs(values.mean()) or 1.0
                entries.append((place, -1, float(values.mean()), float(spread)))
        return cls(list(columns), *map(list, zip(*entries, strict=True)))

    @property
    def width(self) -> int:
        return len(self.source)

    def with_flag(self, name: str) -> "Encoding":
        added: tuple[Any, ...] = (name, len(self.columns), -1, 0.0, 1.0)
        return Encoding(*([*own, new] for own, new in zip(vars(self).values(), added, strict=True)))

    def __call__(self, values: Any, array: Any = np.array) -> Any:
        """From (..., columns) to (..., width). With `array` to make its tensors, it also serves torch."""
        if not self.width:
            return values
        picked, code = values[..., self.source], array(self.code)
        is_number = array([float(code < 0) for code in self.code])
        flags = (picked == code) * (1 - is_number)
        is_known = is_number + (picked >= 0) * (1 - is_number)
        return (picked * is_number + flags - array(self.mean)) / array(self.scale) * is_known

    def undo(self, encoded: np.ndarray) -> np.ndarray:
        values, restored = (
            np.full((*encoded.shape[:-1], len(self.columns)), -1.0),
            encoded * self.scale + self.mean,
        )
        for place, (source, code) in enumerate(zip(self.source, self.code, strict=True)):
            own = restored[..., place]
            values[..., source] = own if code < 0 else np.where(own > 1 - 1e-4, code, values[..., source])
        return values


def check_roles(roles: Mapping[str, Sequence[str]]) -> None:
    from instep._data.names import plain

    seen: dict[str, str] = {}
    for role, names in roles.items():
        for name in names:
            if plain(name) in seen:
                twice = (
                    f"twice in {setting(role)}"
                    if seen[plain(name)] == role
                    else f"in {setting(seen[plain(name)])} and {setting(role)}"
                )
                raise InputError(f"the column {name!r} is {twice}. A column has one role: choose it.")
            seen[plain(name)] = role


def static_values(dataset: Dataset, columns: Sequence[str]) -> np.ndarray:
    """(series, columns). A fact that changes within a series is no static one."""
    if not columns:
        return np.zeros((len(dataset.series), 0))
    return dataset.by_series(partial(_static_values, columns=columns))


def _static_values(dataset: Dataset, columns: Sequence[str]) -> np.ndarray:
    places = [dataset.columns.index(name) for name in columns]
    values, bounds = dataset.values[:, places], dataset.series_bounds()
    for row, place in np.argwhere(values != values[bounds[:-1]].repeat(np.diff(bounds), axis=0))[:1].tolist():
        raise InputError(
            f"{dataset.source}: the static input {columns[place]!r} changes {at(dataset, row)}. "
            f"Give it as {setting('known')} or {setting('past')}, or correct it."
        )
    return values[bounds[:-1]]


def at(dataset: Dataset, row: int, later: int = 0) -> str:
    """Words for the series and time of a row, or of a time `later` rows after it."""
    series = dataset.series[dataset.series_of(row)]
    (time,) = dataset.calendar.labels(dataset.calendar.advance(dataset.times([row]), np.array([later])))
    return (
        f"in series {series!r} at {time}"
        if dataset.series_column or len(dataset.series) > 1
        else f"at {time}"
    )


def holiday_flags(code: str, days: np.ndarray) -> np.ndarray:
    """1 on the public holidays of a country or region, for days since 1970."""
    import holidays

    country, _, region = code.replace("_", "-").partition("-")
    dates = np.floor(days).astype(np.int64).astype("M8[D]")
    years = np.unique(dates.astype("M8[Y]")).astype(int) + 1970
    try:
        calendar = holidays.country_holidays(
            country.upper(), subdiv=region.upper() or None, years=years.tolist()
        )
    except NotImplementedError as error:
        raise InputError(
            f"{setting('holidays', code)}: {error}. Give an ISO 3166 code, such as US, DE or AU-VIC."
        ) from None
    return np.isin(dates, np.array(list(calendar), "M8[D]")).astype(np.float64)
