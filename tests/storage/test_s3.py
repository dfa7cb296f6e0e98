import json
import socket

import numpy as np
import pytest

from instep import InputError
from instep._storage.stores import open_store, s3
from instep._storage.stores.file_names import find_files
from instep._storage.stores.reader import Damaged
from instep._storage.workloads.parameters import FORMATS
from tests.s3_server import s3_server  # noqa: F401
from tests.storage import small

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bucket(s3_server):  # noqa: F811
    return s3_server.bucket("storage-tests")


@pytest.mark.parametrize("format", sorted(set(FORMATS) - {"jpeg"}))
def test_every_format(bucket, format):
    store, names = small.generate(
        small.workload(
            f"{bucket}/{format}", format=format, num_files_train=1, num_samples_per_file=3, record_length=2e6
        )
    )
    count, source = small.read(store, names[0], 3, transfer_size=2**20)
    assert count == 3
    assert source.bytes_read == pytest.approx(store.size(names[0]), rel=0.01)


def test_datagen_and_run(bucket, tmp_path, instep_command):
    flags = [
        "-n",
        2,
        *small.flags("data", storage_type="s3", storage_root="storage-tests", num_files_train=7),
    ]
    assert f"to {bucket}/data/train" in instep_command("storage", "datagen", *flags).stdout
    summary = json.loads(instep_command("storage", "run", "--json", "-r", tmp_path, *flags).stdout)
    assert (summary["samples_read"], summary["potential_caching"]) == ([7], [0])


def test_large_objects_go_in_parts_and_nothing_is_overwritten(bucket, monkeypatch):
    monkeypatch.setattr(s3, "_PART_BYTES", 5 * 2**20)
    store, data = s3.S3Store("storage-tests", "parts"), np.random.default_rng(0).bytes(11 * 2**20)

    def chunks(size):
        return (memoryview(data)[at : at + 2**20] for at in range(0, size, 2**20))

    store.write("big", chunks(len(data)))
    for size in (1, 6 * 2**20):
        with pytest.raises(FileExistsError):
            store.write("big", chunks(size))
    with small.Reader(store).open("big") as source:
        assert source.read(0, source.size) == data


def test_an_empty_object_is_damaged(bucket):
    store = s3.S3Store("storage-tests", "empty")
    store.write("a.tfrecord", [])
    with pytest.raises(Damaged):
        small.read(store, "a.tfrecord", 1)


def test_a_missing_bucket_and_a_dead_endpoint(bucket, monkeypatch):
    workload = small.workload("s3://absent/data")
    store = open_store(workload, workload.data_folder)
    with pytest.raises(InputError, match=r"s3://absent/data/train cannot be listed: .*NoSuchBucket"):
        find_files(store, workload)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ours.getsockname()[1]}")
        with pytest.raises(InputError, match=r"Could not connect .* check AWS_ENDPOINT_URL"):
            find_files(store, workload)
