"""From observations in any order, with repeats and gaps, to regular series."""

from dataclasses import replace

import numpy as np

from instep._base.errors import InputError, listing
from instep._base.row_blocks import row_blocks
from instep._base.spelling import setting
from instep._data.calendars.calendar import DAY, HOUR, Calendar
from instep._data.calendars.matching import on_calendar, other_step
from instep._data.calendars.spellings import parse_period, zone_named
from instep._data.calendars.steps import Steps, find_steps, irregular, resample_steps, usual_gap
from instep._data.calendars.weekly import keeps_hours
from instep._data.calendars.zones import to_wall
from instep._data.dataset import Dataset, make_segments, narrowed
from instep._data.layout import Layout
from instep._data.names import taken
from instep._data.notes import sentences
from instep._data.options import DEFAULT_MAX_GAP, ReadOptions
from instep._data.series.filling import fill, gather
from instep._data.series.observations import Observations
from instep._data.series.survey import Survey, survey
from instep._data.series.timeline import Timeline
from instep._data.storing.store import Store


def regularise(observations: Observations, kind: str, options: ReadOptions, store: Store) -> Dataset:
    part, repairs, values = observations.part, observations.repairs, observations.values
    period = options.resample or part.resample
    columns = survey(observations, options, keep_sparse=kind != "table" or period is not None)
    order, codes, times, steps = _place_in_time(observations, options, period)
    counts, placed = steps.counts, steps.times
    repairs["times_moved"] += steps.moved

    empty_tail = 0
    if not columns.complete:
        used = np.empty(len(values), bool)
        for block in row_blocks(0, *values.shape):
            used[block] = ~np.isnan(columns.clean(values[block])).all(axis=1)
        if not used.all():
            keep = np.flatnonzero(used if order is None else used[order])
            repairs["rows_without_values"] += len(used) - len(keep)
            ticks = np.append(0, np.cumsum(counts))
            ends = keep[np.append(codes[keep][1:] != codes[keep][:-1], True)]
            empty_tail = int(
                (ticks[np.searchsorted(codes, codes[ends], side="right") - 1] - ticks[ends]).min()
            )
            counts = np.diff(ticks[keep])
            order, codes, times, placed = (
                keep if order is None else order[keep],
                codes[keep],
                times[keep],
                placed[keep],
            )

    max_gap = DEFAULT_MAX_GAP if options.max_gap is None else min(options.max_gap, 2**62)
    breaks = np.flatnonzero((codes[1:] != codes[:-1]) | (counts > max_gap + 1))
    counts[breaks] = 1
    lasts = np.append(breaks, len(codes) - 1)
    observed = None
    all_columns = np.array_equal(columns.kept, np.arange(values.shape[1]))
    if order is None and all_columns and columns.complete and (counts == 1).all():
        stops = lasts + 1
    else:
        repairs["rows_filled"] += int(counts.sum() - np.count_nonzero(counts))
        places = np.append(0, np.cumsum(counts))
        stops = places[lasts] + 1
        values = store.empty((int(stops[-1]), len(columns.kept)), np.float64)
        rows = np.arange(len(codes)) if order is None else order
        repairs.update(gather(observations.values, rows, times, places, columns, values))
        _check_inputs_agree(observations, columns, rows, counts, times)
        _explain_repeats(observations, steps.calendar, times[1:][counts == 0])
    starts = np.append(0, stops[:-1])
    present, firsts, series = np.unique(codes[lasts], return_index=True, return_inverse=True)
    if not columns.complete or repairs["rows_filled"]:
        observed = store.empty(values.shape, bool)
        repairs["values_filled"] += fill(
            values, np.append(starts[firsts], len(values)), observed, columns.means, columns.categories
        )
    repairs["long_gaps"] += len(lasts) - len(present)

    names, keys = observations.series.names, observations.series.keys
    if len(present) < len(names):
        empty = sorted(set(range(len(names))) - set(present.tolist()))
        part.notes.append(f"Left out the series {listing(names[code] for code in empty)}: no values.")
    features, adjacency = narrowed(part.adjacency, part.features, len(part.columns), columns.kept)
    layout = _layout(observations, options, columns, steps.calendar, values, observed)
    return Dataset(
        values=values,
        observed=observed if repairs["values_filled"] else None,
        columns=list(layout.columns),
        series=taken(names, present.tolist()),
        segments=make_segments(series, starts, stops),
        # Counted back from the end, so that a forecast continues from the last real time.
        first_times=steps.calendar.advance(placed[lasts], starts - stops + 1),
        calendar=steps.calendar,
        kind=kind,
        source=observations.source,
        time_column=part.time_column,
        series_column=observations.series.column,
        series_keys={name: taken(labels, present.tolist()) for name, labels in keys.items()},
        adjacency=adjacency,
        features=features,
        ignored=part.ignored,
        repairs=dict(+repairs),
        notes=sentences(repairs, {} if options.layout else part.ignored) + part.notes,
        layout=layout,
        field=part.gridded,
        empty_tail=empty_tail,
    )


