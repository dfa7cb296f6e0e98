import os
from itertools import islice

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instep import InputError
from instep.loader import Loader
from tests.loader.layouts import numbered, whole, write


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-30], "is truncated"),
        (lambda data: b"", "is empty"),
        (lambda data: b"id,half\n1,2\n", "is not a Parquet file: it starts with b'id,h'"),
        (lambda data: b"PARE" + data[4:-4] + b"PARE", "is encrypted"),
        (lambda data: data[:-200] + b"\xff" * 192 + data[-8:], "the footer cannot be read"),
        (lambda data: data[:4] + b"\xff" * 50 + data[54:], "row group 0 cannot be read"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, spoil, message):
    path = write(tmp_path, numbered(100), [50]) / "part-1.parquet"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=rf"part-1\.parquet.*{message}"):
        whole(tmp_path)


@settings(max_examples=25)
@given(st.floats(0, 0.999), st.integers(1, 255))
def test_a_changed_byte_in_checksummed_pages_never_gives_wrong_rows(tmp_path_factory, place, flip):
    folder = write(
        tmp_path_factory.mktemp("data"), numbered(9000), write_page_checksum=True, data_page_size=9000
    )
    path = folder / "part-0.parquet"
    data = bytearray(path.read_bytes())
    data[4 + int(place * (len(data) - pq.read_metadata(path).serialized_size - 12))] ^= flip
    path.write_bytes(data)
    try:
        found = whole(path, memory="1MiB", window_rows=5000)
    except InputError as error:
        assert "part-0.parquet" in str(error)
    else:
        assert np.array_equal(found["id"], np.arange(9000)) and np.array_equal(found["half"] * 2, found["id"])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"id": [1], "half": ["n/a"]}, r"'half' is float in .*part-0.parquet and string in .*z.parquet"),
        ({"id": [1]}, r"z.parquet has no column 'half', which .*part-0.parquet has"),
        (
            numbered(1).append_column("more", [[1]]),
            r"part-0.parquet has no column 'more', which .*z.parquet has",
        ),
    ],
)
def test_schemas_that_disagree(tmp_path, second, message):
    pq.write_table(pa.table(second), write(tmp_path, numbered(2)) / "z.parquet")
    with pytest.raises(InputError, match=message):
        Loader(tmp_path, 1)
    assert len(whole(tmp_path, columns="id")["id"]) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["halv"]}, r"part-0.parquet has no column 'halv'. Did you mean 'half'\?"),
        ({"targets": "label"}, "has no column 'label'. Choose from: id, half"),
        ({"columns": []}, "No column"),
        ({"columns": 5}, "columns is 5"),
        ({"targets": [["id"]]}, "targets is"),
        ({"transforms": 3}, "must be a function"),
        ({"shapes": {"id": 2.0}}, r"shapes\['id'\] is 2.0"),
        ({"shapes": 3}, "shapes is of type int"),
        ({"fill_nulls": {1: 0}}, "fill_nulls names 1"),
        ({"fill_nulls": object()}, "fill_nulls gives"),
        ({"storage_options": "anon"}, "storage_options is of type str"),
        ({"seed_fn": 3}, "seed_fn is 3"),
        ({"framework": 3}, "framework"),
        ({"batch_size": float("inf")}, "batch_size is inf"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 2.5}, "batch_size is 2.5"),
        ({"batch_size": None}, "Give either"),
        ({"global_batch_size": 4}, "Give either"),
        (
            {"batch_size": None, "global_batch_size": 2, "global_size": 3, "global_rank": 0},
            "would get no rows",
        ),
        ({"global_size": 4, "global_rank": 4}, "Ranks count from 0"),
        ({"global_size": 4}, "Give global_rank too"),
        ({"framework": "pytorch"}, "Did you mean 'torch'"),
        ({"device": "cuda"}, "NumPy arrays cannot be on device"),
        ({"memory": 512}, "Give a unit"),
        ({"memory": "lots"}, "memory is 'lots'"),
        ({"shapes": {"id": 3}}, "0 levels of lists"),
        ({"fill_nulls": {"di": 0}}, "fill_nulls names 'di'"),
        ({"transforms": ["scale"]}, "must be a function"),
        ({"transforms": lambda batch: {}, "targets": "id"}, "still has the targets"),
        ({"dataset": "nowhere/*.parquet"}, "There is no Parquet file at nowhere"),
        ({"dataset": "nowhere"}, "There is no Parquet file at nowhere"),
        ({"dataset": "nosuch://a"}, "cannot be listed"),
        ({"dataset": []}, "list of files is empty"),
        ({"dataset": {"a": [1]}}, "A dict cannot be loaded"),
        ({"dataset": pa.table({"a": [[1]], "a__values": [1]})}, "both be called 'a__values'"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        list(Loader(**{"dataset": write(tmp_path, numbered(4)), "batch_size": 2} | options))


def test_a_file_named_twice(tmp_path):
    with pytest.raises(InputError, match=r"part-0\.parquet is named twice"):
        Loader([write(tmp_path, numbered(4)), tmp_path / "part-0.parquet"], 2)


def test_a_file_replaced_between_epochs(tmp_path):
    loader = Loader(write(tmp_path, numbered(40)), 2)
    list(loader)
    write(tmp_path, numbered(41)[1:])
    with pytest.raises(InputError, match=r"part-0\.parquet.* has changed since"):
        list(loader)


def write_plainly(file, values, **options):
    pq.write_table(pa.table({"id": values}), file, compression="none", use_dictionary=False, **options)


@pytest.mark.parametrize("steps", [3, None], ids=["within an epoch", "between epochs"])
def test_a_file_replaced_by_one_with_the_same_size_and_footer(tmp_path, steps):
    path, values = tmp_path / "big.parquet", np.arange(400_000)
    write_plainly(path, values, write_statistics=False)
    os.utime(path, (0, 0))
    loader = Loader(path, 4096, shuffle=True, memory="4MiB", threads=1)
    batches = iter(loader)
    list(islice(batches, steps))
    write_plainly(tmp_path / "new", values[::-1], write_statistics=False)
    (tmp_path / "new").replace(path)
    with pytest.raises(InputError, match=r"big\.parquet has changed since"):
        list(batches if steps else loader)


def test_a_replaced_file_with_no_version_is_noticed_by_its_footer(tmp_path):
    def store(first):
        with fsspec.open(url, "wb") as file:
            write_plainly(file, np.arange(400_000) + first)

    url = f"memory://{tmp_path.name}/big.parquet"
    store(0)
    loader = Loader(url, 4096, shuffle=True, memory="4MiB", threads=1)
    loader._source.remote = False  # one thread, since fsspec's memory files share their position
    list(loader)
    store(10**6)
    with pytest.raises(InputError, match=r"big\.parquet has changed since"):
        list(loader)
    fsspec.filesystem("memory").rm(url)


def test_whole_floats_are_whole_numbers():
    assert len(Loader(numbered(16), 8.0)) == len(Loader(numbered(16), global_batch_size=np.float32(8))) == 2


def test_rows_far_larger_than_the_first_are_reported(caplog):
    list(Loader(pa.table({"text": [""] * 2000 + ["x" * 1000] * 1000}), 100, memory="1MiB"))
    assert "Lower window_rows or raise memory" in caplog.text


def test_a_budget_that_cannot_be_held_is_told_the_least_that_can(tmp_path, caplog):
    pq.write_table(pa.table({"id": [1, 2]}), tmp_path / "rows.parquet")
    Loader(tmp_path, 1, memory="50MB")
    assert not caplog.text
    assert len(list(Loader(tmp_path, 1, memory="20MB"))) == 2
    assert "memory is 20 MB" in caplog.text and "memory='50MB'" in caplog.text
