"""Numbers as people write them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instep._data.arrow_numpy import from_numpy, from_texts, to_numpy
from instep._data.options import ReadOptions

MISSING = frozenset({
    "", "-", "--", "---", "\u2013", "\u2014", ".", "..", "...", "?", "*", "**", "***", "\\n", "na", "n/a",
    "n.a.", "n.a", "<na>", "nan", "-nan", "nat", "null", "(null)", "none", "nil", "missing", "no data", "n/d",
    "nd", "n/e", "k.a.", "#nv", "#n/a", "#na", "#n/a n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?",
    "#null!", "#wert!", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan",
})  # fmt: skip
# A currency before the number, or a unit after it. Letters need a space, lest 1A and 2B be numbers.
_UNIT = re.compile(r"[$€£¥]|(?<=\d)\s*[%‰°]\w*$|(?<=\d)\s+[^\W\d][\w/^·.]*$")
_EVIDENCE = {
    mark: re.compile(
        rf"\d?{own}(\d{{1,2}}|\d{{4,}})(\D|$)|(\d{{4}}|(^|[^\d.,])0?|{other}\d+){own}\d|{other}\d{{3}}{other}"
    )
    for mark, own, other in ((".", r"\.", ","), (",", ",", r"\."))
}


@dataclass(frozen=True)
class Style:
    """How one column writes its numbers."""

    decimal: str | None = None  # None: no cell so far has had a mark
    unit: str = ""
    missing: frozenset[str] = MISSING


def number_style(decimal: str | None, options: ReadOptions) -> Style:
    words = {word.lower() for word in options.missing_values or ()}
    return Style(decimal, missing=MISSING | words if words else MISSING)


class AmbiguousMark(Exception):
    """args: a cell such as 1,234, which nothing shows to be 1234 or 1.234."""


def parse_number(text: str, style: Style) -> float | None:
    """NaN for a missing value, and None for text that is no number."""
    text = _normal(text)
    if text.lower() in style.missing:
        return np.nan
    if style.unit:
        text = text.replace(style.unit, "", 1).strip()
    if text[:1] == "(" and text[-1:] == ")":
        text = "-" + text[1:-1].strip()
    elif text[-1:] == "-":
        text = "-" + text[:-1].strip()
    if match := _grammar(style.decimal or ".").fullmatch(text):
        whole = re.sub(r"\D", "", match["whole"] or "0")
        return float(f"{match['sign']}{whole}.{match['fraction'] or 0}e{match['power'] or 0}")
    return float(text) if re.fullmatch(r"[+-]?inf(inity)?", text, re.ASCII | re.IGNORECASE) else None


def parse_numbers(cells: pa.Array, style: Style) -> tuple[np.ndarray, np.ndarray]:
    """`parse_number` of each cell, with NaN for None; and the rows where it gave None."""
    none = np.empty(0, np.int64)
    if not pa.types.is_string(cells.type):
        values = to_numpy(cells if cells.type == pa.float64() else cells.cast(pa.float64(), safe=False))
        return without_codes(values, style), none
    plain = cells
    if style.decimal == ",":
        plain = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
    if (floats := as_floats(plain)) is not None:
        return without_codes(floats, style), none
    plain = pc.ascii_trim_whitespace(plain)
    simple = pc.match_substring_regex(plain, r"^-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?$")
    simple = to_numpy(simple, null=False)
    values = np.empty(len(cells))
    values[simple] = to_numpy(plain.filter(from_numpy(simple)).cast(pa.float64()))
    others = cells.filter(from_numpy(~simple)).dictionary_encode()
    parsed = [parse_number(text, style) for text in others.dictionary.to_pylist()]
    indices = to_numpy(others.indices, null=len(parsed))
    values[~simple] = np.array([*parsed, None], np.float64)[indices]
    bad = np.array([number is None for number in [*parsed, 0]])[indices]
    return without_codes(values, style), np.flatnonzero(~simple)[bad]


def as_floats(cells: pa.Array) -> np.ndarray | None:
    """The cells, if all are plain numbers. A failing cast is slow, so a few are tried first."""
    try:
        if len(cells) > 2000:
            cells[:50].cast(pa.float64())
        return to_numpy(cells.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def sample_cells(cells: pa.Array, missing: frozenset[str], most: int = 100) -> list[str]:
    """Cells from all along a column of text, leaving out those that are missing."""
    present = pc.invert(pc.is_in(pc.ascii_lower(pc.ascii_trim_whitespace(cells)), _texts(missing)))
    cells = cells.filter(present).drop_null()
    places = np.unique(np.linspace(0, len(cells) - 1, min(most, len(cells))).astype(np.int64))
    return [text for text in map(_normal, cells.take(from_numpy(places)).to_pylist()) if text]


def has_mark(cells: pa.Array, mark: str) -> bool:
    return pa.types.is_string(cells.type) and bool(pc.any(pc.match_substring(cells, mark)).as_py())


def looks_numeric(text: str) -> bool:
    unit = _UNIT.search(text)
    styles = (Style(mark, unit[0].strip() if unit else "", frozenset()) for mark in ".,")
    return any(parse_number(text, style) is not None for style in styles)


def shared_unit(cells: list[str]) -> str:
    """The currency or unit that most of these cells have."""
    units = Counter(match[0].strip() if (match := _UNIT.search(cell)) else "" for cell in cells)
    return units.most_common(1)[0][0] if units else ""


def evident_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark, if these cells show it: 1,5 and 1.234,567 do, and 1,234 does not."""
    votes = Counter(mark for cell in cells for mark, evidence in _EVIDENCE.items() if evidence.search(cell))
    return votes.most_common(1)[0][0] if votes else None


