"""What holds for every estimator: kinds of input and output, bad input, and scikit-learn's own checks."""

import subprocess
import sys
from types import SimpleNamespace

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from instep._base.errors import InputError
from instep.dask import PCA, KMeans, TruncatedSVD
from instep.dask._blocks import arrays as _arrays
from instep.dask._clustering import nearest as _nearest
from tests.dask.samples import blobs, chunked


@pytest.fixture(params=[KMeans, PCA, TruncatedSVD])
def model(request):
    return request.param(2, random_state=0)


def frame():
    return pd.DataFrame(blobs(60, 3), columns=["a", "b", "c"], index=np.arange(60) * 10)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks(model):
    reason = "a weighted row and its copies draw other random numbers, in scikit-learn's KMeans too"
    check_estimator(model, expected_failed_checks={"check_sample_weight_equivalence_on_dense_data": reason})


def test_a_frame_gives_a_lazy_frame_with_its_index(model):
    local = frame().assign(b=lambda f: f.b.round().astype("Int64"), c=lambda f: f.c > 0)
    lazy = dd.from_pandas(local, npartitions=4)
    lazy, local = lazy[lazy.index.to_series() >= 170], local.loc[170:]  # the first partition is now empty
    expected = model.fit_transform(local.to_numpy(float))
    result = model.fit_transform(lazy)
    assert isinstance(result, dd.DataFrame)
    expected = pd.DataFrame(expected, local.index, list(model.get_feature_names_out()))
    pd.testing.assert_frame_equal(result.compute(), expected)
    pd.testing.assert_frame_equal(model.transform(lazy.assign(d="text")[list("dcba")]).compute(), expected)
    if isinstance(model, KMeans):
        pd.testing.assert_series_equal(model.labels_.compute(), model.predict(local))
        assert model.score(lazy, sample_weight=lazy.c) == model.score(lazy, sample_weight=local.c)
    else:
        assert list(model.inverse_transform(result).compute().columns) == ["a", "b", "c"]


def test_two_models_results_in_one_graph_stay_apart():
    rows = frame()
    for data in (dd.from_pandas(rows, npartitions=2), chunked(rows.to_numpy(), 20)):
        models = [PCA(2).fit(rows), PCA(2).fit(rows**2)]
        for result, model in zip(dask.compute(*[m.transform(data) for m in models]), models, strict=True):
            assert_allclose(result, model.transform(rows))


@pytest.mark.parametrize(("given", "returned"), [("f4", "f4"), ("f8", "f8"), ("i2", "f8"), (">f8", "f8")])
def test_an_array_gives_a_lazy_array(model, given, returned):
    rows = blobs(60).astype(given)
    result = model.fit_transform(chunked(rows, 0, 20))
    assert (result.chunks, result.dtype, result.compute().dtype) == (((0, 20, 40), (2,)), returned, returned)
    assert_allclose(result.compute(), model.fit_transform(rows.astype(float)), rtol=1e-5, atol=1e-5)


def test_a_pipeline():
    rows = blobs()
    pipeline = make_pipeline(PCA(2), KMeans(3, random_state=0))
    assert_array_equal(pipeline.fit_predict(chunked(rows, 250)).compute(), pipeline.fit_predict(rows))


def test_the_device_path_with_numpy_standing_in_for_cupy(monkeypatch):
    data, weights = chunked(blobs(), 250), np.arange(600) % 3
    model = KMeans(6, max_samples_per_batch=64.0, random_state=0)
    expected = model.fit(data, sample_weight=weights).cluster_centers_, model.labels_.compute()
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(**vars(np), asnumpy=np.asarray))
    monkeypatch.setitem(sys.modules, "instep.dask._clustering.fused", None)
    for module in (_arrays, _nearest):
        monkeypatch.setattr(module, "on_device", lambda block: True)
    assert_allclose(model.fit(data, sample_weight=weights).cluster_centers_, expected[0])
    assert_array_equal(model.labels_.compute(), expected[1])


@pytest.mark.gpu
def test_cupy_blocks(model):
    cupy = pytest.importorskip("cupy")
    data = chunked(blobs(), 250, 0)
    result = model.fit_transform(data.map_blocks(cupy.asarray)).compute()
    assert isinstance(result, cupy.ndarray)
    assert_allclose(result.get(), model.fit_transform(data).compute(), atol=1e-8)


def spoiled(value):
    rows = blobs(60, 3)
    rows[27, 1] = value
    return chunked(rows, 20, 20)


def lazy(local):
    return dd.from_pandas(local, npartitions=3)


