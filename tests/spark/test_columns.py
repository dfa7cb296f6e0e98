from contextlib import ExitStack
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from instep import InputError
from instep._base.spark_vectors import SparseRows
from instep.spark._columns import decode, fitted_shape
from instep.spark._executor.forecasting import whole_series
from instep.spark._executor.spool import Spool

VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def vector(row, dense):
    if dense:
        return {"type": 1, "values": list(row)}
    return {"type": 0, "size": len(row), "indices": list(np.flatnonzero(row)), "values": list(row[row != 0])}


@given(
    arrays(float, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.sampled_from([0, 1, -2.5])),
    st.data(),
)
def test_any_mix_of_dense_and_sparse_vectors_comes_back_from_the_spool(rows, data):
    column = pa.array([vector(row, data.draw(st.booleans())) for row in rows], VECTOR)
    pieces = [decode("x", column[start : start + 2], "float32") for start in range(0, len(rows), 2)]
    with ExitStack() as undo:
        spool = Spool("x", pieces[0], undo)
        for piece in pieces:
            spool.append(piece)
        wanted = np.array(data.draw(st.permutations(range(len(rows)))))
        np.testing.assert_array_equal(spool.rows()[wanted], rows[wanted])


@pytest.mark.parametrize(("filled", "dense"), [(100, False), (200, True)])
def test_a_sparse_column_that_is_fairly_full_is_made_dense_once(filled, dense):
    rows = np.random.default_rng(0).permuted(np.tile(np.arange(1000.0) < filled, (1100, 1)), axis=1) * 1.5
    with ExitStack() as undo:
        spool = Spool("x", SparseRows.of(rows), undo)
        spool.append(SparseRows.of(rows))
        assert isinstance(spool.rows(), np.ndarray) == dense
        np.testing.assert_array_equal(spool.rows()[:], rows)


def test_a_wide_sparse_column_stays_small_and_its_files_have_no_names(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", f"{tmp_path},/elsewhere")
    rows = decode(
        "x", pa.array([{"type": 0, "size": 2**30, "indices": [7], "values": [1.0]}] * 500, VECTOR), "float32"
    )
    with ExitStack() as undo:
        spool = Spool("x", rows, undo)
        spool.append(rows)
        assert (spool.rows().shape, spool.rows().values.size) == ((500, 2**30), 500)
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([True, False], "int64"),
        ([2**53 + 1], "int64"),
        ([Decimal("1.5")], "float32"),
        ([[[1.0, 2.0]] * 3] * 2, "float32"),
    ],
)
def test_scalars_and_nested_arrays(values, dtype):
    rows = decode("x", pa.array(values), "float32")
    assert (rows.tolist(), rows.dtype) == (values, dtype)


@pytest.mark.parametrize(
    ("column", "words"),
    [
        (pa.array([1.0, None]), "a null"),
        (pa.array([[1.0], None]), "a null"),
        (pa.array([[[1, None]]]), "a null"),
        (pa.array([None], VECTOR), "a null"),
        (pa.array([[0.0, np.nan]]), "NaN"),
        (pa.array([-np.inf]), "-inf"),
        (pa.array([1e300]), r"1e\+300, which is too large for float32"),
        (pa.array([[1, 2], [1, 2, 3]]), "2 values in one, and 3 in another"),
        (pa.array([vector(np.ones(2), True), vector(np.ones(5), False)], VECTOR), "2 values in one, and 5"),
        (
            pa.array([{"type": 0, "size": 2, "indices": [2], "values": [1.0]}], VECTOR),
            "index 2 in a vector of 2",
        ),
    ],
)
def test_bad_values_are_named_with_their_column(column, words):
    with pytest.raises(InputError, match=f"Column 'pixels' .*{words}"):
        decode("pixels", column, "float32")


def test_shapes():
    assert fitted_shape("x", [784], [-1, 1, 28, 28], "input_shapes") == [1, 28, 28]
    assert fitted_shape("x", [2], [2], "input_shapes") == [2]
    assert fitted_shape("x", [], [-1], "input_shapes") == []
    with pytest.raises(InputError, match=r"'x' has 784 values .* \[-1, 27, 28\] in input_shapes"):
        fitted_shape("x", [784], [-1, 27, 28], "input_shapes")


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=60).map(sorted), st.integers(1, 8), st.integers(1, 20)
)
def test_no_series_is_cut_in_two(labels, batch_rows, rows):
    batches = pa.table({"instep_series": labels}).to_batches(batch_rows)
    tables = [table["instep_series"].to_pylist() for table in whole_series(iter(batches), rows)]
    assert [label for table in tables for label in table] == labels
    assert sum(len(set(table)) for table in tables) == len(set(labels))
    assert max(map(len, tables)) <= rows + batch_rows + max(map(labels.count, labels))
