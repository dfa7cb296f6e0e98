import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from instep import InputError
from instep.loader import Loader
from tests.loader.layouts import whole, write

VECTOR = pa.struct(
    [
        ("type", pa.int8()),
        ("size", pa.int32()),
        ("indices", pa.list_(pa.int32())),
        ("values", pa.list_(pa.float64())),
    ]
)
nan = float("nan")


def dense(*values):
    return {"type": 1, "values": values}


def sparse(size, indices, values):
    return {"type": 0, "size": size, "indices": indices, "values": values}


@pytest.fixture(params=["file", "table"])
def load(request, tmp_path):
    def read(column, **options):
        table = pa.table({"x": column})
        return whole(write(tmp_path, table) if request.param == "file" else table, **options)

    return read


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([1, 2], pa.uint8()), np.array([1, 2], np.uint8)),
        (pa.array([True, False]), np.array([True, False])),
        (pa.array([1, None]), np.array([1, nan])),
        (pa.array([True, None]), np.array([1, nan])),
        (pa.array([1.5, None], pa.float32()), np.array([1.5, nan], np.float32)),
        (pa.nulls(2), np.array([nan, nan])),
        (pa.array(["é", None]), np.array(["é", None], object)),
        (pa.array(["a", "b", "a"]).dictionary_encode(), np.array(["a", "b", "a"], object)),
        (pa.array([b"\0", b"\xff"], pa.binary(1)), np.array([b"\0", b"\xff"], object)),
        (pa.array([Decimal("1.10"), None]), np.array([1.1, nan])),
        (pa.array([datetime.date(2024, 2, 29), None]), np.array(["2024-02-29", "NaT"], "M8[D]")),
        (pa.array([5, None], pa.timestamp("ms", "Asia/Tokyo")), np.array([5, "NaT"], "M8[ms]")),
        (pa.array([datetime.time(0, 0, 2)]), np.array([2 * 10**9], "m8[ns]")),
        (pa.array([[1, 2], [3, 4]], pa.list_(pa.int16(), 2)), np.array([[1, 2], [3, 4]], np.int16)),
        (pa.array([[[1], [2]]], pa.list_(pa.list_(pa.int8(), 1), 2)), np.array([[[1], [2]]], np.int8)),
        (pa.array([dense(1, 2), dense(3, 4)], VECTOR), np.array([[1.0, 2], [3, 4]])),
        (
            pa.array([None, sparse(3, [0, 2], [7, 8]), dense(1, 2, 3), sparse(3, [], [])], VECTOR),
            np.array([[nan] * 3, [7, 0, 8], [1, 2, 3], [0, 0, 0]]),
        ),
    ],
    ids=lambda value: str(getattr(value, "type", ""))[:20],
)
def test_a_column_as_one_array(load, column, expected):
    assert_array_equal(load(column)["x"], expected, strict=True)


def as_lists(inputs):
    return {key: array.tolist() for key, array in inputs.items()}


def test_ragged_and_nested_lists(load):
    assert as_lists(load([[1, 2], None, [], [3]])) == {"x__values": [1, 2, 3], "x__offsets": [0, 2, 2, 2, 3]}
    assert as_lists(load([[["a"], ["b", "c"]], [[]]])) == {
        "x__values": ["a", "b", "c"],
        "x__offsets": [0, 2, 3],
        "x__offsets_1": [0, 1, 3, 3],
    }


def test_structs_and_maps_are_flattened(load):
    structs = [{"a": 1.0, "b": {"c": "u"}}, {"a": 2.0, "b": None}]
    assert as_lists(load(structs)) == {"x.a": [1, 2], "x.b.c": ["u", None]}
    assert as_lists(load(structs, columns=["x.b"])) == {"x.b.c": ["u", None]}
    pairs = pa.array([[("k", 1), ("l", 2)], []], pa.map_(pa.string(), pa.int8()))
    assert as_lists(load(pairs, columns="x.value")) == {
        "x.value__values": [1, 2],
        "x.value__offsets": [0, 2, 2],
    }
    assert as_lists(load(pairs))["x.key__values"] == ["k", "l"]


