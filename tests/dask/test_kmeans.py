import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

from instep.dask import KMeans, make_blobs
from instep.dask._clustering import rows as _rows
from tests.dask.samples import blobs, chunked


@pytest.mark.parametrize("tol", [0, 1e-2])
@pytest.mark.parametrize("weighted", [False, True])
def test_from_one_start_it_is_scikit_learn(tol, weighted):
    rows = blobs()
    weights = np.random.default_rng(1).random(len(rows)) if weighted else None
    theirs = sklearn.cluster.KMeans(6, init=rows[:6], tol=tol).fit(rows, sample_weight=weights)
    data = chunked(rows, 100, 0, 3, 250)
    ours = KMeans(6, init=rows[:6], tol=tol).fit(data, sample_weight=weights)
    assert ours.n_iter_ == theirs.n_iter_
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-12)
    assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-12)
    assert_array_equal(ours.labels_.compute(), theirs.labels_)
    assert_allclose(ours.transform(data).compute(), theirs.transform(rows), atol=1e-9)
    assert ours.score(data, sample_weight=weights) == pytest.approx(-theirs.inertia_, rel=1e-12)


def test_real_transformer_temperatures(real_data):
    frame = pd.read_csv(real_data / "ett/ETTh1.csv").drop(columns="date")
    start = frame.to_numpy()[::3000]
    ours = KMeans(len(start), init=start).fit(dd.from_pandas(frame, npartitions=3))
    assert_allclose(ours.cluster_centers_, sklearn.cluster.KMeans(6, init=start).fit(frame).cluster_centers_)


def test_an_empty_cluster_takes_the_farthest_row_as_in_scikit_learn():
    rows = blobs()
    start = np.vstack([rows[:5], np.full(5, 1e3)])
    ours = KMeans(6, init=start).fit(chunked(rows, 200, 200))
    assert_allclose(ours.cluster_centers_, sklearn.cluster.KMeans(6, init=start).fit(rows).cluster_centers_)


@pytest.mark.parametrize("init", ["k-means||", "random"])
def test_fewer_distinct_rows_than_clusters_ends_with_a_warning(init):
    rows = np.repeat([[0.1, 0.7], [0.3, 0.9], [5.1, 0.2]], 70, axis=0)
    with pytest.warns(ConvergenceWarning, match="of the 5 clusters have rows"):
        model = KMeans(5, init=init, n_init=1, random_state=0).fit(chunked(rows, 90))
    assert model.inertia_ < 1e-20
    assert model.n_iter_ < 10


@settings(max_examples=12)
@given(
    sizes=st.lists(st.integers(0, 60), min_size=1, max_size=5),
    init=st.sampled_from(["k-means||", "random"]),
    whole=st.booleans(),
    seed=st.integers(0, 9),
)
def test_the_chunks_do_not_matter(sizes, init, whole, seed):
    rows = blobs(300).round() if whole else blobs(300)  # whole numbers give exact ties
    weights = np.arange(300) % 4
    model = KMeans(7, init=init, n_init=2, max_iter=3, random_state=seed)
    expected = model.fit(rows, sample_weight=weights).cluster_centers_
    model.fit(chunked(rows, *sizes), sample_weight=chunked(weights, 17, 200))
    assert_allclose(model.cluster_centers_, expected, atol=1e-12)


def test_small_blocks_may_be_joined_and_many_are_merged_in_a_tree(monkeypatch):
    rows = blobs()
    data = da.from_array(np.asfortranarray(rows), chunks=(15, 2))
    model = KMeans(6, max_iter=2, random_state=0)
    expected = model.fit(rows).cluster_centers_
    assert_allclose(model.fit(data).cluster_centers_, expected)
    monkeypatch.setattr(_rows, "JOINED_BYTES", 4000)
    assert_allclose(model.fit(data).cluster_centers_, expected)
    assert model.labels_.chunks == (data.chunks[0],)


def test_the_start_finds_every_blob_and_the_seed_matters():
    data, _, truth = make_blobs(3000, 8, 20, 0.1, n_parts=2, random_state=0, return_centers=True)
    found = [KMeans(20, random_state=seed).fit(data).cluster_centers_ for seed in range(3)]
    assert all(cdist(truth, centres).min(axis=1).max() < 0.1 for centres in found)
    assert not np.allclose(found[0], found[1])


@pytest.mark.parametrize("init", ["k-means||", "random"])
def test_rows_without_weight_attract_no_centre(init):
    rows = np.vstack([blobs(100), blobs(500) + 1e3])
    model = KMeans(4, init=init, n_init=1, random_state=0)
    assert model.fit(chunked(rows, 300), sample_weight=np.arange(600) < 100).cluster_centers_.max() < 50


def test_each_row_can_be_its_own_cluster_even_with_little_oversampling():
    model = KMeans(9, oversampling_factor=0.1, random_state=0).fit(chunked(blobs(9), 4))
    assert sorted(model.labels_.compute()) == list(range(9))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_mean_of_a_million(dtype):
    far = (blobs(spread=1) + 1e6).astype(dtype)
    near = far.astype(float) - 1e6
    theirs = sklearn.cluster.KMeans(6, init=near[:6]).fit(near)
    ours = KMeans(6, init=far[:6]).fit(chunked(far, 250))
    assert_allclose(ours.cluster_centers_ - 1e6, theirs.cluster_centers_, atol=1e-8)
    assert_allclose(ours.transform(far), theirs.transform(near), rtol=1e-6)
    assert ours.inertia_ == pytest.approx(theirs.inertia_)


def test_unknown_chunk_sizes():
    rows = blobs()
    data, keep = chunked(rows, 200, 200), rows[:, 0] > 0
    mask = data[:, 0] > 0
    model = KMeans(3, random_state=0).fit(data[mask], sample_weight=abs(data[mask][:, 1]))
    expected = KMeans(3, random_state=0).fit(rows[keep], sample_weight=abs(rows[keep, 1]))
    assert_allclose(model.cluster_centers_, expected.cluster_centers_)
    assert model.labels_.shape == (keep.sum(),)
    assert_array_equal(model.labels_.compute(), expected.labels_)
    assert_array_equal(model.predict(data[mask]).compute(), expected.labels_)
