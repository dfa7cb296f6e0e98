"""HDF5: `records`, uint8 of (samples, height, width), and `labels`."""

from collections.abc import Iterator
from typing import IO

import numpy as np

from instep._base.extras import require
from instep._storage.formats.content import Content
from instep._storage.stores.reader import Damaged, Reader, check_sample_count

h5py = require("h5py", extra="hdf5", purpose="The hdf5 format")
_WRITE_BYTES = 2**22


def write(file: IO[bytes], content: Content) -> None:
    shape = content.height, content.width
    at_once = max(1, _WRITE_BYTES // content.sample_bytes)
    with h5py.File(file, "w") as container:
        records = container.create_dataset("records", (content.samples, *shape), np.uint8, track_times=False)
        for first in range(0, content.samples, at_once):
            count = min(at_once, content.samples - first)
            images = np.frombuffer(content.take(count * content.sample_bytes), np.uint8)
            records[first : first + count] = images.reshape(count, *shape)
        container.create_dataset("labels", data=np.zeros(content.samples, np.int64), track_times=False)


def read(source: Reader, wanted: range, samples: int) -> Iterator[int]:
    try:
        with h5py.File(source.as_file(), "r") as container:
            records = container["records"]
            check_sample_count(len(records), samples)
            offset, sample_bytes = records.id.get_offset(), records.nbytes // samples
            if offset is None:  # chunked, and perhaps compressed
                if not records.id.get_storage_size():
                    raise Damaged("has records that were never written")
                for sample in wanted:
                    records[sample]
                    yield 1
                return
    except (KeyError, OSError, OverflowError, RuntimeError, TypeError) as error:
        if getattr(error, "errno", None):  # the storage's own failure
            raise
        raise Damaged(f"is cut short, corrupt or not HDF5 with `records` ({error})") from error
    # h5py lets one thread in at a time, so contiguous samples are read past it.
    at_once = max(1, source.transfer_size // sample_bytes)
    for first in wanted[::at_once]:
        stop = min(first + at_once, wanted.stop)
        source.pass_over(*(offset + sample * sample_bytes for sample in (first, stop, wanted.stop)))
        yield stop - first