def assumed_mark(cells: list[str], separator: str) -> str | None:
    """The decimal mark of a column whose marks all have three digits after them, in a file with no others."""
    marked = [cell for cell in cells if "," in cell or "." in cell]
    if not marked:
        return None
    # Fixed decimals would mark every cell. Thousands mark only the large ones.
    some_bare = len(marked) < len(cells)
    if "," not in marked[0]:
        if separator not in (",", "") and some_bare:
            raise AmbiguousMark(marked[0])
        return "."
    if separator == ";" and not some_bare:
        return ","
    if separator == "," and some_bare:
        return "."
    raise AmbiguousMark(marked[0])


def _normal(text: str) -> str:
    if not text.isascii():
        # NFKC would make 102 of 10², so superscripts are kept apart.
        text = re.sub(
            "[^\u00b2\u00b3\u00b9\u2070-\u209f]+", lambda run: unicodedata.normalize("NFKC", run[0]), text
        )
        text = re.sub("[\u2212\u2013](?=.)", "-", text).replace("\u2019", "'")
    return text.strip(" \t\r\n\0\u200b\ufeff")


@cache
def _grammar(decimal: str) -> re.Pattern[str]:
    """With "?" for the mark, only numbers that read the same with either mark, or a plain point."""
    groups = {".": r"(?:,\d\d){0,4}[, ']\d{3}", ",": r"[. ']\d{3}", "?": r"[ ']\d{3}"}[decimal]
    mark = decimal.replace("?", ".")
    return re.compile(
        rf"(?P<sign>[+-]?)(?=[{mark}]?\d)(?P<whole>[1-9]\d{{0,2}}(?:{groups})+|\d*)"
        rf"(?:[{mark}](?P<fraction>\d*))?(?:[eE](?P<power>[+-]?\d+))?",
        re.ASCII,
    )


@cache
def _texts(words: frozenset[str]) -> pa.Array:
    return from_texts(sorted(words))


def without_codes(values: np.ndarray, style: Style) -> np.ndarray:
    """NaN for the numbers that the user says are missing, however they are spelled."""
    if style.missing is MISSING:
        return values
    codes = [parse_number(word, Style(style.decimal)) for word in style.missing - MISSING]
    return np.where(np.isin(values, [code for code in codes if code is not None]), np.nan, values)
