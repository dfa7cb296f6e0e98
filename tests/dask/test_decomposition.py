import dask.array as da
import numpy as np
import pytest
import sklearn.decomposition
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from instep.dask import PCA, TruncatedSVD
from tests.dask.samples import chunked, correlated

ATTRIBUTES = ("components_", "explained_variance_", "explained_variance_ratio_", "singular_values_")


def assert_same(ours, theirs, data, rows, tolerance=1e-9):
    for name in (*ATTRIBUTES, "mean_", "noise_variance_", "n_components_"):
        if hasattr(theirs, name):
            assert_allclose(getattr(ours, name), getattr(theirs, name), tolerance, tolerance, err_msg=name)
    scores = ours.transform(data)
    assert_allclose(scores.compute(), theirs.transform(rows), atol=100 * tolerance)
    restored = theirs.inverse_transform(theirs.transform(rows))
    assert_allclose(ours.inverse_transform(scores).compute(), restored, atol=100 * tolerance)


@pytest.mark.parametrize(("wanted", "whiten"), [(10, False), (10, True), (None, False), (0.9, False)])
def test_pca_is_scikit_learns(wanted, whiten):
    rows = correlated(1000, 128)
    data = chunked(rows, 0, 1, 300, 0, 50, 400)
    theirs = sklearn.decomposition.PCA(wanted, whiten=whiten, svd_solver="full").fit(rows)
    assert_same(PCA(wanted, whiten=whiten).fit(data), theirs, data, rows)


def test_truncated_svd_is_scikit_learns():
    rows = correlated(1000, 128)
    data = da.from_array(rows, chunks=(300, 50))
    theirs = sklearn.decomposition.TruncatedSVD(10, algorithm="arpack", random_state=0).fit(rows)
    assert_same(TruncatedSVD(10).fit(data), theirs, data, rows)


def test_fewer_rows_than_columns():
    rows = correlated(12, 40)
    data = chunked(rows, 5)
    assert_same(PCA(4).fit(data), sklearn.decomposition.PCA(4, svd_solver="full").fit(rows), data, rows)
    assert PCA().fit(data).components_.shape == (12, 40)


@pytest.mark.parametrize("solver", ["full", "randomized"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_mean_of_a_million_and_a_spread_of_one(solver, dtype):
    rows = (correlated(2500, 30, decay=0.7) + 1e6).astype(dtype)
    exact = rows.astype(float)
    for kind, matrix in ((PCA, exact - exact.mean(axis=0)), (TruncatedSVD, exact)):
        model = kind(4, svd_solver=solver, random_state=0).fit(chunked(rows, 1, 2100))
        _, values, vectors = np.linalg.svd(matrix, full_matrices=False)
        assert_allclose(model.singular_values_, values[:4], rtol=1e-7)
        assert_allclose(abs(model.components_ @ vectors[:4].T), np.eye(4), atol=1e-6)


def test_a_column_in_large_units_and_a_constant_one():
    rows = correlated(500, 6) * [1, 1e-2, 1e9, 1, 0, 1]
    model = PCA(whiten=True).fit(chunked(rows, 200))
    assert_allclose(model.singular_values_[:5], np.linalg.svd(rows - rows.mean(axis=0))[1][:5], rtol=1e-5)
    assert abs(model.transform(rows)[:, 5]).max() < 1e-3
    assert PCA(1).fit(np.ones((5, 3))).explained_variance_ratio_.tolist() == [0]


def test_very_wide_data_is_solved_without_a_square_matrix():
    random = np.random.default_rng(0)
    rows = (random.standard_normal((30, 30)) * 0.6 ** np.arange(30)) @ random.standard_normal((30, 9000)) + 1
    data = chunked(rows, 12)
    theirs = sklearn.decomposition.PCA(3, svd_solver="full").fit(rows)
    assert_same(PCA(3, iterated_power=2, random_state=0).fit(data), theirs, data, rows, 1e-7)


@settings(max_examples=12)
@given(sizes=st.lists(st.integers(0, 25), max_size=7), kind=st.sampled_from([PCA, TruncatedSVD]))
def test_the_chunks_do_not_matter_even_before_the_randomized_solver_converges(sizes, kind):
    rows = correlated(200, 40)
    model = kind(3, svd_solver="randomized", iterated_power=0, random_state=1)
    assert_allclose(model.fit(chunked(rows, *sizes)).components_, model.fit(rows).components_, atol=1e-10)


@pytest.mark.parametrize("kind", [PCA, TruncatedSVD])
def test_each_block_is_read_once_even_if_its_size_is_unknown(kind):
    reads = []

    def read(block):
        reads.append(len(block))
        return block

    data = chunked(correlated(60, 4), 10, 20).map_blocks(
        read, chunks=((np.nan,) * 3, 4), meta=np.empty((0, 0))
    )
    kind(2).fit_transform(data)
    assert sorted(reads) == [10, 20, 30]
