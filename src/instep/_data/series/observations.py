"""Join the parts into one array, and find each row's time and series."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError, listing
from instep._base.spelling import setting
from instep._data.layout import Layout
from instep._data.limits import check_shape
from instep._data.names import find_name, matching, plain
from instep._data.numbers import number_style
from instep._data.options import ReadOptions
from instep._data.parts import Part, Stamps
from instep._data.series.categories import Texts, encode
from instep._data.series.keys import SeriesKeys, find_series
from instep._data.series.labels import Labels
from instep._data.series.timeline import Timeline, settle_times
from instep._data.storing.store import Store


@dataclass
class Observations:
    """All the rows, still as the files have them."""

    source: str
    values: np.ndarray
    timeline: Timeline | None
    series: SeriesKeys
    part: Part  # the first part, with the others' notes added
    repairs: Counter[str]
    categories: dict[str, list[str]]


def collect(parts: Iterable[Part], source: str, options: ReadOptions, store: Store) -> Observations:
    first = None
    stamps: list[Stamps] = []
    labels: dict[str, list[pa.DictionaryArray]] = {}
    repairs: Counter[str] = Counter()
    texts: dict[str, Texts] = {}
    names, sizes = [], []
    for part in parts:
        if first is None:
            first, matrix = part, store.growing(len(part.columns), part.most_rows)
        places = None if part is first else _match_columns(first, part)
        before = matrix.rows
        for rows in part.rows:
            repairs.update(rows.repairs)
            if not len(rows.values):
                continue
            matrix.append(rows.values if places is None else _arranged(rows.values, places))
            for name, column in rows.texts.items():
                known = first.columns[find_name(name, first.columns) or 0]
                own = texts.setdefault(known, Texts(number_style(part.guesses.decimal, options)))
                own.chunks.append(column)
                own.rows.append(np.arange(matrix.rows - len(column), matrix.rows))
            check_shape(source, matrix.rows, len(first.columns))
            stamps += [rows.stamps] if rows.stamps else []
            for name, column in rows.labels.items():
                known = next((other for other in labels if plain(other) == plain(name)), name)
                labels.setdefault(known, []).append(column)
        if matrix.rows == before and part.whole:
            raise InputError(f"{part.where} has no rows of data. Check that it was written whole.")
        names.append(part.name)
        sizes.append(matrix.rows - before)
        first.notes += [note for note in part.notes if note not in first.notes]
        first.ignored |= part.ignored
        first.positions |= part.positions
        first.numbered &= part.numbered
    if first is None or not matrix.rows:
        raise InputError(f"{source} has no rows of data. Check that it was written whole.")

    trained = options.layout
    if trained and trained.calendar.has_dates and not (stamps or first.unnamed or options.time_column):
        raise InputError(
            f"{source} has no time column, and training had {trained.time_column!r}. Name it with "
            f"{setting('time_column')}, or pass {setting('time_column', 'none')} to take the rows in their "
            "order."
        )
    values = matrix.finish()
    if not (stamps or texts or labels or first.unnamed) and len(sizes) == 1 and _ends_with_total(values):
        values, sizes[0] = values[:-1], sizes[0] - 1
        repairs["rows_not_data"] += 1
    timeline = settle_times(stamps, first, source, options) if stamps else None
    del stamps
    files = Labels(
        np.repeat(np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes))), sizes), _shortest(names)
    )
    complete = {name: chunks for name, chunks in labels.items() if sum(map(len, chunks)) == len(values)}
    series = find_series(
        complete, files, values, timeline.times if timeline else None, first, source, options
    )
    if timeline and timeline.clock_only:
        timeline, midnights = timeline.across_midnight(series.codes)
        repairs["midnights"] += midnights
    observations = Observations(source, values, timeline, series, first, repairs, {})
    for name, own in texts.items():
        _encode(observations, name, own, trained)
    return observations


def _ends_with_total(values: np.ndarray) -> bool:
    """With no time and no label, a total shows only in being the sum of the rows above it."""
    if not 10 < len(values) < 100_000:
        return False
    sums, last = np.nansum(values[:-1], axis=0), values[-1]
    return bool(np.allclose(last, sums, rtol=1e-9, atol=0) and (np.abs(last) > 3 * np.abs(values[:-1])).all())


def _encode(observations: Observations, name: str, texts: Texts, trained: Layout | None) -> None:
    part, series, timeline = observations.part, observations.series, observations.timeline
    known = matching(trained.categories, name) if trained else None
    column = observations.values[:, part.columns.index(name)]
    encoded = encode(column, texts, f"{observations.source}: column {name!r}", known, guess=trained is None)
    if encoded.categories is not None:
        observations.categories[name] = encoded.categories
    for word, row in encoded.unseen.items():
        when = (
            f"at {timeline.calendar.labels(timeline.times[[row]])[0]}" if timeline else f"in row {row + 1:,}"
        )
        part.notes.append(
            f"Column {name} has {word!r}, which training never saw: first in the series "
            f"{series.names[series.codes[row]]!r} {when}. It is taken for none of the known values."
        )


def _match_columns(first: Part, part: Part) -> list[int | None] | None:
    """Where `part` has each of the first part's columns, or None if they are in the same order."""
    if (first.time_column is None) != (part.time_column is None):
        has, lacks = (first, part) if first.time_column else (part, first)
        raise InputError(
            f"{lacks.where} has no time column, and {has.where} has {has.time_column}. "
            "Files that are read together need the same columns."
        )
    if part.columns == first.columns:
        return None
    places = [find_name(name, part.columns) for name in first.columns]
    lacking = [name for name, place in zip(first.columns, places, strict=True) if place is None]
    extra = [part.columns[place] for place in sorted(set(range(len(part.columns))) - set(places))]
    for has, lacks, differing in ((first, part, lacking), (part, first, extra)):
        if differing := [name for name in differing if name not in has.blank]:
            why = [f"{name} ({lacks.ignored[name]})" if name in lacks.ignored else name for name in differing]
            raise InputError(
                f"{lacks.where} has no numeric column {listing(why)}, which {has.where} has. Files that are "
                "read together need the same columns: name the files, or the shared columns with "
                f"{setting('columns')}."
            )
    part.ignored |= dict.fromkeys(extra, f"not in {first.where}")
    return places


def _arranged(values: np.ndarray, places: list[int | None]) -> np.ndarray:
    arranged = np.array(values[:, [place or 0 for place in places]], np.float64)
    arranged[:, [place is None for place in places]] = np.nan
    return arranged


def _shortest(paths: list[str]) -> list[str]:
    """The last few folders of each path: as few as tell them apart."""
    split = [PurePath(path).parts for path in paths]
    for depth in range(1, max(map(len, split)) + 1):
        names = ["/".join(parts[-depth:]) for parts in split]
        if len(set(names)) == len(names):
            return names
    return [f"{name}#{number + 1}" for number, name in enumerate(_shortest(paths[:1]) * len(paths))]
