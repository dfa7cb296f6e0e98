"""Read this rank's share, and make it what it would be as a part of the whole."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from instep._base.errors import InputError
from instep._base.files import natural_key
from instep._data.dataset import Dataset
from instep._data.layout import Layout
from instep._data.notes import sentences
from instep._data.options import ReadOptions
from instep._data.reading import read_named, skipped_note
from instep._data.series.filling import fill
from instep._data.shares.division import Division
from instep._ranks.world import World

logger = logging.getLogger(__name__)

_JOINED = ("categories", "missing_codes", "spans", "fillers")  # All else in the layouts must be equal.


def read_share(division: Division, options: ReadOptions, world: World) -> Dataset:
    """Where the shares cannot be read alike, every rank reads the whole, or is told what is wrong with it."""
    own, facts = None, dict[str, Any]()
    with suppress(InputError):
        own = read_named(division.share(world.rank, world.size), options)
        facts = _facts(own, options)
    everyone = world.gather_values(facts, name="layouts")
    if difference := _difference(everyone, division.keys):
        dataset = read_named(division.named, options)
        dataset.notes.append(f"Every rank read all of {division.named.name}: {difference}.")
    else:
        assert own
        dataset = _as_a_part(own, everyone, options, world)
        dataset.notes.extend(skipped_note(division.skipped))
    for note in dataset.notes:
        logger.warning("%s", note)
    return dataset


def refilled(share: Dataset, world: World) -> Dataset:
    """A series that lacks a column gets its mean over all ranks. The values are changed in place."""
    seen = np.broadcast_to(True, share.values.shape) if share.observed is None else share.observed
    sums, counts = world.allreduce(np.stack([share.values.sum(0, where=seen), seen.sum(0)]), name="means")
    means = sums / np.maximum(counts, 1)
    means[share.category_places] = -1
    if share.observed is not None:
        share.values[~seen] = np.nan
        fill(share.values, share.series_bounds(), seen, means.tolist())
    return replace(
        share, layout=replace(share.layout, fillers=dict(zip(share.columns, means.tolist(), strict=True)))
    )


def _facts(own: Dataset, options: ReadOptions) -> dict[str, Any]:
    layout = own.layout.to_json()
    # A blank cell is a category only where most are blank.
    worded = {name: "" in words for name, words in own.layout.categories.items()}
    return {
        "alike": {name: value for name, value in layout.items() if name not in _JOINED}
        | {"categories": worded, "series": list(own.series_keys)},
        **{name: layout[name] for name in _JOINED},
        "repairs": own.repairs,
        "notes": own.notes[len(sentences(own.repairs, {} if options.layout else own.ignored)) :],
        "empty_tail": own.empty_tail,
    }


def _difference(everyone: list[dict[str, Any]], keys: list[str]) -> str | None:
    if not all(everyone):
        return f"the share of rank {everyone.index({})} cannot be read alone"
    first = everyone[0]["alike"]
    for name in first:
        if any(facts["alike"][name] != first[name] for facts in everyone):
            return f"the shares differ in their {name.replace('_', ' ')}"
    if not {*keys} <= {*first["series"]} or ",".join(first["series"]) != first["series_column"]:
        return "its first rows do not show which columns name the series"
    for column, codes in _pooled(everyone, "missing_codes").items():
        spans = [facts["spans"][column] for facts in everyone if column in facts["spans"]]
        if any(low <= code <= high for code in codes for low, high in spans):
            return f"a code for a missing value of {column} in one share is a value in another"
    return None


def _pooled(everyone: list[dict[str, Any]], fact: str) -> dict[str, list[Any]]:
    pooled: dict[str, set[Any]] = {}
    for facts in everyone:
        for column, held in facts[fact].items():
            pooled.setdefault(column, set()).update(held)
    return {column: sorted(held) for column, held in pooled.items()}


def _as_a_part(own: Dataset, everyone: list[dict[str, Any]], options: ReadOptions, world: World) -> Dataset:
    repairs = sum((Counter(facts["repairs"]) for facts in everyone), Counter[str]())
    notes = dict.fromkeys(note for facts in everyone for note in facts["notes"])
    share = replace(
        own,
        is_share=True,
        repairs=dict(repairs),
        notes=[*sentences(repairs, {} if options.layout else own.ignored), *notes],
        empty_tail=min(facts["empty_tail"] for facts in everyone),
    )
    if options.layout:  # which has settled the rest
        return share
    layout = _common_layout(own.layout, everyone)
    for name, words in own.layout.categories.items():
        column, code_of = share.values[:, share.columns.index(name)], layout.categories[name]
        codes = dict(zip(code_of, range(len(code_of)), strict=True))
        column[:] = np.array([codes[word] for word in words] or [0])[column.astype(np.int64)]
    return refilled(replace(share, layout=layout), world)


def _common_layout(own: Layout, everyone: list[dict[str, Any]]) -> Layout:
    categories = {
        name: sorted(words, key=natural_key) for name, words in _pooled(everyone, "categories").items()
    }
    spans = {name: [ends[0], ends[-1]] for name, ends in _pooled(everyone, "spans").items()}
    return replace(
        own,
        categories=categories,
        missing_codes=_pooled(everyone, "missing_codes"),
        spans=spans | {name: [0.0, len(words) - 1.0] for name, words in categories.items()},
    )
