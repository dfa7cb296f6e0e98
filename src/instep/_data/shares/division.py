"""Which rank reads which series of a table of Parquet files.

The series are laid along a line from 0 to 1 as the files first name them, each as long as its rows. A rank
takes one stretch of the line. So where each file has its own series, a rank opens only its own files.
"""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instep._base.errors import InputError
from instep._base.order.permutation import GOLDEN
from instep._data.arrow_numpy import from_numpy, to_numpy
from instep._data.options import ReadOptions
from instep._data.readers import choose_readers, parquet
from instep._data.reading import Named, named_sources
from instep._data.series.observations import collect
from instep._data.sources.files import Source
from instep._data.storing.store import Store
from instep._data.tables.cells import Cells

_FILES_TO_GUESS_FROM = 4


@dataclass(frozen=True)
class Division:
    """It holds for any number of ranks."""

    named: Named
    sources: list[Source]  # those that have rows
    skipped: list[str]  # files that are not data
    keys: list[str]  # the columns that name the series
    hashes: np.ndarray  # of the series, sorted
    places: np.ndarray  # of the same, along the line
    reaches: np.ndarray  # (files, 2): the first and last place of each file's series

    def share(self, rank: int, size: int) -> Named:
        """The files in which this rank has series. One that has others' too knows which rows to keep."""
        keep = partial(_kept, self.keys, self.hashes, (self.places * size).astype(np.int64) == rank)
        owners = (self.reaches * size).astype(np.int64).tolist()
        own = [
            replace(source, keep=keep if first < last else None)
            for source, (first, last) in zip(self.sources, owners, strict=True)
            if first <= rank <= last
        ]
        return self.named._replace(sources=own, lasting=False)

    def digest(self) -> str:
        return hashlib.sha256(self.hashes.tobytes() + self.places.tobytes()).hexdigest()[:12]


def divide(data: Any, options: ReadOptions, is_worth: Callable[[int, int], bool]) -> Division | None:
    """None unless `data` is Parquet whose series and cells are so many that it `is_worth` it.

    Only the columns that name the series are read. Bad data is left for `read` to refuse.
    """
    given = data if isinstance(data, list | tuple) else [data]
    if any(isinstance(item, str | os.PathLike) and _comes_once(os.fspath(item)) for item in given):
        return None
    try:
        if not (named := named_sources(data)):
            return None
        chosen, skipped = choose_readers(named.sources, named.name, options)
        sources = [source for _, source in chosen]
        if not all(source.head.startswith(parquet.MAGIC) for source in sources):
            return None
        sizes = [parquet.open_file(source).metadata for source in sources]
        rows = sum(own.num_rows for own in sizes)
        if not is_worth(rows // 2, rows * max(own.num_columns for own in sizes)):
            return None
        sources = [source for source, own in zip(sources, sizes, strict=True) if own.num_rows]
        keys, width = _keys_and_width(sources[:_FILES_TO_GUESS_FROM], named.name, options)
        if not keys:
            return None
        hashes, places, reaches = _laid_out(sources, keys)
    except (InputError, pa.ArrowException):
        return None
    worth = is_worth(len(hashes), rows * width)
    return Division(named, sources, skipped, keys, hashes, places, reaches) if worth else None


def _comes_once(name: str) -> bool:
    """A pipe cannot be read again, and a file on the web might be downloaded again."""
    special = os.path.exists(name) and not (Path(name).is_file() or Path(name).is_dir())  # noqa: PTH110
    return special or name.startswith(("http://", "https://"))


def _keys_and_width(sources: list[Source], name: str, options: ReadOptions) -> tuple[list[str], int]:
    parts = (part for source in sources for part in parquet.parts(source, options))
    head = collect((replace(part, rows=islice(part.rows, 1)) for part in parts), name, options, Store())
    return list(head.series.keys) if head.series.column else [], len(head.part.columns)


def _laid_out(sources: list[Source], keys: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    known, turns, rows = np.zeros(0, np.uint64), np.zeros(0, np.int64), np.zeros(0, np.int64)
    reaches = []  # in turns: the number of series that were named before
    for source in sources:
        runs = [_runs(keys, cells) for cells in parquet.cells(source, keys)]
        hashes, counts = map(np.concatenate, zip(*runs, strict=True))
        hashes, firsts, which = np.unique(hashes, return_index=True, return_inverse=True)
        new = np.flatnonzero(known.searchsorted(hashes) == known.searchsorted(hashes, "right"))
        at = known.searchsorted(hashes[new])
        turns = np.insert(turns, at, len(known) + firsts[new].argsort().argsort())
        known, rows = np.insert(known, at, hashes[new]), np.insert(rows, at, 0)
        own = known.searchsorted(hashes)
        rows[own] += np.bincount(which, counts).astype(np.int64)
        reaches.append((turns[own].min(), turns[own].max()))
    lengths = np.bincount(turns, rows)
    places = (np.cumsum(lengths) - lengths / 2) / lengths.sum()
    return known, places[turns], places[np.array(reaches)]


def _runs(keys: list[str], cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """The hash and length of each run of rows of one series. Spellings that reading may join hash alike."""
    from pandas.util import hash_array

    if lacking := [key for key in keys if key not in cells]:
        raise InputError(f"The column {lacking[0]!r} is not in every file.")
    hashes = np.zeros(len(cells[keys[0]]), np.uint64)
    for key in keys:
        labels = cells[key].dictionary_encode("encode")
        words = pc.utf8_lower(pc.utf8_normalize(labels.dictionary.cast(pa.string()).fill_null(""), "NFKD"))
        words = pc.utf8_trim(pc.replace_substring_regex(words, r"[\s_\-\x00]+", "_"), "_.")
        own = hash_array(words.to_numpy(zero_copy_only=False), categorize=False)
        hashes = hashes * GOLDEN + own[to_numpy(labels.indices)]
    firsts = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
    return hashes[firsts], np.diff(firsts, append=len(hashes))


def _kept(keys: list[str], known: np.ndarray, own: np.ndarray, cells: Cells) -> Cells:
    hashes, counts = _runs(keys, cells)
    places = np.minimum(known.searchsorted(hashes), len(known) - 1)
    if (known[places] != hashes).any():
        raise InputError("The files changed while they were read.")
    rows = from_numpy(np.flatnonzero(own[places].repeat(counts)))
    return {name: column.take(rows) for name, column in cells.items()}
