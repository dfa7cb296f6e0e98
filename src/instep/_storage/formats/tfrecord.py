"""TFRecord: each record is a length, its checksum, an Example{image, size}, and its checksum."""

import struct
from collections.abc import Iterator
from typing import IO

from fastcrc.crc32 import iscsi as crc32c

from instep._storage.formats.content import Content
from instep._storage.stores.reader import Corrupt, Damaged, Reader, check_sample_count

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_FRAME = _HEADER.size + _FOOTER.size


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, start: bytes, to_follow: int = 0) -> bytes:
    """A length-delimited protobuf field, of which the last `to_follow` bytes are written later."""
    return _varint(number << 3 | 2) + _varint(len(start) + to_follow) + start


def _example_up_to_image(image_bytes: int, side: int) -> bytes:
    """Example.features(1) holds entries(1) of key(1) and Feature(2): a bytes_list(1) or an int64_list(3)."""
    size = _field(1, _field(1, b"size") + _field(2, _field(3, _field(1, _varint(side)))))
    feature = _field(1, _field(1, b"", image_bytes), image_bytes)
    image = _field(1, _field(1, b"image") + _field(2, feature, image_bytes), image_bytes)
    return _field(1, size + image, image_bytes)


def write(file: IO[bytes], content: Content) -> None:
    start = _example_up_to_image(content.sample_bytes, content.side)
    length = len(start) + content.sample_bytes
    header = _HEADER.pack(length, _masked(crc32c(length.to_bytes(8, "little"))))
    for _ in range(content.samples):
        file.write(header + start)
        crc = crc32c(start)
        for chunk in content.chunks(content.sample_bytes):
            crc = crc32c(chunk, crc)
            file.write(chunk)
        file.write(_FOOTER.pack(_masked(crc)))


def read(source: Reader, wanted: range, samples: int) -> Iterator[int]:
    if not wanted:
        _check_end(source, _offset_of(source, samples, samples), samples)
        return
    at = reported_at = _offset_of(source, wanted.start, samples) if wanted.start else 0
    until = source.size * wanted.stop // samples
    complete = 0
    for record in wanted:
        if at - reported_at >= source.transfer_size:
            yield complete
            complete, reported_at = 0, at
        start = at + _HEADER.size
        stop = start + _length_at(source, at, record, samples, until)
        if source.verify:
            crc = source.pass_over(start, stop, until, crc32c)
            if _FOOTER.pack(_masked(crc)) != source.read(stop, _FOOTER.size, until):
                raise Corrupt(f"is corrupt: record {record}, at byte {at:,}, fails its checksum")
        else:
            source.pass_over(start, stop + _FOOTER.size, until)
        at = stop + _FOOTER.size
        complete += 1
    if wanted.stop == samples:
        _check_end(source, at, samples)
    yield complete


def _length_at(source: Reader, at: int, record: int, samples: int, until: int = 0) -> int:
    if at == source.size:
        check_sample_count(record, samples)
    header = source.read(at, _HEADER.size, until)
    length, crc = _HEADER.unpack(header)
    if crc != _masked(crc32c(header[:8])):
        raise Damaged(f"is corrupt, compressed or not a tfrecord: no record starts at byte {at:,}")
    return length


def _offset_of(source: Reader, record: int, samples: int) -> int:
    first = _FRAME + _length_at(source, 0, 0, samples)
    if first * samples == source.size:  # as generated: all of one size
        return first * record
    at = 0
    for passed in range(record):
        at += _FRAME + _length_at(source, at, passed, samples)
    return at


def _check_end(source: Reader, end: int, samples: int) -> None:
    if end > source.size:
        raise Damaged(f"is cut short: it has {source.size:,} bytes, and needs {end:,}")
    if end < source.size:
        raise Damaged(f"goes on after {samples:,} samples, which is what dataset.num_samples_per_file gives")
