"""Find the step between rows, and how many steps lie between each row and the next."""

from dataclasses import dataclass, replace

import numpy as np

from instep._base.errors import InputError
from instep._base.order.permutation import spread
from instep._base.row_blocks import row_blocks
from instep._base.spelling import setting
from instep._data.calendars.calendar import DAY, MONDAY, SECOND, WEEK, Calendar
from instep._data.calendars.monthly import by_month
from instep._data.calendars.spellings import parse_period
from instep._data.calendars.weekly import working_days, working_hours
from instep._data.calendars.years import REAL, first_day, month_of

_PERIODS = ("1ms", "10ms", "100ms", "1s", "10s", "1min", "5min", "15min", "1h", "6h", "1d", "1w", "1mo")


@dataclass
class Steps:
    calendar: Calendar
    counts: np.ndarray  # from each row to the next; 0 for a repeated time, and meaningless between series
    times: np.ndarray  # each row's place on the calendar
    moved: int = 0


def find_steps(times: np.ndarray, starts: np.ndarray, calendar: Calendar) -> Steps | None:
    """`times` are sorted within series, which begin at rows `starts`. None if they are irregular."""
    gaps = _gaps(times, starts)
    sample = _sample(gaps)
    if not len(sample):
        return Steps(replace(calendar, step=DAY if calendar.scale is None else calendar.scale), gaps, times)
    if calendar.has_dates and (monthly := by_month(times, sample, calendar)):
        steps = place(times, starts, monthly)
        if months := int(np.gcd.reduce(steps.counts)):
            months = 1 if monthly.later_days else months
            return replace(steps, calendar=replace(monthly, step=months), counts=steps.counts // months)
    sizes, counts = np.unique(sample, return_counts=True)
    usual = int(sizes[counts.argmax()])
    if len(sizes) > 1 and (working := _working(times, starts, int(np.gcd.reduce(sizes)), usual, calendar)):
        return working
    # A step such as 1/15360 s is no whole number of the times' units, so its roundings differ by 1.
    is_rounded = (
        usual > 20
        and usual % SECOND
        and calendar.scale != 1
        and np.isin(sizes, (usual - 1, usual + 1)).sum() == 1
    )
    if is_rounded and (rounded := _jittered(times, gaps, sample, calendar)):
        return replace(rounded, moved=0)
    for step in dict.fromkeys([usual, int(sizes[0])]):
        if np.mean(sample % step == 0) >= 0.9 and np.mean(sample == step) >= 0.25:
            return _business_days(_fixed(times, starts, gaps, replace(calendar, step=step)), starts)
    return _jittered(times, gaps, sample, calendar)


def place(times: np.ndarray, starts: np.ndarray, calendar: Calendar) -> Steps:
    """Put the times on a calendar that is already known."""
    if calendar.unit == "fixed" and calendar.step == int(calendar.step):
        return _fixed(times, starts, _gaps(times, starts), calendar)
    placed, counts = np.empty_like(times), np.empty(len(times) - 1, np.int64)
    for block in row_blocks(0, len(times), 1):
        placed[block] = calendar.advance(times[block], np.zeros((), np.int64))
        own = times[block.start : block.stop + 1]
        counts[block] = calendar.steps_between(own[:-1], own[1:])
    counts[starts[1:] - 1] = 0
    return Steps(calendar, counts, placed, int(np.count_nonzero(placed != times)))


def resample_steps(
    times: np.ndarray, starts: np.ndarray, calendar: Calendar, period: str, ahead: int, hours: bool
) -> Steps:
    """Periods are named by their starts, on a clock that is `ahead` of the times. Weeks start on Monday.

    With `hours`, periods under a day may keep to opening hours.
    """
    seconds, months = parse_period(period)
    if months:
        if calendar.scale is not None:
            raise InputError(f"{setting('resample', period)} needs dates, and the times are plain numbers.")
        ticks = month_of(times // DAY, calendar.years) // months
        firsts = first_day(ticks * months, calendar.years) * DAY
        return Steps(replace(calendar, unit="month", step=months), _gaps(ticks, starts), firsts)
    per_second = SECOND if calendar.scale is None else calendar.scale / (calendar.seconds or 1)
    step = round(seconds * per_second)
    if step < 1:
        raise InputError(f"{setting('resample', period)} is finer than the times are. Give a longer period.")
    origin = MONDAY if calendar.has_dates and step % WEEK == 0 else -ahead
    ticks = (times - origin) // step
    calendar = replace(calendar, step=step, spelling="" if calendar.spelling == "year" else calendar.spelling)
    steps = Steps(calendar, _gaps(ticks, starts), ticks * step + origin)
    working = (hours or step == DAY) and _working(steps.times, starts, step, step, calendar)
    return working or _business_days(steps, starts)


def is_regular(times: np.ndarray) -> bool:
    """Whether these dates lie on some calendar, and nearly fill it."""
    steps = find_steps(np.unique(times), np.zeros(1, np.int64), Calendar(scale=None))
    return steps is not None and np.count_nonzero(steps.counts) >= 0.8 * steps.counts.sum()


def usual_gap(times: np.ndarray, starts: np.ndarray) -> float:
    sample = _sample(_gaps(times, starts))
    return float(np.median(sample)) if len(sample) else 0


def irregular(times: np.ndarray, starts: np.ndarray, calendar: Calendar, source: str) -> InputError:
    gaps = np.quantile(_sample(_gaps(times, starts)), [0, 0.5, 0.9, 1], method="nearest")
    least, usual, _, most = (replace(calendar, step=float(gap)).describe() for gap in gaps)
    seconds = gaps[2] / (SECOND if calendar.scale is None else calendar.scale / (calendar.seconds or 1))
    period = next((period for period in _PERIODS if parse_period(period)[0] >= seconds), _PERIODS[-1])
    return InputError(
        f"{source} has irregular times: rows are from {least} to {most} apart, and typically {usual}. Pass "
        f"{setting('resample', period)} to average them in even periods, or {setting('series_column')} if "
        "it holds several series."
    )


def _gaps(times: np.ndarray, starts: np.ndarray) -> np.ndarray:
    gaps = np.diff(times)
    gaps[starts[1:] - 1] = 0
    return gaps


def _sample(gaps: np.ndarray) -> np.ndarray:
    if len(gaps) > 100_000:
        some = gaps[(spread(50_000) * len(gaps)).astype(np.int64)]
        gaps = some if np.count_nonzero(some) > 1000 else gaps
    return gaps[gaps > 0]


def _fixed(times: np.ndarray, starts: np.ndarray, gaps: np.ndarray, calendar: Calendar) -> Steps:
    step = int(calendar.step)
    if not (gaps[gaps != step] % step).any():
        gaps //= step
        return Steps(calendar, gaps, times)
    # A few rows lie off the grid. Each series keeps the grid that it ends on, as its forecast will.
    sizes = np.diff(starts, append=len(times))
    on_grid = np.maximum.reduceat(np.append(0, gaps == step) * np.arange(len(times)), starts)
    origins = np.repeat(times[np.maximum(on_grid, starts)], sizes)
    ticks = (times - origins + step // 2) // step
    placed = origins + ticks * step
    return Steps(calendar, _gaps(ticks, starts), placed, int(np.count_nonzero(placed != times)))


def _working(
    times: np.ndarray, starts: np.ndarray, grain: int, usual: int, calendar: Calendar
) -> Steps | None:
    """Rows that keep to some days of the week, or hours of the day. Every gap is a multiple of `grain`."""
    if not calendar.has_dates or calendar.years != REAL or grain % SECOND or DAY % grain:
        return None
    # Any such calendar breaks at least once a week, and a few gaps in a large file must cost nothing.
    gaps = _gaps(times, starts)
    if np.count_nonzero(gaps > grain) < max(1, gaps.sum() // WEEK // 2):
        return None
    candidates = working_days(times, calendar) if grain == DAY else working_hours(times, usual, calendar)
    for candidate, repeats in candidates:
        steps = place(times, starts, candidate)
        # Few rows may be absent, and the times that never have one must not be so by luck.
        absent = (np.count_nonzero(steps.counts > 1) + 1) / (np.count_nonzero(steps.counts) + 2)
        if absent <= 0.1 and absent**repeats * (7 if grain == DAY else WEEK / usual) < 0.02:
            return steps
    return None


def _business_days(steps: Steps, starts: np.ndarray) -> Steps:
    """Monday to Friday is so common that one skipped weekend shows it."""
    calendar = steps.calendar
    if not calendar.has_dates or calendar.step % DAY or calendar.step % WEEK == 0 or calendar.years != REAL:
        return steps
    if not np.is_busday((steps.times // DAY).astype("M8[D]")).all():
        return steps
    days = int(calendar.step) // DAY
    weekdays = place(steps.times, starts, replace(calendar, unit="weekday", step=1))
    if (weekdays.counts % days).any() or np.array_equal(weekdays.counts, steps.counts * days):
        return steps
    return Steps(replace(weekdays.calendar, step=days), weekdays.counts // days, steps.times, steps.moved)


def _jittered(times: np.ndarray, gaps: np.ndarray, sample: np.ndarray, calendar: Calendar) -> Steps | None:
    """Times that wander about a steady step: a logger's, or 60 a second rounded to milliseconds."""
    step = float(np.quantile(sample, 0.5, method="lower"))
    single = np.abs(gaps - step) <= 0.3 * step
    step = float(gaps.mean(where=single))
    counts = np.rint(gaps / step).astype(np.int64)
    near = (counts > 0) & (np.abs(gaps - counts * step) <= 0.25 * step)
    if np.count_nonzero(near) < 0.95 * np.count_nonzero(gaps):
        return None
    # The roundest step that the data cannot tell from the measured one, as a period or as a rate.
    doubt = (
        3 * float(gaps.std(where=single)) * np.sqrt(1 + np.count_nonzero(~single)) / np.count_nonzero(single)
    )
    one = SECOND if calendar.scale is None else calendar.scale
    rounder = [round(step / unit) * unit for unit in (one * 3600, one * 60, one)]
    rounder += [one / max(1, round(one / step)), *(float(f"{step:.{digits}g}") for digits in (1, 2, 3))]
    step = next((other for other in rounder if other > 0 and abs(other - step) <= doubt), step)
    placed = np.rint(np.rint(times / step) * step).astype(np.int64)
    if np.mean(np.abs(placed - times) <= 0.25 * step) < 0.95:
        placed = times
    moved = np.count_nonzero(np.abs(gaps - counts * step) > 1e-3 * step)
    return Steps(replace(calendar, step=step), counts, placed, int(moved))
