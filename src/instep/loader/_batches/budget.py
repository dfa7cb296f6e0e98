"""How a memory budget is divided.

Two windows are alive at a time: one being handed out, and one being shuffled column by column. The columns
being shuffled need a second copy. What remains is spare, for rows decoded ahead of their window.
"""

import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from instep._base.errors import InputError
from instep.loader._columns import Column

LEAST_BYTES = 1 << 20
LEAST_HELD_BYTES = 50 * 10**6  # Arrow needs some 30 MB to decode Parquet, however few the rows
# Arrow's own allocator is the faster, and keeps some 150 MB of freed pages.
ROOMY_BYTES = 500 * 10**6
_THREAD_BYTES = 10 * 10**6  # a thread's pages and dictionaries, which only Arrow's own allocator can hold
_FIXED_BYTES = 15 * 10**6  # Arrow's code and the footers
_LIVE_SHARE = 0.5  # the allocator keeps freed pages: the process grows by nearly twice what is in use
_INDEX_BYTES = 16  # a row's share of the tables that place it
_MOST_WINDOW_ROWS = 1 << 19  # a column of them stays in cache, and more would mix little better


def parse_bytes(size: Any) -> int:
    """Bytes from a number, or from text such as "512MB" or "2 GiB"."""
    found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    if not found:
        raise InputError(f"memory is {size!r}. Give a number of bytes, or a size such as '512MB' or '2GiB'.")
    number, unit, binary = found.groups()
    count = int(float(number) * (1024 if binary else 1000) ** (" kmgt".index(unit or " ")))
    if count < LEAST_BYTES:
        raise InputError(f"memory is {count} bytes, and the least is 1 MiB. Give a unit, as in '512MB'.")
    return count


def allocator(memory: int) -> pa.MemoryPool:
    """Of the frugal ones jemalloc is the better: glibc's heap grows to several times what is in use."""
    if memory >= ROOMY_BYTES:
        return pa.default_memory_pool()
    return (
        pa.jemalloc_memory_pool() if "jemalloc" in pa.supported_memory_backends() else pa.system_memory_pool()
    )


def window_rows(memory: int, columns: Sequence[Column]) -> int:
    fitting = int(memory / 8 / (sum(column.row_bytes for column in columns) + _INDEX_BYTES))
    return max(1, min(fitting, _MOST_WINDOW_ROWS))


def affordable_threads(memory: int, threads: int) -> int:
    return max(1, min(threads, memory // (4 * _THREAD_BYTES)))


def spare_bytes(memory: int, columns: Sequence[Column], rows_held: int, threads: int) -> float:
    widths = sorted((column.row_bytes for column in columns), reverse=True)
    in_use = rows_held * (2 * (sum(widths) + _INDEX_BYTES) + sum(widths[:threads]))
    return max(memory / 16, (memory - _FIXED_BYTES - threads * _THREAD_BYTES) * _LIVE_SHARE - in_use)
