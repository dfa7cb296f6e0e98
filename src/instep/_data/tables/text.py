"""A text file's encoding and separator, and its bytes in chunks that end with a row."""

import codecs
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._data.limits import MAX_LINE_BYTES
from instep._data.numbers import looks_numeric
from instep._data.sources.files import Source

FIRST_BYTES = 1 << 19
CHUNK_BYTES = 1 << 21
# Left to choose among all encodings, detectors take a table's one accent for another alphabet's letter.
_NARROW = ["utf_8", "cp1252", "latin_1"]
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, in which digits and separators have zero bytes."""
    if head.count(0) <= len(head) / 8:
        return None
    from charset_normalizer import from_bytes

    match = from_bytes(head, cp_isolation=_WIDE, threshold=1).best()
    return match.encoding if match else None


def is_text(head: bytes) -> bool:
    return sum(byte < 9 or 13 < byte < 27 for byte in head) <= len(head) / 50 or bool(wide_encoding(head))


def decoded(content: bytes) -> str:
    if content.isascii():
        return content.decode()
    from charset_normalizer import from_bytes

    matches = from_bytes(content, cp_isolation=_NARROW, threshold=math.inf, preemptive_behaviour=False)
    return str(min(matches, key=lambda match: min(map(_NARROW.index, match.could_be_from_charset))))


def find_separator(lines: list[str]) -> str:
    """A space stands for any run of spaces and tabs, and a table of one column gets a semicolon."""
    lines = [line.strip("\r\n") for line in lines if line.strip()] or [""]
    if named := re.fullmatch(r'"?sep=([!#-/:-@^|~ \t])"?\s*', lines[0]):  # as Excel writes it
        return named[1]
    if (
        "," not in lines[0]
        and all(re.fullmatch(r"[-+\d.]*,?\d*", line) for line in lines[1:])
        and not lines[0][:1].isdigit()
    ):
        return ";"  # decimal commas below one name
    # Titles and legends would mislead it, so it is shown the lines that have the most numbers.
    starts = [line[:300] for line in lines[:: 1 + len(lines) // 100] + lines[-2:] if not line.startswith("#")]
    counts = {start: len(re.findall(r"\d+", start)) for start in starts}
    most = sorted(counts, key=counts.__getitem__, reverse=True)[:6]
    sample = [line for line in most if 2 * counts[line] >= counts[most[0]]]
    spaced = sum(len(line.split()) > 1 and not looks_numeric(line.strip()) for line in sample)
    return _detected("\n".join(map(_outline, sample))) or (" " if 2 * spaced > len(sample) else ";")


def _outline(line: str) -> str:
    """The line with 1 for whatever has a digit, so that units, dates and quotes count for no separator."""
    line = re.sub(r'"[^"]*("|$)', "1", line)
    line = re.sub(r"\d(,\d{3}){2,}", "1", line) if re.search(r"[;\t|]", line) else line
    return re.sub(r"[^,;\t|]+", lambda run: "1" if re.search(r"\d", run[0]) else "a", line)


@lru_cache(64)
def _detected(sample: str) -> str | None:
    if sole := re.fullmatch(r"([1a]([,;\t|])[1a](?:\2[1a])*)(?:\n\1)*", sample):
        return sole[2]  # there is no choice to make, and the detector takes longer to import than a forecast
    from clevercsv import Detector

    dialect = Detector().detect(sample, list(",;\t|"), method="consistency") if sample else None
    return dialect.delimiter if dialect else None


def whole_text(source: Source, encoding: str | None) -> str:
    return decoded(b"".join(utf8_blocks(source, encoding)))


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
        raise InputError(
            f"{setting('encoding')} {encoding!r} is unknown. Give a name such as cp1251."
        ) from error
    except UnicodeError as error:
        raise InputError(
            f"{source} is truncated, or is not {encoding} text. Name its {setting('encoding')}."
        ) from error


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
