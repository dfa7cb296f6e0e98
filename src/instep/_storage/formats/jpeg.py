"""JPEG: one sample, a plain grey image with the random bytes in its comments.

An encoded picture of noise would be much smaller than the sample that it stands for. This file has the
sample's size, and any decoder opens it.
"""

from collections.abc import Iterator
from typing import IO

from instep._storage.formats.content import Content
from instep._storage.stores.reader import Damaged, Reader, check_sample_count

_START, _END = b"\xff\xd8", b"\xff\xd9"
_COMMENT, _QUANTIZERS, _FRAME, _HUFFMAN, _SCAN = 0xFE, 0xDB, 0xC0, 0xC4, 0xDA
_COMMENT_BYTES = 2**16 - 8
# Ours, and JFIF's. DLIO's own files may be bare random bytes, of which nothing can be checked.
_IMAGES = (_START + b"\xff\xfe", _START + b"\xff\xe0")


def write(file: IO[bytes], content: Content) -> None:
    file.write(_START)
    for done in range(0, content.total_bytes, _COMMENT_BYTES):
        file.write(_segment(_COMMENT, content.take(min(_COMMENT_BYTES, content.total_bytes - done))))
    size = content.height.to_bytes(2) + content.width.to_bytes(2)
    only_zero = b"\x01" + bytes(16)  # a table with one code, of one bit, for the value 0
    file.write(_segment(_QUANTIZERS, b"\x00" + b"\x01" * 64))
    file.write(_segment(_FRAME, b"\x08" + size + b"\x01\x01\x11\x00"))
    file.write(_segment(_HUFFMAN, b"\x00" + only_zero + b"\x10" + only_zero))
    file.write(_segment(_SCAN, b"\x01\x01\x00\x00\x3f\x00"))
    blocks = -(-content.height // 8) * -(-content.width // 8)  # Each is two bits: no change, and its end.
    file.write(bytes(-(-blocks // 4)) + _END)


def read(source: Reader, wanted: range, samples: int) -> Iterator[int]:
    check_sample_count(1, samples)
    until = source.size if wanted else 0
    head = source.read(0, 4, until)
    if wanted:
        source.pass_over(len(head), source.size - len(_END), until)
    if source.read(source.size - len(_END), len(_END)) != _END and head in _IMAGES:
        raise Damaged("is cut short: it lacks the mark that ends a JPEG")
    if wanted:
        yield 1


def _segment(kind: int, body: bytes | memoryview) -> bytes:
    return bytes([0xFF, kind]) + (len(body) + 2).to_bytes(2) + body
