"""A Parquet file ends with its metadata, the metadata's length in four bytes, and PAR1.

pyarrow reads it too, but keeps the bytes to itself, and always fetches 64 KiB.
"""

from collections.abc import Callable

_MOST_BYTES = 1 << 30


def read_footer(read: Callable[[int, int], bytes], size: int, first_read: int = 8) -> bytes | None:
    """A file of only the footer, or None if there is none. `read(start, count)` gives the file's bytes."""
    tail = read(max(0, size - first_read), min(size, first_read))
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(b"PAR1") or length + 4 > size:
        return None
    if length > _MOST_BYTES:
        raise OSError("its footer is over 1 GiB. Write the file with fewer, larger row groups")
    return b"PAR1" + (tail[-length:] if length <= len(tail) else read(size - length, length))