def _layout(
    observations: Observations,
    options: ReadOptions,
    columns: Survey,
    calendar: Calendar,
    values: np.ndarray,
    observed: np.ndarray | None,
) -> Layout:
    if options.layout and options.columns:
        return options.layout
    part, timeline, series = observations.part, observations.timeline, observations.series
    names = [part.columns[place] for place in columns.kept]
    fillers = (
        np.einsum("ij->j", values) / len(values)
        if observed is None
        else values.sum(0, where=observed) / observed.sum(0).clip(1)
    )
    fillers[columns.categories] = -1  # as one that was never seen
    return replace(
        options.kept_in(part.guesses),
        columns=names,
        inputs=[names[place] for place in columns.inputs],
        categories=observations.categories,
        missing_codes={names[place]: codes for place, codes in columns.codes.items()},
        spans={
            name: span for name, span in zip(names, columns.spans.tolist(), strict=True) if span[0] <= span[1]
        },
        fillers=dict(zip(names, fillers.tolist(), strict=True)),
        time_column=part.time_column or options.time_column,
        series_column=series.column or options.series_column,
        numbered_keys=[name for name, labels in series.keys.items() if isinstance(labels[0], int)],
        time_numbers=timeline.numbers if timeline else None,
        date_order=options.date_order or (timeline.date_order if timeline else None),
        calendar=calendar,
    )


def _place_in_time(
    observations: Observations, options: ReadOptions, period: str | None
) -> tuple[np.ndarray | None, np.ndarray, np.ndarray, Steps]:
    """The order of rows by series and time (None if they have it), their series and times, and the steps."""
    timeline, codes, source = observations.timeline, observations.series.codes, observations.source
    layout = options.layout
    trained = layout.calendar if layout and layout.time_column not in (None, "none") else None
    if timeline and options.timezone:
        timeline = timeline.localised(options.timezone, codes)
    if timeline and trained and (zone := _training_zone(timeline, trained)):
        timeline = timeline.localised(zone, codes)
    order = np.argsort(codes, kind="stable") if (codes[1:] < codes[:-1]).any() else None
    codes = codes if order is None else codes[order]
    starts = np.append(0, np.flatnonzero(codes[1:] != codes[:-1]) + 1)
    if timeline is None:
        if period and not (layout and period == layout.resample):
            raise InputError(
                f"{source} has no time column, which {setting('resample')} needs. "
                f"Name it with {setting('time_column')}."
            )
        times = np.arange(len(codes))
        times -= np.repeat(starts, np.diff(starts, append=len(codes)))
        return order, codes, times, Steps(Calendar(), np.ones(len(codes) - 1, np.int64), times)

    times, calendar = timeline.times if order is None else timeline.times[order], timeline.calendar
    if late := int(np.count_nonzero((times[1:] < times[:-1]) & (codes[1:] == codes[:-1]))):
        observations.repairs["rows_out_of_order"] += late
        by_time = np.lexsort((times, codes))
        order, times = by_time if order is None else order[by_time], times[by_time]
    ahead = 0
    if calendar.zone and (calendar.zone != "UTC" or timeline.offsets is not None):
        wall = timeline.wall_times() if order is None else timeline.wall_times()[order]
        ahead = int(wall[-1] - times[-1])
        # Daily data keeps to the local clock, on which every day is equally long.
        if period:
            daily = not 0 < parse_period(period)[0] < 86400
        elif trained and trained.scale is None:
            daily = trained.wall or (not trained.zone and (trained.unit != "fixed" or trained.step >= DAY))
        else:
            spread = [len(np.unique(clock[:10_000] % DAY)) for clock in (wall, times)]
            gap = usual_gap(times, starts)
            # So do opening hours, which leave part of the day empty.
            daily = spread[0] <= spread[1] and (gap >= 23 * HOUR or keeps_hours(wall[:10_000], gap))
        if daily:
            times, calendar, ahead = wall, replace(calendar, wall=True), 0
    steps = (
        resample_steps(times, starts, calendar, period, ahead, hours=not observations.part.resample)
        if period
        else find_steps(times, starts, calendar)
    )
    if trained:
        found, own = steps, steps.times if steps and period else times
        if found and period and (found.calendar.step_seconds or 0) > 1.01 * (trained.step_seconds or np.inf):
            raise other_step(found, trained, source)
        calendar = replace(calendar, spelling=found.calendar.spelling) if found else calendar
        steps = on_calendar(own, starts, calendar, found, trained, dense=not period)
        if steps is None:
            raise other_step(found, trained, source)
    if steps is None:
        raise irregular(times, starts, calendar, source)
    if not period and len(starts) > 1:
        _check_one_step(observations, steps, codes, starts)
    return order, codes, times, steps


