"""The flags that say how to read data, shared by every command that reads it."""

import argparse
from dataclasses import fields

from instep._data.options import CHOICES, DEFAULT_MAX_GAP, ReadOptions

_FLAGS = {
    "time-column": ("NAME", "the column of times; DATE,TIME for two; none to take rows in their order"),
    "series-column": ("NAME", "the column that tells series apart, such as a station; A,B for two"),
    "columns": ("A,B,...", "the columns to forecast (default: every numeric one)"),
    "graph": ("FILE", "a CSV of from,to,cost, a matrix in .mat or .npy, or nearest for weather stations"),
    "resample": ("PERIOD", "average the observations in each period, such as 15min, 1h, 1d or 1mo"),
    "max-gap": ("ROWS", f"fill gaps up to this long; a longer one splits its series ({DEFAULT_MAX_GAP})"),
    "timezone": ("ZONE", "the zone of times that have no offset, such as Europe/Berlin"),
    "date-order": (None, "how to read a date such as 03/04/2024"),
    "decimal": ("MARK", "the decimal mark, . or ,"),
    "missing-values": ("A,B,...", "more spellings of a missing value, such as --missing-values=-9999"),
    "encoding": ("NAME", "of text that is not UTF-8, UTF-16 or Windows-1252"),
    "sheet": ("NAME", "the sheet of an Excel workbook"),
    "cache": (None, "convert once to a memory-mapped cache (auto: when the data is large)"),
}


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "reading data", "Each is found from the data where that is unambiguous."
    )
    for flag, (metavar, text) in _FLAGS.items():
        choices, kind = CHOICES.get(flag.replace("-", "_")), int if flag == "max-gap" else str
        group.add_argument(f"--{flag}", metavar=metavar, type=kind, choices=choices, help=text)


def read_options(args: argparse.Namespace) -> ReadOptions:
    return ReadOptions(**{field.name: getattr(args, field.name, None) for field in fields(ReadOptions)})
