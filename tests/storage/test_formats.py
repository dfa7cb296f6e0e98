import errno
import lzma
import pickle
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from instep._storage.formats.content import Content
from instep._storage.stores.local import LocalStore
from instep._storage.stores.reader import Damaged, Reader
from instep._storage.workloads.parameters import FORMATS
from tests.storage import small

# A JPEG holds one sample, so it has tests of its own.
every_format = pytest.mark.parametrize("format", sorted(set(FORMATS) - {"jpeg"}))


def one_file(folder, format, samples=5, **changes):
    workload = small.workload(
        folder, format=format, num_files_train=1, num_samples_per_file=samples, **changes
    )
    store, layout = small.generate(workload)
    return store, layout[0], Content(workload, 0)


class Watched(LocalStore):
    """Marks the bytes that are read."""

    def open(self, name):
        handle, store = super().open(name), self
        self.seen = np.zeros(handle.size, bool)

        class Handle:
            size, close = handle.size, handle.close

            def read_into(self, buffer, offset, until):
                count = handle.read_into(buffer, offset, until)
                store.seen[offset : offset + count] = True
                return count

        return Handle()


@every_format
@pytest.mark.parametrize("verify", [True, False])
def test_every_byte_of_the_samples_is_read_about_once(tmp_path, format, verify):
    store, name, content = one_file(tmp_path, format, record_length=200_000)
    watched = Watched(tmp_path)
    count, source = small.read(watched, name, 5, verify=verify)
    start = (tmp_path / name).read_bytes().index(content.signature())
    assert count == 5
    assert watched.seen[start : start + content.total_bytes].all()
    assert content.total_bytes <= source.bytes_read < 1.05 * store.size(name)


@every_format
def test_any_range_of_samples_with_any_transfer_size(tmp_path, format):
    store, name, content = one_file(tmp_path, format, samples=9, record_length=3000)

    @given(st.integers(0, 9), st.integers(0, 9), st.sampled_from([1, 5000, 2**20]))
    def check(start, stop, transfer_size):
        wanted = range(min(start, stop), max(start, stop))
        count, source = small.read(store, name, 9, wanted, transfer_size)
        assert count == len(wanted)
        assert source.bytes_read >= len(wanted) * content.sample_bytes

    check()


