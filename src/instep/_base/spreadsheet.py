"""CSV files in which text stays text when a spreadsheet opens them."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from instep._base.files import replacing

FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with (
        replacing(path) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        csv.writer(file).writerows([_inert(value) for value in row] for row in (header, *rows))


def _inert(value: object) -> object:
    if isinstance(value, str) and (
        value.lstrip().startswith(FORMULA_STARTS) or value.startswith(("\t", "\r"))
    ):
        return f"'{value}"
    return value
