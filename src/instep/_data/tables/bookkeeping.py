"""Numbers that measure nothing: record counters, station numbers, quality flags and other times."""

import re

import numpy as np
import pyarrow as pa

from instep._data.names import UNNAMED, plain
from instep._data.numbers import Style, parse_numbers
from instep._data.series.keys import IDENTIFIER
from instep._data.tables.cells import Cells
from instep._data.tables.time_columns import TimeColumns, are_digit_dates, bound_of

IDENTIFIES = "an identifier"
_COUNTER = re.compile(
    r"(index|idx|row|line|rec|record|seq|sequence|scan|sample|obs|entry|instant|lfd\.?|s\.?|sr\.?|sl\.?|serial)?"
    r"_?(no\.?|nr\.?|nbr|num|number|#)?"
)
_FLAG = re.compile(r"(^|_)(qc|qf|qn|qa|qflag|flag|flags|qual)(_|\d*$)|^(data_)?quality(_(code|level))?$")
_FLAG_OF = re.compile(r"(.+?)_?(q|quality(_code)?|status|cd|code|flag|qc)")
_MOST_FLAGS = 16


def bookkeeping(numeric: Cells, names: list[str], time: TimeColumns | None) -> dict[str, str]:
    """Why each is left out. The name suggests it, and the values must bear it out."""
    others = set(map(plain, names))
    found = {
        name: reason for name, column in numeric.items() if (reason := _reason(name, column, others, time))
    }
    if len(found) == len(numeric):  # then the flags are what the table is about
        return {name: reason for name, reason in found.items() if reason != "quality flags"}
    return found


def whole_numbers(column: pa.Array) -> np.ndarray | None:
    values = parse_numbers(column[:1000], Style())[0]
    values = values[np.isfinite(values)]
    return values if len(values) and not (values % 1).any() else None


def _are_years(column: pa.Array) -> bool:
    """With a fraction, as in 1958.208."""
    values = parse_numbers(column[:50], Style())[0]
    return bool(
        len(values) > 2 and ((values > 1500) & (values < 2200)).all() and (np.abs(np.diff(values)) < 1).all()
    )


def _reason(name: str, column: pa.Array, others: set[str], time: TimeColumns | None) -> str | None:
    word, unnamed = plain(name), name.startswith((UNNAMED, "__index_level_"))
    if time and re.search("time|dat[eu]|start|end|begin|from|to", word):
        paired = time.number and bound_of(name) == "end" and bound_of(time.number) == "start"
        if paired or are_digit_dates(column) or (re.search("dat[eu]", word) and _are_years(column)):
            return "another time"
    counter, identifier = (
        unnamed or _COUNTER.fullmatch(word),
        IDENTIFIER.fullmatch(word) or re.search("[a-z]I[Dd]$", name),
    )
    flag = _FLAG.search(word) or ((own := _FLAG_OF.fullmatch(word)) and own[1] in others)
    tally = word in ("counter", "cnt", "n", "i")  # or else a count of something
    if not (counter or tally or identifier or flag) or (values := whole_numbers(column)) is None:
        return None
    steps = np.diff(values)
    if tally:
        return "row numbers" if len(steps) > 9 and (np.abs(steps) == 1).all() and np.ptp(steps) == 0 else None
    # NO is also nitric oxide. A logger starts again at 0 now and then, and a table may have the newest first.
    if counter and (
        not name[0].isalpha() or len(values) < 2 or max(np.mean(steps >= 1), np.mean(steps == -1)) > 0.9
    ):
        return "row numbers"
    return (
        IDENTIFIES
        if identifier
        else "quality flags"
        if flag and len(np.unique(values)) <= _MOST_FLAGS
        else None
    )