def _training_zone(timeline: Timeline, trained: Calendar) -> str | None:
    """The zone whose clocks training went by, unless these times have none, or are its summer or winter."""
    own = timeline.calendar.zone
    if not (own and trained.zone) or own == trained.zone:
        return None
    if zone_named(trained.zone).utcoffset(None) is None:
        return trained.zone
    moment = timeline.times[:1]
    apart = abs(to_wall(moment, own) - to_wall(moment, trained.zone))[0]
    return trained.zone if apart > HOUR or trained.spelling else None


def _check_one_step(observations: Observations, steps: Steps, codes: np.ndarray, starts: np.ndarray) -> None:
    singles, others = (
        np.add.reduceat(np.append(which, False), starts, dtype=np.int64)
        for which in (steps.counts == 1, steps.counts > 1)
    )
    for series in np.flatnonzero((singles == 0) & (others >= 10))[:1]:
        raise InputError(
            f"{observations.source} has rows every {steps.calendar.describe()}, but no two rows of the "
            f"series {observations.series.names[codes[starts[series]]]!r} are so close. "
            f"Pass {setting('resample')} with the longest step, or train on the series apart."
        )


def _check_inputs_agree(
    observations: Observations, columns: Survey, rows: np.ndarray, counts: np.ndarray, times: np.ndarray
) -> None:
    """An input is never guessed to name the series, but nor are series averaged for want of that guess."""
    again = np.flatnonzero((counts == 0) & (times[1:] == times[:-1]))
    for place in columns.kept[columns.inputs] if len(again) > 0.4 * len(rows) else ():
        name, column = observations.part.columns[place], observations.values[:, place]
        one, other = column[rows[again]], column[rows[again + 1]]
        if not (one % 1).any() and np.mean(one != other) > 0.9:
            raise InputError(
                f"{observations.source} has rows of one time that differ in the input {name!r}. "
                f"If that tells series apart, name it with {setting('series_column')} too."
            )


def _explain_repeats(observations: Observations, calendar: Calendar, repeated: np.ndarray) -> None:
    if not observations.repairs["repeats_averaged"] or calendar.scale is not None or calendar.zone:
        return
    days, clock = np.divmod(repeated, DAY)
    if (
        calendar.unit == "fixed"
        and calendar.step <= HOUR
        and (((days + 4) % 7 == 0) & (clock < 4 * HOUR)).all()
    ):
        observations.part.notes.append(
            "The repeated times fall early on a Sunday, as when daylight saving ends. "
            f"Pass {setting('timezone')}, such as Europe/Berlin, to keep both hours."
        )
