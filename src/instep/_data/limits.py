"""The sizes past which input is refused. docs/data.md lists them."""

from instep._base.errors import InputError

MAX_COLUMNS = 100_000
MAX_ROWS = 2_000_000_000
MAX_FILES = 200_000
MAX_LINE_BYTES = 8 << 20
MAX_SHEET_CELLS = 20_000_000
MAX_NODES = 10_000
MAX_MAGNITUDE = 1e150  # its square is finite

# Measurements compress 3 to 50 times. Deflate can reach 1,000, and other codecs far more.
MAX_EXPANSION = 250
ANY_EXPANSION_BYTES = 64 << 20


def check_expansion(where: object, stored: int, expanded: int, times: int = 1) -> None:
    """`times` loosens the limit for formats in which a constant column takes next to no space."""
    if expanded > times * max(ANY_EXPANSION_BYTES, MAX_EXPANSION * stored):
        raise InputError(
            f"{where} expands to more than {times * MAX_EXPANSION:,} times its size, which is the limit. "
            "If it is real data, store it uncompressed."
        )


def check_shape(where: object, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{where} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Time must run down the rows, with a column for each signal."
        )
    if rows > MAX_ROWS:
        raise InputError(f"{where} has {rows:,} rows, and the limit is {MAX_ROWS:,}. Give a part of it.")
