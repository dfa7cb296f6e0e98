"""A text file as UTF-8, in chunks that end with a row."""

import codecs
from collections.abc import Iterator
from itertools import chain

from instep._base.errors import InputError
from instep._data.limits import MAX_LINE_BYTES
from instep._data.sources import Source

FIRST_BYTES = 1 << 19
CHUNK_BYTES = 1 << 21
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, by the byte-order mark or by the zero in every other byte."""
    if encoding := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 3 and min(even, odd) < len(head) / 20:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def is_text(head: bytes) -> bool:
    controls = sum(byte < 9 or 13 < byte < 27 for byte in head)
    return bool(wide_encoding(head)) or controls <= len(head) / 50


def decoded(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def utf8_blocks(source: Source, encoding: str | None) -> Iterator[bytes]:
    """The file's blocks. Windows-1252 is left as it is, for `decoded`: it may show only on the last line."""
    blocks = source.blocks(CHUNK_BYTES, FIRST_BYTES)
    encoding = encoding or wide_encoding(source.head)
    if not encoding:
        yield next(blocks, b"").removeprefix(codecs.BOM_UTF8)
        yield from blocks
        return
    try:
        "".encode(encoding)
        texts = codecs.iterdecode(blocks, encoding)
        for text in chain([next(texts, "").removeprefix("\ufeff")], texts):
            yield text.encode()
    except LookupError as error:
        raise InputError(f"--encoding {encoding!r} is unknown. Give a name such as cp1251.") from error
    except UnicodeError as error:
        raise InputError(f"{source} is truncated, or is not {encoding} text. Name its --encoding.") from error


def row_chunks(source: Source, encoding: str | None) -> Iterator[bytes]:
    """Chunks of whole rows. The first has several rows, if the file has."""
    rest, started = b"", False
    blocks = utf8_blocks(source, encoding)
    block = next(blocks, None)
    while block is not None:
        following = next(blocks, None)
        cut = len(block) if following is None else _last_row_end(rest, block)
        if not cut and len(rest) + len(block) > MAX_LINE_BYTES:
            raise InputError(
                f"{source} has a line of more than {MAX_LINE_BYTES >> 20} MiB, which is the limit."
            )
        few = not started and len(rest) < MAX_LINE_BYTES and (rest + block).count(b"\n") < 20
        if following is not None and (few or not cut):
            rest += block
        else:
            yield b"".join([rest, memoryview(block)[:cut]])
            rest, started = block[cut:], True
        block = following


def _last_row_end(before: bytes, block: bytes) -> int:
    end = b"\n" if b"\n" in block else b"\r"
    last = cut = block.rfind(end, 0, len(block) - (end == b"\r")) + 1
    if b'"' in block or b'"' in before:
        quotes = before.count(b'"') + block.count(b'"', 0, cut)
        for _ in range(200):  # further back, an odd quote is a stray inch mark and not an open cell
            if quotes % 2 == 0 or not cut:
                return cut or last
            earlier = block.rfind(end, 0, cut - 1) + 1
            quotes, cut = quotes - block.count(b'"', earlier, cut), earlier
    return last
