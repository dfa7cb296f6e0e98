"""Dask DataFrames become files, whichever workers share this process's disk. Spark's are in tests/spark."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from instep._data import read
from instep._data.spilling import on_disk
from tests.data.other_disk import python_without

ROWS = pd.DataFrame(
    {"shop": np.arange(40_000) % 7, 3: np.arange(40_000) / 2},
    index=pd.period_range("2020-01-01", periods=40_000, freq="h", name="at"),
)


def assert_holds(spilled, rows):
    table = pa.concat_tables(pq.read_table(source.path) for source in spilled.sources)
    assert table.column_names == ["at", "shop", "3"]
    np.testing.assert_array_equal(table["at"], rows.index.to_timestamp())
    np.testing.assert_array_equal(table["3"], rows[3])


def test_a_frame_is_computed_once_and_small_partitions_are_joined_in_their_order(tmp_path, caplog):
    import dask
    import dask.dataframe as dd

    calls, cuts = [], [0, 10, 10, 50, 20_000, 20_001, 40_000]
    whole = dask.delayed(lambda: calls.append(1) or ROWS)()
    frame = dd.from_delayed([whole.iloc[a:b] for a, b in pairwise(cuts)], ROWS[:0])
    with on_disk(frame, tmp_path / "runs/a") as spilled:
        assert_holds(spilled, ROWS)
        assert [pq.read_metadata(source.path).num_rows for source in spilled.sources] == [20_001, 19_999]
        assert spilled.sources[0].folder.parent == tmp_path
    assert calls == [1]
    assert not list(tmp_path.iterdir()) and not caplog.text


def test_short_but_wide_partitions_are_written_where_they_lie(tmp_path):
    import dask.dataframe as dd

    with on_disk(
        dd.from_pandas(pd.DataFrame(np.zeros((3000, 100))), npartitions=2), tmp_path / "a"
    ) as spilled:
        assert [pq.read_metadata(source.path).num_rows for source in spilled.sources] == [1500, 1500]


def test_the_rows_lie_in_a_folder_that_exists_since_it_may_be_the_top_of_the_shared_disk(tmp_path):
    import dask.dataframe as dd

    with on_disk(dd.from_pandas(ROWS[:9], npartitions=1), tmp_path) as spilled:
        assert spilled.sources[0].folder.parent == tmp_path


@pytest.mark.parametrize("first", [0, 5000, 9998])
def test_a_few_rows_beside_large_partitions_are_read_as_the_rest_are(first):
    import dask
    import dask.dataframe as dd

    numbers = np.arange(10_000) % 400 / 4
    numbers[first : first + 2] = 1.234, 2.345  # alone, these might as well be thousands
    rows = pd.DataFrame(
        {
            "at": pd.date_range("2020-01-01", periods=10_000, freq="h", unit="s", tz="Europe/Berlin"),
            "shop": pd.Categorical(["north"] * 10_000),
            "load": [str(number).replace(".", ",") for number in numbers],
        }
    )
    cuts = sorted({0, first, first + 2, 10_000})
    frame = dd.from_delayed([dask.delayed(rows.iloc[a:b]) for a, b in pairwise(cuts)], rows[:0])
    np.testing.assert_array_equal(read(frame).values[:, 0], numbers)


@pytest.mark.slow
def test_workers_write_their_rows_and_one_with_another_disk_sends_them(tmp_path, caplog):
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    far = python_without(tmp_path / "runs", tmp_path / "python")
    (tmp_path / "instep.py").write_text("raise ImportError('the workers have no instep')")
    frame, sent = dd.from_pandas(ROWS, npartitions=8), []
    with ExitStack() as undo:
        cluster = undo.enter_context(LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None))
        client = undo.enter_context(Client(cluster))
        for count, python in enumerate([sys.executable, far], 1):
            flags = ["--nthreads=1", "--host=127.0.0.1", "--no-nanny", "--no-dashboard"]
            command = [python, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, *flags]
            worker = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, cwd=tmp_path)
            undo.callback(undo.enter_context(worker).kill)
            client.wait_for_workers(count, 60)
            with on_disk(frame, tmp_path / "runs/a") as spilled:
                assert_holds(spilled, ROWS)
            sent.append(sum(map(int, re.findall(r"so (\d+),000 rows passed", caplog.text))))
    assert sent[0] == 0 < sent[1] < 40
    assert not list((tmp_path / "runs").iterdir())
