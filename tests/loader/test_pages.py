"""Rows read from the middle of a row group must equal pyarrow's reading of all of it."""

import datetime
import decimal
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep.loader._columns import declare, measure
from instep.loader._sources import thrift
from instep.loader._sources.opening import open_source
from tests.loader.layouts import job
from tests.loader.old_pages.write import COLUMNS


def every_kind(rows):
    rng = np.random.default_rng(0)

    def some(make, kind=None):
        return pa.array([None if rng.random() < 0.1 else make(row) for row in range(rows)], kind)

    return pa.table(
        {
            "float": rng.random(rows),
            "int": some(lambda row: row % 7, pa.uint32()),
            "bool": rng.random(rows) < 0.5,
            "text": some(lambda row: "é" * (row % 5)).dictionary_encode(),
            "bytes": some(lambda row: [bytes([row % 256]) * 20] * (row % 3), pa.list_(pa.binary(20))),
            "money": some(lambda row: decimal.Decimal(row) / 100, pa.decimal128(20, 2)),
            "when": some(lambda row: row, pa.timestamp("us", "Asia/Tokyo")),
            "long": some(lambda row: datetime.timedelta(row), pa.duration("s")),
            "ragged": some(lambda row: list(range(row % 9 if row != 50 else 700))),
            "fixed": pa.FixedSizeListArray.from_arrays(rng.random(rows * 7), 7),
            "nested": some(lambda row: [[str(row)] * (row % 3)] * (row % 4)),
            "records": some(lambda row: [{"a": row, "b": {"c": 0.5}}] * (row % 3)),
            "map": some(lambda row: [("k", row)] * (row % 2), pa.map_(pa.string(), pa.int64())),
        }
    )


def check_spans(path, spans_of):
    source = open_source(path, None, {})
    columns = measure(declare(source.leaves, source.with_nulls, 0, {}), source.head)
    spans = spans_of(int(source.group_starts[1]))
    everything = source.decode_groups(range(1), columns)
    for span in spans:
        for column, (found,), arrays in zip(
            columns, source.decode_pages(0, span, columns), everything, strict=True
        ):
            expected = pa.chunked_array(arrays)[span.start : span.stop]
            assert found.type == expected.type
            assert repr(found.to_pylist()) == repr(expected.to_pylist()), column.name


def some_spans(rows):
    edges = np.sort(np.random.default_rng(1).integers(0, rows + 1, (8, 2)))
    return [range(1), range(rows - 1, rows), *(range(a, min(b, a + 150)) for a, b in edges.tolist() if a < b)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"data_page_version": "2.0", "compression": "zstd"},
        {"use_dictionary": False, "compression": "lz4", "write_page_checksum": True},
        {"dictionary_pagesize_limit": 300, "compression": "gzip", "use_compliant_nested_type": False},
        {"compression": "brotli"},
        {"write_page_index": True, "compression": "none"},
    ],
    ids=str,
)
def test_pages_of_every_type_and_writer_setting(tmp_path, options):
    pq.write_table(
        every_kind(400), tmp_path / "a.parquet", data_page_size=100, write_batch_size=13, **options
    )
    check_spans(tmp_path / "a.parquet", some_spans)


@pytest.mark.parametrize("release", ["1.0.1", "11.0.0"])
def test_old_version_2_pages_that_split_rows(release, monkeypatch):
    path = Path(__file__).parent / f"old_pages/pyarrow-{release}.parquet"
    check_spans(path, lambda rows: [*some_spans(rows), *(range(row, row + 1) for row in range(40, 130))])
    monkeypatch.setattr("instep.loader._sources.reader._SEEK_ROWS", -1)  # as if the row group were large
    for ranks in (1, 3, 4):
        found = []
        for loader in job(path, ranks, batch_size=16, shuffle=True, window_rows=64, columns=["id", "ragged"]):
            for batch, _ in loader:
                lists = (batch["ragged__values"][a:b].tolist() for a, b in pairwise(batch["ragged__offsets"]))
                found += zip(batch["id"].tolist(), lists, strict=True)
        assert sorted(found) == [(row, items or []) for row, items in enumerate(COLUMNS["ragged"])]


def test_pages_that_split_rows_and_count_those_that_begin_in_them(tmp_path):
    """As other writers have it. The counts then add up, and only a page's first level tells."""

    def page(repetitions, values):
        levels = b"".join(bytes([2, level]) for level in repetitions), bytes([2 * len(values), 1])
        body = b"".join(levels) + np.array(values, "<i8").tobytes()
        sizes = len(values), 0, repetitions.count(0), 0, len(levels[1]), len(levels[0])
        header = thrift.struct(*((field, thrift.I32, size) for field, size in enumerate(sizes, 1)))
        lengths = (2, thrift.I32, len(body)), (3, thrift.I32, len(body))
        return thrift.struct((1, thrift.I32, 3), *lengths, (8, thrift.STRUCT, header)) + body

    rows, path = [[1, 2], [3, 4, 5], [6] * 12], tmp_path / "a.parquet"
    schema = pa.schema([pa.field("a", pa.list_(pa.field("item", pa.int64(), False)), False)])
    options = {"compression": "none", "use_dictionary": False, "data_page_size": 1, "write_batch_size": 1}
    pq.write_table(pa.table({"a": rows}, schema), path, **options)
    pages = page([0, 1, 0], [1, 2, 3]) + page([1, 1, 0] + [1] * 11, [4, 5] + [6] * 12)
    assert len(pages) <= pq.read_metadata(path).row_group(0).column(0).total_compressed_size
    with path.open("r+b") as file:
        file.seek(4)
        file.write(pages)
    assert pq.read_table(path)["a"].to_pylist() == rows
    check_spans(path, lambda rows: [range(row, row + 1) for row in range(rows)])


def test_pages_of_other_writers(real_data):
    files = sorted((real_data / "parquet").glob("*.parquet"))
    assert files
    for path in files:
        check_spans(path, some_spans)


def test_a_page_of_very_many_rows_is_streamed(tmp_path):
    options = {"max_rows_per_page": 10**6} if int(pa.__version__.split(".")[0]) >= 23 else {}
    pq.write_table(pa.table({"a": np.arange(400_000) // 70_000}), tmp_path / "a.parquet", **options)
    check_spans(tmp_path / "a.parquet", lambda rows: [range(139_990, 140_010), range(65_530, 70_005)])


numbers = st.integers(-(2**63), 2**63 - 1)


@given(numbers, st.binary(max_size=200), st.lists(numbers, max_size=20))
def test_thrift_reads_what_it_writes(number, text, items):
    inner = thrift.struct((2, thrift.BINARY, text), (9, thrift.FALSE, None))
    data = thrift.struct(
        (1, thrift.I64, number), (3, thrift.STRUCT, inner), (18, thrift.LIST, (thrift.I64, items))
    )
    assert thrift.Cursor(data).struct() == {1: number, 3: {2: text, 9: False}, 18: items}
    with pytest.raises(IndexError):
        thrift.Cursor(data[:-1]).struct()


@given(st.binary(max_size=60))
def test_thrift_ends_on_any_bytes(data):
    cursor = thrift.Cursor(data)
    try:
        cursor.struct()
    except (IndexError, ValueError):
        return
    assert cursor.at <= len(data)
