"""A source over storage that gives fewer bytes than it is asked for."""

import zlib
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep._storage.stores.reader import PAGE, Damaged, Reader

CONTENT = np.random.default_rng(0).bytes(20 * PAGE + 17)


def opened(most, size=None):
    """Each read gives at most the next of `most` bytes. The file claims `size`."""
    limits, reads = cycle(most), []

    def read_into(buffer, offset, until):
        data = CONTENT[offset : offset + min(len(buffer), next(limits))]
        buffer[: len(data)] = data
        reads.append(len(data))
        return len(data)

    handle = SimpleNamespace(size=size or len(CONTENT), read_into=read_into)
    return Reader(SimpleNamespace(open=lambda name: handle), 2 * PAGE).open("file"), reads


@given(
    st.lists(st.sampled_from([PAGE, PAGE + 1, 2 * PAGE]), min_size=1, max_size=5),
    st.lists(st.integers(0, len(CONTENT)), min_size=2, max_size=2).map(sorted),
)
def test_a_pass_sees_each_byte_once_and_times_every_read(most, span):
    (source, reads), (start, stop) = opened(most), span
    assert source.pass_over(start, stop, checksum=zlib.crc32, crc=7) == zlib.crc32(CONTENT[start:stop], 7)
    rest = min(9, len(CONTENT) - stop)
    assert source.read(stop, rest) == CONTENT[stop : stop + rest]
    assert (source.bytes_read, source.read_latencies.counts().total()) == (sum(reads), len(reads))


def test_a_file_that_shrinks_during_a_pass_is_damaged():
    source, _ = opened([2 * PAGE], size=2 * len(CONTENT))
    with pytest.raises(Damaged, match=f"ended at byte {len(CONTENT):,}"):
        source.pass_over(0, source.size)
