"""Put new rows on the calendar that training's rows had, however few they are."""

from dataclasses import replace

import numpy as np

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._data.calendars.calendar import DAY, SECOND, Calendar
from instep._data.calendars.steps import Steps
from instep._data.calendars.years import month_of


def on_calendar(
    times: np.ndarray, starts: np.ndarray, own: Calendar, found: Steps | None, trained: Calendar, dense: bool
) -> Steps | None:
    """`own` says what `times` count, and `found` is what they show alone. None if they have another step.

    Unless they must be `dense`, as resampled rows need not, any number of steps may lie between rows.
    """
    calendar = _in_terms_of(own, trained)
    if calendar is None:
        return found
    if found and found.calendar == calendar:
        return found
    if steps := _counted(times, starts, calendar, dense):
        return steps
    # Months that are named by their last day, where training's were by their first.
    alike = (
        found and found.calendar.unit == calendar.unit and abs(found.calendar.step / calendar.step - 1) < 0.01
    )
    return found if alike else None


def other_step(found: Steps | None, trained: Calendar, source: str) -> InputError:
    has = f"a row every {found.calendar.describe()}" if found else "irregular times"
    seconds, given = trained.step_seconds, found and found.calendar.step_seconds
    remedy = "Give data with the training step"
    if seconds and trained.unit in ("fixed", "month") and (not given or given < seconds):
        period = f"{trained.step:g}mo" if trained.unit == "month" else f"{seconds:.12g}s"
        remedy = f"Add {setting('resample', period)}"
    return InputError(
        f"{source} has {has}, and the model learned from one every {trained.describe()}. {remedy}."
    )


def _in_terms_of(own: Calendar, trained: Calendar) -> Calendar | None:
    """Training's calendar, for times that are counted as in `own`. None if nothing relates the two."""
    if own.scale is None and trained.scale is None:
        return replace(trained, zone=own.zone, wall=own.wall, spelling=own.spelling, years=own.years)
    if trained.step_seconds and (own.scale is None or own.seconds):
        step = trained.step_seconds * (SECOND if own.scale is None else own.scale / (own.seconds or 1))
    elif own.scale and trained.scale:
        step = trained.step / trained.scale * own.scale
    else:
        return None
    return replace(own, step=round(step) if abs(step - round(step)) < 1e-4 else step)


def _counted(times: np.ndarray, starts: np.ndarray, calendar: Calendar, dense: bool) -> Steps | None:
    size = calendar.step if calendar.unit == "fixed" else (calendar.step_seconds or 1) * SECOND
    placed = calendar.advance(times, np.zeros(len(times), np.int64))
    astray = np.abs(placed - times) > 0.3 * size
    if calendar.unit == "month":  # the 31st is near the 1st, and means another month
        astray |= month_of(placed // DAY, calendar.years) != month_of(times // DAY, calendar.years)
    earlier, later = placed[:-1], placed[1:].copy()
    later[starts[1:] - 1] = earlier[starts[1:] - 1]
    counts = calendar.steps_between(earlier, later)
    apart = np.diff(times) > 0
    apart[starts[1:] - 1] = False
    error = np.abs(calendar.advance(earlier, counts) - later)
    off = apart & ((counts == 0) | (error > 0.3 * size))
    if off.sum() > 0.05 * apart.sum() or astray.mean() > 0.05:
        return None
    if dense and apart.sum() > 1 and np.mean(counts[apart] == 1) < 0.1:
        return None
    return Steps(
        calendar, counts, placed, int(np.count_nonzero((error > 1e-3 * size) | (placed != times)[1:]))
    )
