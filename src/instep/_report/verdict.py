"""Whether to trust a forecaster, in the words that the page, the terminal and a notebook share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from instep._base.spelling import setting
from instep._report.page import Tile, Tone
from instep._report.record import RunRecord, dig, figure
from instep._report.units import count, number, percent

_DAY = 86400
_SPANS = {60: "minute", 3600: "hour", _DAY: "day", 7 * _DAY: "week", 365 * _DAY: "year"}
_LEANING = 0.3  # of the mean absolute error: a bias that is worth a word
_SLACK = 0.05  # by which a band may miss its level
_TIE = 5e-4
_FEWEST_WINDOWS = 5
_MOST_NAMED = 6


@dataclass(frozen=True)
class Trial:
    """The scores of a run's test or of a backtest. Any of them may be absent."""

    scores: dict[str, Any]
    model: str
    step_seconds: float | None = None
    unit: str = "test window"
    field: dict[str, Any] | None = None  # an entry of `maps`, where it covers every column

    @classmethod
    def of(cls, run: RunRecord) -> "Trial":
        scores, maps = run.result.get("test") or {}, dig(run.forecasts, "maps") or []
        whole = len(maps) == 1 and len(maps[0]["weights"]) == len(scores.get("columns") or ())
        return cls(scores, run.model, run.figure("data", "step_seconds"), field=maps[0] if whole else None)

    @property
    def columns(self) -> list[str]:
        return list(self.scores.get("columns") or ())

    @property
    def baselines(self) -> list[str]:
        return [name for name in self.scores.get("baselines") or () if self.of_one(name, "mae") is not None]

    @property
    def subject(self) -> str | None:
        """What the errors are in the units of, unless they are standardised."""
        if self.field:
            return self.field["variable"]
        return self.columns[0] if len(self.columns) == 1 else None

    def of_one(self, forecaster: str, key: str, column: str | None = None) -> float | None:
        """A stored figure of "model" or of a baseline: over all columns, or of one in its own units."""
        own = self.scores if forecaster == "model" else dig(self.scores, "baselines", forecaster)
        return figure(own, key) if column is None else figure(own, "columns", column, key)

    def overall(self, forecaster: str, key: str = "mae") -> float | None:
        """`mae` or `bias`, in the units of `subject`."""
        if self.field:
            return self.over_area(self.field, forecaster, key)
        value = self.of_one(forecaster, key)
        if value is None or not self.subject:
            return value
        in_units, standardised = self.of_one("model", "mae", self.subject), self.of_one("model", "mae")
        if (own := self.of_one(forecaster, key, self.subject)) is not None or not standardised:
            return own
        return in_units and value * in_units / standardised

    def over_area(self, field: dict[str, Any], forecaster: str, key: str) -> float | None:
        columns, power = self.columns, 2 if key == "rmse" else 1
        cells = [
            (self.of_one(forecaster, key, columns[int(n)]), area) for n, area in field["weights"].items()
        ]
        known = [(value**power * area, area) for value, area in cells if value is not None]
        total, area = (sum(pair[place] for pair in known) for place in range(2))
        return (total / area) ** (1 / power) if area else None

    def strongest(self, column: str | None = None) -> str | None:
        errors = {
            name: self.overall(name) if column is None else self.of_one(name, "mae", column)
            for name in self.baselines
        }
        known = {name: error for name, error in errors.items() if error is not None}
        return min(known, key=known.__getitem__, default=None)

    def called(self, forecaster: str) -> str:
        """Such as "last week"."""
        if forecaster == "model":
            return self.model
        if not (rows := self.of_one(forecaster, "period")):
            return "last row" if forecaster == "persistence" else "last season"
        seconds = rows * (self.step_seconds or 0)
        spans = (word for size, word in _SPANS.items() if abs(seconds / size - 1) < 0.005)
        return f"last {next(spans, count(int(rows), 'row'))}"

    def repeating(self, baseline: str) -> str:
        return f"repeating the {self.called(baseline)}"


@dataclass(frozen=True)
class Verdict:
    title: str
    sentences: list[str]
    tone: Tone


def standing_of(error: float, baseline: float) -> Tone:
    """A difference that rounding could make is a tie."""
    if math.isclose(error, baseline, rel_tol=_TIE):
        return "warn"
    return "good" if error < baseline else "bad"


def against(error: float, baseline: float) -> str:
    """How an error stands to a baseline's, as in "38% below"."""
    if standing_of(error, baseline) == "warn":
        return "equal to"
    if not baseline:
        return "above"
    ratio = error / baseline
    if ratio >= 2:
        return f"{number(ratio, 3)} times"
    if 0 < ratio < 0.05:
        return f"{number(1 / ratio, 2)} times below"
    return f"{percent(abs(1 - ratio))} {'below' if ratio < 1 else 'above'}"


