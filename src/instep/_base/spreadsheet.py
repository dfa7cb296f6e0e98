"""CSV files in which text stays text when a spreadsheet opens them."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from instep._base.files import replacing

FORMULA_START = r"^(\s*[-=+@]|[\t\r])"


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with (
        replacing(path) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        csv.writer(file).writerows([inert(value) for value in row] for row in (header, *rows))


def inert(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    runs = (
        isinstance(value, str) and re.match(FORMULA_START, value) and not re.fullmatch(r"[+-][\d.]+", value)
    )
    return f"'{value}" if runs else value