def ragged():
    blocks = [da.from_delayed(dask.delayed(np.ones)((5, width)), (5, 3), float) for width in (3, 4)]
    return da.concatenate(blocks)


BAD_DATA = {
    "Block 1 of X holds NaN or a null in its row 7, column 1": lambda: spoiled(np.nan),
    "Block 1 of X holds -inf in its row 7, column 1": lambda: spoiled(-np.inf),
    r"Block 1 of X holds 1e\+200, which is too large": lambda: spoiled(1e200),
    "Block 1 of X holds NaN or a null in its row 7": lambda: da.ma.masked_equal(spoiled(-999), -999),
    "Block 2 of X holds NaN or a null in its row 19, column 'b'": lambda: lazy(
        frame().assign(b=pd.array([1] * 59 + [None], "Int64"))
    ),
    "Column 'b' of X holds str": lambda: lazy(frame().assign(b="text")),
    "Column 'b' of X holds datetime": lambda: lazy(frame().assign(b=pd.Timestamp("2020"))),
    "more than one column named 'a'": lambda: frame().set_axis(list("aab"), axis=1),
    r"Block 1 of X has the shape \(5, 4\), but X declares 3": ragged,
    "Block 0 of X is a csr_array": lambda: da.ones((9, 3)).map_blocks(scipy.sparse.csr_array),
    "2 dimensions, rows and columns, but it has 1": lambda: da.ones(9),
    "X holds complex128": lambda: da.ones((9, 3), dtype=complex),
    "X has (no rows|0 samples)": lambda: da.ones((0, 3)),
}


@pytest.mark.parametrize("message", BAD_DATA)
def test_bad_data_is_named(model, message):
    with pytest.raises(InputError, match=message):
        model.fit(BAD_DATA[message]())


def test_bad_data_after_fit_is_named(model):
    model.fit(frame())
    with pytest.raises(InputError, match="lacks the column 'b'"):
        model.transform(lazy(frame().drop(columns="b")))
    with pytest.raises(InputError, match=r"X has 4 features, but .* expecting 3"):
        model.transform(da.ones((5, 4)))
    with pytest.raises(InputError, match="Block 1 of X holds NaN"):
        model.transform(spoiled(np.nan)).compute()
    with pytest.raises(InputError, match=r"Block 2 of X holds NaN .* column 'a'"):
        model.transform(lazy(frame().assign(a=[0] * 59 + [np.nan]))).compute()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (KMeans(2.5), "n_clusters is 2.5. Give a whole number of at least 1"),
        (KMeans(tol=-1), "tol is -1. Give a number of at least 0"),
        (KMeans(init="kmeans||"), r"Did you mean 'k-means\|\|'"),
        (KMeans(2, init=np.ones((2, 4))), r"shape \(2, 4\), but 2 clusters of 3 columns"),
        (KMeans(1, init=[[0, np.nan, 0]]), "init holds nan"),
        (KMeans(random_state="7"), "random_state is .7.. Give a whole number"),
        (KMeans(client="tcp://scheduler"), "client must be a distributed.Client"),
        (PCA(4), "n_components=4 is more than X's n_features=3"),
        (PCA(1.0), "Give 1 for one component, or None for all"),
        (PCA(np.float32(1)), "one component or all of the variance"),
        (PCA(3), "X has 2 samples .* at least 3"),
        (PCA(0.5, svd_solver="randomized"), "needs a whole n_components"),
        (TruncatedSVD(svd_solver="randomised"), "Did you mean 'randomized'"),
    ],
)
def test_a_bad_setting_is_named(model, message):
    with pytest.raises(InputError, match=message):
        model.fit(da.ones((2, 3)))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(59), r"shape \(59,\), but X has 60 rows"),
        (np.where(np.arange(60) == 41, -2, 1), "-2.0 for row 41"),
        (np.arange(60) == 0, "n_samples=60, 1 with a weight above zero"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(InputError, match=message):
        KMeans(2).fit(spoiled(0), sample_weight=weights)


def test_too_wide_for_the_exact_solver_is_refused_before_any_work():
    with pytest.raises(InputError, match=r"100000 columns, .* at most 8192"):
        PCA().fit(da.ones((10**6, 10**5), chunks=(10**4, -1)))


@pytest.mark.slow
def test_the_import_gives_the_pip_line_or_else_loads_no_torch():
    script = """
import sys
sys.modules["distributed"] = None
try:
    import instep.dask
except ValueError as error:
    print(error)
del sys.modules["distributed"]
import instep.dask
assert "torch" not in sys.modules
"""
    assert 'pip install ".[dask]"' in subprocess.check_output([sys.executable, "-c", script], text=True)