def test_shapes_make_lists_into_arrays(load):
    assert_array_equal(load([[1, 2], None], shapes={"x": 2})["x"], [[1, 2], [nan, nan]])
    assert as_lists(load([[1, 2], None], shapes={"x": 2}, fill_nulls=9)) == {"x": [[1, 2], [9, 9]]}
    points = load([[[1, 2], [3, 4]], [[5, 6]]], shapes={"x": (None, 2)})
    assert as_lists(points) == {"x__values": [[1, 2], [3, 4], [5, 6]], "x__offsets": [0, 2, 3]}
    with pytest.raises(InputError, match=r"(?i)row 1 \(from 0\): column 'x' has 3 values, where 2"):
        load([[1, 2], [1, 2, 3]], shapes={"x": 2})


def test_fill_nulls_keeps_the_type(load):
    assert_array_equal(load([2**62 + 1, None], fill_nulls=-1)["x"], np.array([2**62 + 1, -1]), strict=True)
    assert load(["a", None], fill_nulls={"x": "?"})["x"].tolist() == ["a", "?"]
    with pytest.raises(InputError, match=r"fill_nulls=\{'x': 0\}"):
        load([2**62 + 1, None])
    with pytest.raises(InputError, match=r"fill_nulls gives 0\.5 for 'x', which is int64"):
        load([1, None], fill_nulls=0.5)


def test_a_type_holds_for_all_batches_though_the_null_comes_late(tmp_path):
    folder = write(tmp_path, pa.table({"x": [1, 2, 3, None]}), [2])
    assert [inputs["x"].dtype for inputs, _ in Loader(folder, 1)] == [np.float64] * 4


def test_a_null_that_no_footer_announces_is_located(tmp_path):
    folder = write(
        tmp_path, pa.table({"x": [1, 2, 3, 4, 5, None]}), [2], write_statistics=False, row_group_size=2
    )
    with pytest.raises(
        InputError, match=r"part-1.parquet, row 3 \(from 0\): column 'x' has a null.*fill_nulls"
    ):
        whole(folder)
    assert_array_equal(whole(folder, fill_nulls=nan)["x"], [1, 2, 3, 4, 5, nan])


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([dense(1, 2), dense(1)], "is a vector of 1, where 2 is expected"),
        ([sparse(2, [2], [1])], "has the index 2 in a vector of 2"),
        ([sparse(2, [0], [1, 2])], "indices and values differ"),
        ([None], "its size is unknown"),
    ],
)
def test_bad_vectors(load, vectors, message):
    with pytest.raises(InputError, match=message):
        load(pa.array(vectors, VECTOR))


def test_files_may_differ_in_how_they_store_a_column(tmp_path):
    first = {"a": pa.nulls(1), "b": pa.array(["u"]).dictionary_encode(), "c": pa.nulls(1), "d": pa.nulls(1)}
    pq.write_table(pa.table(first), tmp_path / "1.parquet")
    second = {"d": [[4]], "c": [3], "b": pa.array(["v"], pa.large_string()), "a": ["t"]}
    pq.write_table(pa.table(second), tmp_path / "2.parquet")
    pq.write_table(pa.table({"other": pa.nulls(0)}), tmp_path / "0.parquet")
    found = whole(tmp_path)
    assert_array_equal(found.pop("c"), [nan, 3])
    assert as_lists(found) == {"a": [None, "t"], "b": ["u", "v"], "d__values": [4], "d__offsets": [0, 0, 1]}


def flattened(value):
    return [item for part in value for item in flattened(part)] if isinstance(value, list) else [value]


def test_the_formats_own_conformance_files(real_data):
    for path in sorted((real_data / "parquet").glob("*.parquet")):
        table, found = pq.read_table(path).flatten(), whole(path)
        for name, column in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_list(column.type):
                expected = flattened([row or [] for row in column.to_pylist()])
                if path.name == "nested_lists.snappy.parquet":  # its only nulls are inner lists
                    expected = list(filter(None, expected))
                got = found[f"{name}__values"]
                assert len(found[f"{name}__offsets"]) == len(table) + 1
            else:
                expected, got = column.to_numpy(), found[name]
            assert_array_equal(got, np.array(expected, got.dtype), err_msg=f"{path.name} {name}")
