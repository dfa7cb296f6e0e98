"""NumPy's .npz: a zip of `x`, laid out as in npy.py, and the labels `y`."""

import struct
import zlib
from collections.abc import Iterator
from typing import IO
from zipfile import ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import numpy as np
from fastcrc.crc32 import iso_hdlc as crc32

from instep._storage.formats import npy
from instep._storage.formats.content import Content
from instep._storage.stores.reader import PAGE, Corrupt, Damaged, Reader

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field that follow


def write(file: IO[bytes], content: Content) -> None:
    # A bare ZipInfo has a fixed date, so the same seed gives the same bytes.
    with ZipFile(file, "w") as archive:
        with archive.open(ZipInfo("x.npy"), "w", force_zip64=True) as member:
            npy.write(member, content)
        with archive.open(ZipInfo("y.npy"), "w", force_zip64=True) as member:
            np.save(member, np.zeros(content.samples, np.int64))


def read(source: Reader, wanted: range, samples: int) -> Iterator[int]:
    try:
        with ZipFile(source.as_file()) as archive:
            if "x.npy" not in archive.namelist():
                raise Damaged("holds no array named x")
            entry = archive.getinfo("x.npy")
            if entry.compress_type == ZIP_STORED:
                _read_stored(source, entry, samples, whole=bool(wanted))
            else:
                with archive.open(entry) as member:
                    npy.check_array(member.read(PAGE), entry.file_size, samples)
                    while wanted and member.read(source.transfer_size):
                        pass
    except (BadZipFile, EOFError, RuntimeError, UnicodeError, zlib.error) as error:
        raise Damaged(f"is cut short, corrupt or not an npz ({error})") from error
    if wanted:
        yield len(wanted)


def _read_stored(source: Reader, entry: ZipInfo, samples: int, *, whole: bool) -> None:
    """What zipfile would do, without its two copies and with a checksum that is four times as fast."""
    if entry.header_offset < 0:
        raise BadZipFile("its start is missing")
    until = entry.header_offset + entry.file_size if whole else 0
    header = source.read(entry.header_offset, _LOCAL_HEADER.size, until)
    start = entry.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(header))
    head = source.read(start, min(PAGE // 2, entry.file_size))
    npy.check_array(head, entry.file_size, samples)
    rest = start + len(head), start + entry.file_size
    if whole and source.verify:
        if source.pass_over(*rest, checksum=crc32, crc=crc32(head)) != entry.CRC:
            raise Corrupt("is corrupt: x fails its checksum")
    elif whole:
        source.pass_over(*rest)
