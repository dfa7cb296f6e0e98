"""The labels that name series, tidied, compared and sorted all at once: there may be millions."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress, count, groupby, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instep._data.arrow_numpy import from_texts, to_numpy

_UNTIDY = r"[^ -~]|^ | $"


@dataclass
class Labels:
    codes: np.ndarray  # for each row, its place in `names`
    names: list[Any]


def unified(chunks: list[pa.DictionaryArray]) -> Labels:
    names: list[Any] = []
    places = []  # for each chunk, where its dictionary's entries lie in `names`. A null comes last
    for _, alike in groupby(chunks, key=lambda chunk: chunk.type):
        dictionaries = [chunk.dictionary for chunk in alike]
        joined = pa.chunked_array(dictionaries).dictionary_encode("encode").combine_chunks()
        found = to_numpy(joined.indices) + len(names)
        names += [*_tidied(joined.dictionary), ""]
        each = np.split(found, np.cumsum([len(own) for own in dictionaries[:-1]], dtype=np.int64))
        places += [np.append(own, np.int32(len(names) - 1)) for own in each]

    def rows() -> Iterator[np.ndarray]:
        return (own[to_numpy(c.indices, null=len(own) - 1)] for c, own in zip(chunks, places, strict=True))

    occur = np.zeros(len(names), bool)
    for own in rows():
        occur[own] = True
    code_of = dict(zip(dict.fromkeys(compress(names, occur.tolist())), count()))
    lookup = np.fromiter(map(code_of.get, names, repeat(0)), np.min_scalar_type(len(code_of)), len(names))
    return Labels(np.concatenate([lookup[own] for own in rows()]), list(code_of))


def _tidied(labels: pa.Array) -> list[Any]:
    names = labels.to_pylist()
    if pa.types.is_string(labels.type):
        untidy = to_numpy(pc.match_substring_regex(labels, _UNTIDY), null=True)
    else:
        untidy = np.full(len(names), not pa.types.is_integer(labels.type) or labels.null_count > 0)
    for place in np.flatnonzero(untidy).tolist():
        names[place] = _tidy(names[place])
    return names


def _tidy(name: Any) -> Any:
    if isinstance(name, str):
        return unicodedata.normalize("NFC", name).replace("\xa0", " ").strip(" \t\r\n\0")
    if isinstance(name, float) and name.is_integer():
        return int(name)
    return name if type(name) is int else "" if name is None or name != name else str(name)


def spelled_alike(names: Iterable[Any]) -> list[str]:
    """Equal for names that differ only as `names.plain` allows, or in a final full stop."""
    texts = map(str.strip, map(partial(unicodedata.normalize, "NFKC"), map(str, names)))
    joined = map(partial(re.compile(r"[\s_\-]+").sub, "_"), map(str.casefold, texts))
    return list(map(str.rstrip, joined, repeat(".")))


def natural_order(names: list[str]) -> np.ndarray:
    """The places of the names, sorted as `natural_key` does: item2 before item10."""
    keys, width = from_texts(list(map(str.casefold, names))), 8
    while width < 100 and pc.any(pc.match_substring_regex(keys, f"[0-9]{{{width + 1}}}")).as_py():
        width *= 2
    keys = pc.replace_substring_regex(keys.cast(pa.large_string()), "[0-9]{1,100}", f"\1{'0' * width}\\0")
    keys = pc.replace_substring_regex(keys, f"\x010*([0-9]{{{width}}})", "\1\\1")
    both = pa.RecordBatch.from_arrays([keys, from_texts(names)], ["key", "name"])
    order = pc.sort_indices(both, sort_keys=[("key", "ascending"), ("name", "ascending")])
    return to_numpy(order).astype(np.int64)
