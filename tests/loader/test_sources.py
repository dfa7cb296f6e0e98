import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from instep import InputError
from instep.loader import Loader
from tests.loader.layouts import global_batches, job, numbered, whole, write
from tests.s3_server import s3_server  # noqa: F401


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "data [1]", numbered(24), range(2, 24, 2))


def test_every_way_to_name_the_data(folder, tmp_path):
    (folder / "_SUCCESS").touch()
    (folder / ".part-0.parquet.crc").write_text("x")
    (folder / "README.md").write_text("x")
    write(folder / "_temporary", numbered(3))
    files = [folder / f"part-{number}.parquet" for number in range(12)]
    (tmp_path / "links").mkdir()
    for file in files:
        (tmp_path / "links" / file.name).symlink_to(file)
    (tmp_path / "outer").mkdir()
    (tmp_path / "outer/inner").symlink_to(tmp_path / "links")
    table = numbered(24)
    named = [
        folder,
        f"{folder}/",
        f"{tmp_path}/links/*.parquet",
        f"{tmp_path}/d*",
        f"file://{folder}",
        tmp_path / "outer",
    ]
    held = [files, ds.dataset(files), table, table.to_batches()[0], table.to_pandas(), ds.dataset(table)]
    for dataset in named + held:
        assert whole(dataset)["id"].tolist() == list(range(24)), dataset
    assert whole(files[3])["id"].tolist() == [6, 7]
    assert whole(ds.dataset(files).filter(ds.field("id") > 21))["id"].tolist() == [22, 23]


def test_hive_partitions(tmp_path):
    table = pa.table({"id": [0, 1, 2], "year": [9, 10, 10], "city": ["São Paulo", "a/b", None]})
    root = tmp_path / "run=1"
    pq.write_to_dataset(table, root, partition_cols=["year", "city"])
    for dataset in root, f"{root}/*/*/*.parquet", ds.dataset(root, partitioning="hive").files:
        found = whole(dataset)
        assert list(found) == ["id", "year", "city"]
        assert sorted(zip(*found.values(), strict=True)) == list(
            zip(*table.to_pydict().values(), strict=True)
        )
    assert whole(root, columns="year")["year"].tolist() == [9, 10, 10]
    assert sorted(whole(ds.dataset(root, partitioning="hive"))["year"]) == [9, 10, 10]


def test_the_index_of_a_saved_frame_is_no_input(tmp_path):
    numbered(5).to_pandas().iloc[[3, 0, 1]].to_parquet(tmp_path / "a.parquet")
    assert list(whole(tmp_path)) == ["id", "half"]


class Counting(fsspec.AbstractFileSystem):
    """Local files behind a URL, with a count of the bytes fetched."""

    protocol, cachable, fetched = "counting", False, 0

    def ls(self, path, detail=True, **options):
        return fsspec.filesystem("file").ls(path, detail=detail)

    def cat_file(self, path, start=None, end=None, **options):
        Counting.fetched += end - start
        return fsspec.filesystem("file").cat_file(path, start, end)


def fetched(action):
    fsspec.register_implementation("counting", Counting, clobber=True)
    Counting.fetched = 0
    action()
    return Counting.fetched


def test_only_what_is_needed_is_fetched(tmp_path):
    rows = 400_000
    table = numbered(rows).append_column("noise", [np.random.default_rng(0).random(rows)])
    url = (
        f"counting://{write(tmp_path, table, row_group_size=4000, use_dictionary=False, compression='none')}"
    )
    size = (tmp_path / "part-0.parquet").stat().st_size
    assert fetched(lambda: len(Loader(url, 10, shuffle=True))) < 0.01 * size
    assert fetched(lambda: whole(url, columns="half")) < 0.25 * size
    for memory in "1GB", "20MB":
        options = {"batch_size": 2000, "shuffle": True, "memory": memory}
        assert size < fetched(lambda: global_batches(job(url, 4, **options))) < 1.5 * size  # noqa: B023


@pytest.mark.slow
def test_s3(s3_server, tmp_path):  # noqa: F811
    url, options = s3_server.bucket("loader"), {"storage_options": s3_server.storage_options}
    write(tmp_path / "day=1", numbered(30_000), [10], data_page_size=4000)
    s3_server.filesystem().put(f"{tmp_path}/", f"{url}/rows/", recursive=True)
    for memory in "1GB", "1MiB":
        same = {"global_batch_size": 4000, "shuffle": True, "memory": memory, "window_rows": 16_000}
        assert global_batches(job(f"{url}/rows", 2, **same, **options)) == global_batches(
            job(tmp_path, 1, **same)
        )
    assert set(whole(f"{url}/rows/*/*.parquet", **options)["day"]) == {1}
    with pytest.raises(InputError, match="s3://loader/absent"):
        Loader(f"{url}/absent", 8, **options)
    loader = Loader(f"{url}/rows", 8, **options)
    s3_server.filesystem().rm(f"{url}/rows/day=1/part-1.parquet")
    with pytest.raises(InputError, match=r"s3://loader/rows/day=1/part-1\.parquet"):
        list(loader)
