import os
import resource
import signal
import subprocess
import sys
import time

import pytest

from instep import InputError
from instep._storage.cluster import Cluster
from instep._storage.datagen import datagen
from instep._storage.stores.errors import explaining
from instep._storage.stores.file_names import GeneratedNames, find_files
from instep._storage.stores.local import LocalStore
from tests.storage import small


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_names_are_dlios():
    assert GeneratedNames(100, 0, "npz")[7] == "train/img_007_of_100.npz"
    assert GeneratedNames(99, 10, "npz")[23] == "train/03/img_23_of_99.npz"


@pytest.mark.slow
def test_parallel_generation_gives_the_same_files_and_resumes(tmp_path, instep_command):
    changes = {"num_files_train": 13, "num_subfolders_train": 3}
    _, names = small.generate(small.workload(tmp_path / "alone", **changes))
    data = tmp_path / "a folder"
    command = ["storage", "datagen", "-s", "localhost", *small.flags(data, **changes), "-n"]
    assert "Wrote 13 files" in instep_command(*command, 3).stdout
    assert contents(data) == contents(tmp_path / "alone")
    assert sorted(path.name for path in data.iterdir()) == ["train", "valid"]

    (data / names[1]).unlink()
    os.truncate(data / names[2], (data / names[2]).stat().st_size - 1)
    (data / "train/notes.txt").write_text("mine")
    untouched = (data / names[3]).stat().st_mtime_ns
    assert "Wrote 2 files" in instep_command(*command, 2).stdout
    assert contents(data) == contents(tmp_path / "alone") | {"train/notes.txt": b"mine"}
    assert (data / names[3]).stat().st_mtime_ns == untouched


@pytest.mark.slow
@pytest.mark.parametrize("other", ["a user's file", "other parameters"])
def test_a_file_that_is_not_its_own_is_refused_before_any_is_written(tmp_path, other):
    store, names = small.generate(small.workload(tmp_path / "data", seed=1))
    for number in range(3):
        store.remove(names[number])
    if other == "a user's file":
        (tmp_path / "data" / names[3]).write_text("precious")
    before = contents(tmp_path / "data")
    with pytest.raises(InputError, match=r"img_3_of_4\.tfrecord exists, and datagen did not write it"):
        datagen(small.workload(tmp_path / "data"), 2, Cluster(), tmp_path / "logs")
    assert contents(tmp_path / "data") == before


def test_the_advice_for_a_changed_file_works_and_an_empty_file_is_mended(tmp_path):
    workload = small.workload(tmp_path / "data")
    store, names = small.generate(workload)
    whole = contents(tmp_path / "data")
    (store.root / names[0]).write_bytes(whole[names[0]][:5000] + b"oops" + whole[names[0]][5004:])
    os.truncate(store.root / names[1], 0)
    advice = r"fails its checksum\. Remove this file, then run `instep storage datagen`"
    with pytest.raises(InputError, match=advice), explaining(store, names[0], "read"):
        small.read(store, names[0], 1)
    store.remove(names[0])
    assert datagen(workload, 1, Cluster(), tmp_path / "logs").written == 2
    assert contents(tmp_path / "data") == whole


def test_a_file_too_short_to_be_known_is_left_and_both_commands_say_to_remove_it(tmp_path):
    workload = small.workload(tmp_path / "data")
    store, names = small.generate(workload)
    os.truncate(store.root / names[0], 20)
    advice = "remove this file, then run `instep storage datagen`"
    with pytest.raises(InputError, match=advice), explaining(store, names[0], "read"):
        small.read(store, names[0], 1)
    with pytest.raises(InputError, match=f"too little of its start .* {advice}"):
        datagen(workload, 1, Cluster(), tmp_path / "logs")
    assert store.size(names[0]) == 20


def test_a_file_that_appears_meanwhile_is_not_overwritten(tmp_path):
    with pytest.raises(FileExistsError), LocalStore(tmp_path).create("file") as file:
        file.write(b"generated")
        (tmp_path / "file").write_bytes(b"mine")
    assert contents(tmp_path) == {"file": b"mine"}


def test_free_space_is_checked_first(tmp_path):
    workload = small.workload(tmp_path / "data", num_files_train=10**8, record_length=10**9)
    with pytest.raises(InputError, match=r"not enough free space .* 88\.8 PiB are needed"):
        datagen(workload, 1, Cluster(), tmp_path / "logs")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("format", ["tfrecord", "npz", "hdf5", "parquet"])
def test_a_write_that_fails_is_named_and_leaves_nothing(tmp_path, instep_command, format):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, 2**23))

    flags = small.flags(tmp_path, record_length=10**7, format=format)
    done = instep_command("storage", "datagen", "-n", 1, *flags, expect=2, preexec_fn=limit)
    assert f"img_0_of_4.{format} cannot be written: File too large" in done.stderr
    assert contents(tmp_path) == {}


@pytest.mark.slow
def test_an_interrupted_datagen_leaves_whole_files(tmp_path):
    flags = small.flags(tmp_path, num_files_train=200_000, record_length=1000)
    command = [sys.executable, "-m", "instep", "storage", "datagen", "-n", "2", *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(tmp_path.glob("train/*")):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    store = LocalStore(tmp_path)
    assert {small.read(store, name, 1)[0] for name in store.names("train")} == {1}


def test_finding_files(tmp_path):
    def found(**changes):
        return find_files(LocalStore(tmp_path), small.workload(tmp_path, **changes))

    with pytest.raises(InputError, match=r"holds 0 tfrecord files, and dataset\.num_files_train is 4"):
        found()
    small.generate(small.workload(tmp_path, num_files_train=12, num_subfolders_train=3))
    assert found(num_files_train=5) == GeneratedNames(12, 3, "tfrecord")
    small.generate(small.workload(tmp_path))
    assert found() == GeneratedNames(4, 0, "tfrecord")
    with pytest.raises(InputError, match=r"holds 16 tfrecord files, and dataset\.num_files_train is 17"):
        found(num_files_train=17)
    with pytest.raises(InputError, match="another kind: tfrecord"):
        found(format="npz")
    for name in ("b.npz", "a.npz", "._a.npz"):
        (tmp_path / "train" / name).touch()
    assert found(format="npz", num_files_train=2) == ("train/a.npz", "train/b.npz")
