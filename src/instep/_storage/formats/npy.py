"""NumPy's .npy: uint8 of (height, width, samples). The samples are interleaved, so any one needs all."""

import io
import math
from collections.abc import Iterator
from tokenize import TokenError
from typing import IO

from numpy.lib import format as npy_format

from instep._storage.formats.content import Content
from instep._storage.stores.reader import PAGE, Damaged, Reader, check_sample_count


def write(file: IO[bytes], content: Content) -> None:
    shape = content.height, content.width, content.samples
    npy_format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    for chunk in content.chunks(content.total_bytes):
        file.write(chunk)


def read(source: Reader, wanted: range, samples: int) -> Iterator[int]:
    head = source.read(0, min(PAGE, source.size), source.size if wanted else 0)
    check_array(head, source.size, samples)
    if wanted:
        source.pass_over(len(head), source.size)
        yield len(wanted)


def check_array(head: bytes, size: int, samples: int) -> None:
    """Check an array of `size` bytes by its first ones. Its values are never loaded, nor unpickled."""
    file = io.BytesIO(head)
    try:
        old = npy_format.read_magic(file) == (1, 0)
        shape, _, dtype = (npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0)(
            file
        )
    except (ValueError, SyntaxError, TokenError) as error:
        raise Damaged(f"is cut short or is not a NumPy array ({error})") from error
    if dtype.hasobject:
        raise Damaged("holds pickled Python objects, where an array of numbers is expected")
    needed = file.tell() + math.prod(shape) * dtype.itemsize
    if size < needed:
        raise Damaged(f"is cut short: its array has {size:,} bytes, and needs {needed:,}")
    check_sample_count(shape[-1] if len(shape) > 2 else 1, samples)
