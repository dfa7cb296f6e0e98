"""Inputs that are written as text: numbers, truth values or categories, as the whole column shows."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError
from instep._base.files import natural_key
from instep._base.spelling import setting
from instep._data.names import plain
from instep._data.numbers import MISSING, Style, parse_number
from instep._data.series.labels import unified

_TRUTH = {"true": 1, "yes": 1, "t": 1, "y": 1, "wahr": 1, "false": 0, "no": 0, "f": 0, "n": 0, "falsch": 0}
# Fewer than for numbers: "none" and "-" are what people call a day with no event.
_BLANK = {"", "na", "n/a", "nan", "null", "<na>", "#n/a"}
_MOST_NUMBERED = 30  # with more distinct numbers than this, a word among them is a mistake


@dataclass
class Texts:
    """One input's cells, in the rows where a table had them as text."""

    style: Style
    chunks: list[pa.DictionaryArray] = field(default_factory=list)
    rows: list[np.ndarray] = field(default_factory=list)


@dataclass
class Encoded:
    categories: list[str] | None = None
    unseen: dict[str, int] = field(default_factory=dict)  # the first row of each that training never saw


def encode(column: np.ndarray, texts: Texts, place: str, trained: list[str] | None, guess: bool) -> Encoded:
    """Write the texts' numbers into `column`. Unless to `guess`, they are categories just if `trained`."""
    rows, labels = np.concatenate(texts.rows), unified(texts.chunks)
    words = list(map(str, labels.names))
    numbers = [parse_number(word, texts.style) for word in words]
    figures = sum(number is not None and not np.isnan(number) for number in numbers)
    truths = [_TRUTH.get(word.lower(), number) for word, number in zip(words, numbers, strict=True)]
    if trained is None and None not in truths:
        column[rows] = np.array(truths, np.float64)[labels.codes]
        return Encoded()
    if trained is None and (figures > _MOST_NUMBERED or not guess):
        code = truths.index(None)
        raise InputError(
            f"{place} holds numbers{'' if guess else ' in training'}, and {words[code][:80]!r} in data row "
            f"{rows[np.argmax(labels.codes == code)] + 1:,}. Correct it, or name it with "
            f"{setting('missing_values')}."
        )

    # Another file may have had only numbers in this column.
    others = np.flatnonzero(~np.isnan(column))
    distinct, inverse = np.unique(column[others], return_inverse=True)
    rows, codes = np.append(rows, others), np.append(labels.codes, inverse + len(words))
    words += [f"{number:.15g}" for number in distinct]
    blank = _BLANK | (texts.style.missing - MISSING)
    if "NA" in (trained or ()) or (not trained and all(w.isupper() and len(w) < 6 for w in words if w)):
        blank -= {"na"}  # among EU and APAC, it is North America
    words = ["" if word.lower() in blank else word for word in words]
    counts: Counter[str] = Counter()
    for word, count in zip(words, np.bincount(codes, minlength=len(words)).tolist(), strict=True):
        counts[word] += count
    # Where most cells are blank, as in a column of holidays' names, that is what they say.
    found = [word for word in counts if word or 2 * counts[""] > len(codes)]
    categories = sorted(sorted(found), key=natural_key) if trained is None else trained
    code_of: dict[str, float] = {"": np.nan} | {plain(word): code for code, word in enumerate(categories)}
    code_of |= {word: code for code, word in enumerate(categories)}
    lookup = np.array([code_of.get(word, code_of.get(plain(word), -1)) for word in words], np.float64)
    column[rows] = lookup[codes]
    unseen = np.flatnonzero(lookup == -1)[:8]
    return Encoded(categories, {words[code]: int(rows[np.argmax(codes == code)]) for code in unseen})