@every_format
def test_a_file_cut_anywhere_is_refused(tmp_path, format):
    store, name, _ = one_file(tmp_path, format)
    whole = (tmp_path / name).read_bytes()
    for length in (0, 3, 12, 100, len(whole) // 5, len(whole) // 2, len(whole) - 1):
        (tmp_path / name).write_bytes(whole[:length])
        for wanted in (range(5), range(0)):
            with pytest.raises(Damaged):
                small.read(store, name, 5, wanted)


@every_format
@pytest.mark.parametrize("configured", [4, 6])
def test_another_number_of_samples_is_refused(tmp_path, format, configured):
    store, name, _ = one_file(tmp_path, format)
    with pytest.raises(Damaged, match="num_samples_per_file"):
        small.read(store, name, configured)


@pytest.mark.parametrize("format", ["tfrecord", "npz"])
def test_a_flipped_bit_fails_the_checksum(tmp_path, format):
    store, name, _ = one_file(tmp_path, format)
    data = bytearray((tmp_path / name).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / name).write_bytes(data)
    with pytest.raises(Damaged, match="checksum"):
        small.read(store, name, 5)
    assert small.read(store, name, 5, verify=False)[0] == 5


@pytest.mark.parametrize("format", ["tfrecord", "npz", "npy", "parquet"])
def test_a_changed_header_or_footer_never_crashes_the_reader(tmp_path, format):
    store, name, _ = one_file(tmp_path, format, record_length=100)
    whole = (tmp_path / name).read_bytes()

    @given(st.integers(-300, 200), st.integers(1, 255))
    @example(-295, 128)  # in Parquet, a name that is no longer UTF-8
    def check(place, mask):
        data = bytearray(whole)
        data[place] ^= mask
        (tmp_path / name).write_bytes(data)
        try:
            count = small.read(store, name, 5)[0]
        except Damaged:
            return
        assert count == 5

    check()


@every_format
def test_files_are_seeded_and_incompressible(tmp_path, format):
    def made(folder, seed):
        _, name, _ = one_file(tmp_path / folder, format, seed=seed, record_length=40_000)
        return (tmp_path / folder / name).read_bytes()

    first = made("a", 1)
    assert first == made("b", 1) != made("c", 2)
    assert len(lzma.compress(first, preset=0)) > 0.98 * len(first)


@every_format
def test_direct_reads(tmp_path, format):
    _, name, content = one_file(tmp_path, format)
    try:
        count, source = small.read(LocalStore(tmp_path, direct=True), name, 5, range(1, 5))
    except OSError as error:
        if error.errno != errno.EINVAL or "no direct I/O" not in error.strerror:
            raise
        pytest.skip("this file system has no direct I/O")
    assert count == 4
    assert source.bytes_read >= 4 * content.sample_bytes


def test_the_source_gives_the_files_own_bytes(tmp_path):
    data = np.random.default_rng(0).bytes(30_001)
    (tmp_path / "file").write_bytes(data)

    @given(st.lists(st.tuples(*[st.integers(0, len(data))] * 3), max_size=8))
    def check(reads):
        with Reader(LocalStore(tmp_path), 8192).open("file") as source:
            for start, stop, until in map(sorted, reads):
                assert source.read(start, stop - start, until) == data[start:stop]

    check()


def test_the_usual_libraries_read_the_files(tmp_path):
    _, name, content = one_file(tmp_path, "npz")
    sides = content.height, content.width
    with np.load(tmp_path / name) as arrays:
        x = arrays["x"]
        assert (x.shape, x.dtype, arrays["y"].tolist()) == ((*sides, 5), np.uint8, [0] * 5)
    assert np.array_equal(np.load(tmp_path / one_file(tmp_path, "npy")[1]), x)
    with h5py.File(tmp_path / one_file(tmp_path, "hdf5")[1]) as container:
        assert container["records"].shape == (5, *sides)
        assert container["records"][:].tobytes() == x.tobytes()
        assert container["labels"].shape == (5,)
    rows = pq.read_table(tmp_path / one_file(tmp_path, "parquet")[1])["data"].to_pylist()
    assert (len(rows), b"".join(rows)) == (5, x.tobytes())


def test_the_usual_libraries_files_are_read(tmp_path):
    x = np.random.default_rng(0).integers(255, size=(90, 80, 3), dtype=np.uint8)
    np.save(tmp_path / "plain.npy", x)
    np.savez(tmp_path / "plain.npz", x=x, y=[0] * 3)
    np.savez_compressed(tmp_path / "deflated.npz", y=[0] * 3, x=x)
    for name, options in (("plain", {}), ("chunked", {"chunks": (1, 30, 30), "compression": "gzip"})):
        with h5py.File(tmp_path / f"{name}.hdf5", "w") as container:
            container.create_dataset("records", data=x.T, **options)
    table = pa.table({"data": x.reshape(3, -1).tolist(), "label": list("abc")})
    pq.write_table(table, tmp_path / "lists.parquet", row_group_size=2)
    for path in tmp_path.iterdir():
        count, source = small.read(LocalStore(tmp_path), path.name, 3)
        assert count == 3 and source.bytes_read >= x.size, path.name


def test_a_pickle_in_an_npz_is_never_loaded(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    np.savez(tmp_path / "objects.npz", x=np.array([Touches()], dtype=object))
    with zipfile.ZipFile(tmp_path / "bare.npz", "w") as archive:
        archive.writestr("x.npy", pickle.dumps(Touches()))
    for name, cause in (("objects.npz", "pickled"), ("bare.npz", "not a NumPy array")):
        with pytest.raises(Damaged, match=cause):
            small.read(LocalStore(tmp_path), name, 1)
    assert not (tmp_path / "touched").exists()


def test_sides_follow_the_published_distribution():
    workload = small.workload("data", record_length=2_828_486, record_length_stdev=71_311)
    sizes = np.array([Content(workload, number).sample_bytes for number in range(3000)])
    # Two independent sides of deviation sd / (2 sqrt(bytes)) give their product a deviation of sd / sqrt(2).
    assert sizes.mean() == pytest.approx(2_828_486, rel=0.003)
    assert sizes.std() == pytest.approx(71_311 / 2**0.5, rel=0.05)


TENSORFLOW = """
import sys, tensorflow as tf
features = {"image": tf.io.FixedLenFeature([], tf.string), "size": tf.io.FixedLenFeature([], tf.int64)}
for record in tf.data.TFRecordDataset(sys.argv[1]):
    example = tf.io.parse_single_example(record, features)
    print(len(example["image"].numpy()), int(example["size"]), example["image"].numpy()[:16].hex())
with tf.io.TFRecordWriter(sys.argv[2]) as writer:
    for size in (10, 70_000, 0, 5000):
        writer.write(bytes(size))
"""


@pytest.mark.slow
def test_tensorflow_reads_our_records_and_we_read_its(tmp_path):
    store, name, content = one_file(tmp_path, "tfrecord", record_length=300_000)
    command = [sys.executable, "-c", TENSORFLOW, tmp_path / name, tmp_path / "uneven.tfrecord"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(lines) == 5
    assert lines[0].split() == [str(content.sample_bytes), "547", content.signature().hex()]
    assert small.read(store, "uneven.tfrecord", 4)[0] == 4
    assert small.read(store, "uneven.tfrecord", 4, range(2, 4))[1].bytes_read < 20_000