def verdict_on(run: RunRecord) -> Verdict | None:
    if run.result.get("test") or run.status != "done" or not run.result.get("config"):
        return verdict(Trial.of(run))
    if parent := dig(run.result, "config", "start_from"):
        sentence = f"It has learnt every row. Its bands are those of {parent}, whose report has the errors."
        return Verdict("This run is an update, so it has no test.", [sentence], "info")
    remedy = f"To learn how far it misses, give {setting('split')} a test part, or run instep backtest."
    return Verdict("This run has no test, so nothing says whether to trust it.", [remedy], "warn")


def verdict(trial: Trial) -> Verdict | None:
    """The model beside its strongest baseline, and then each reason for doubt."""
    best = trial.strongest()
    error, rival = trial.overall("model"), trial.overall(best) if best else None
    if best is None or error is None or rival is None:
        return None
    standing = standing_of(error, rival)
    verb = {"good": "beats", "bad": "loses to", "warn": "is no better than"}[standing]
    which = ", the strongest baseline" if len(trial.baselines) > 1 else ""
    units = f" {trial.field['units']}".rstrip() if trial.field else ""
    miss = (
        f"it misses {trial.subject} by {number(error)}{units} on average, against {number(rival)}"
        if trial.subject
        else f"its mean error is {against(error, rival)} the baseline's"
    )
    title = f"This model {verb} {trial.repeating(best)}{which}: {miss}."
    doubts = list(_doubts(trial, wins=standing == "good"))
    tone: Tone = "warn" if doubts and standing == "good" else standing
    return Verdict(title, [*_in_units(trial), *doubts], tone)


def tiles(trial: Trial) -> Iterator[Tile]:
    best, error = trial.strongest(), trial.overall("model")
    if best is None or error is None or (rival := trial.overall(best)) is None:
        return
    label = f"Mean error of {trial.subject}" if trial.subject else "Mean error, standardised"
    standing = f"{against(error, rival)} the {trial.called(best)}'s".replace("rows's", "rows'")
    yield Tile(label, number(error, 3), standing, standing_of(error, rival))
    if (mase := trial.of_one("model", "mase")) is not None:
        yield Tile("MASE", number(mase, 3), f"{trial.called(best)}: {number(trial.of_one(best, 'mase'), 3)}")
    if (bias := trial.overall("model", "bias")) is not None:
        leans = abs(bias) > _LEANING * error
        note = f"forecasts run {'high' if bias > 0 else 'low'}" if leans else "small beside the error"
        yield Tile("Bias", signed(bias), note, "warn" if leans else "")
    if (held := figure(trial.scores, "coverage", "0.9")) is not None:
        yield Tile("Inside the 90% band", percent(held), *band_reading(0.9, held))


def band_reading(level: float, held: float) -> tuple[str, Tone]:
    if held < level - _SLACK:
        return "too narrow", "bad"
    return "wider than needed" if held > level + _SLACK else "about right", ""


def signed(value: float) -> str:
    return "+" * (value > 0) + number(value, 3)


def _in_units(trial: Trial) -> Iterator[str]:
    """A few columns, each beside its own strongest baseline."""
    misses = [
        f"{name} by {number(trial.of_one('model', 'mae', name), 3)} "
        f"({trial.called(best)}: {number(trial.of_one(best, 'mae', name), 3)})"
        for name in trial.columns[:_MOST_NAMED]
        if (best := trial.strongest(name))
    ]
    if misses and not trial.subject and len(trial.columns) <= _MOST_NAMED:
        yield f"On average it misses {', '.join(misses)}."


def _doubts(trial: Trial, *, wins: bool) -> Iterator[str]:
    squares = {name: mse for name in trial.baselines if (mse := trial.of_one(name, "mse")) is not None}
    best, own = min(squares, key=squares.__getitem__, default=None), trial.of_one("model", "mse")
    if wins and best and own and own > squares[best]:
        yield f"Its large misses are worse: by squared error it loses to {trial.repeating(best)}."
    if wins and len(trial.columns) > 1 and (lost := [name for name in trial.columns if _loses(trial, name)]):
        named = ", ".join(lost) if len(lost) <= 3 else f"{len(lost):,} of {len(trial.columns):,} columns"
        yield f"A baseline is better for {named}."
    error, bias = trial.overall("model") or 0, trial.overall("model", "bias") or 0
    if abs(bias) > _LEANING * error > 0:
        yield f"Its forecasts are too {'high' if bias > 0 else 'low'}, by {number(abs(bias), 3)} on average."
    held = figure(trial.scores, "coverage", "0.9")
    if held is not None and held < 0.9 - _SLACK:
        yield f"Its bands are too narrow: the 90% band held {percent(held)} of the values."
    if (windows := figure(trial.scores, "windows")) and windows < _FEWEST_WINDOWS:
        yield f"These figures rest on {count(int(windows), trial.unit)}, so they are rough."


def _loses(trial: Trial, column: str) -> bool:
    best, error = trial.strongest(column), trial.of_one("model", "mae", column)
    return bool(best and error and standing_of(error, trial.of_one(best, "mae", column) or 0) == "bad")
