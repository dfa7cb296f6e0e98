"""HDF5: `records`, uint8 of (samples, height, width), and `labels`.

DLIO 2.0.0 has that name. Later ones have `records_0`, and may split each sample over `records_1` and so on.
"""

from collections.abc import Iterator
from itertools import count, takewhile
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
            size = min(at_once, content.samples - first)
            images = np.frombuffer(content.take(size * content.sample_bytes), np.uint8)
            records[first : first + size] = images.reshape(size, *shape)
        container.create_dataset("labels", data=np.zeros(content.samples, np.int64), track_times=False)
        container["records_0"] = records


def read(source: Reader, wanted: range, samples: int) -> Iterator[int]:
    try:
        with h5py.File(source.as_file(), "r") as container:
            numbered = takewhile(container.__contains__, (f"records_{number}" for number in count()))
            datasets = [container[name] for name in list(numbered) or ["records"]]
            for records in datasets:
                check_sample_count(len(records), samples)
                if not records.id.get_storage_size():
                    raise Damaged("has records that were never written")
            spans = [(records.id.get_offset(), records.nbytes // samples) for records in datasets]
            if any(offset is None for offset, _ in spans):  # chunked, and perhaps compressed
                for sample in wanted:
                    for records in datasets:
                        records[sample]
                    yield 1
                return
    except (KeyError, OSError, OverflowError, RuntimeError, TypeError) as error:
        if getattr(error, "errno", None):  # the storage's own failure
            raise
        raise Damaged(f"is cut short, corrupt or not HDF5 with `records` ({error})") from error
    # h5py lets one thread in at a time, so contiguous samples are read past it.
    at_once = max(1, source.transfer_size // sum(size for _, size in spans))
    for first in wanted[::at_once]:
        stop = min(first + at_once, wanted.stop)
        until = (
            wanted.stop if len(spans) == 1 else stop
        )  # Reading ahead is lost when the next read is elsewhere.
        for offset, size in spans:
            source.pass_over(*(offset + sample * size for sample in (first, stop, until)))
        yield stop - first
