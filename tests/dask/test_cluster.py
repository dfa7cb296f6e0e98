"""On a real cluster of separate processes."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn.decomposition
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from instep._base.errors import InputError
from instep.dask import PCA, KMeans, TruncatedSVD, make_blobs
from tests.dask.samples import blobs, chunked, correlated

pytestmark = pytest.mark.slow
KINDS = [KMeans, PCA, TruncatedSVD]


def answer(model):
    return model.cluster_centers_ if isinstance(model, KMeans) else model.components_


def assert_becomes_idle(client):
    deadline = time.monotonic() + 30
    while tasks := client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks)):
        assert time.monotonic() < deadline, tasks
        time.sleep(0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_chunk_a_short_chunk_and_a_worker_with_no_data(client, kind):
    rows = blobs()
    busy, idle = client.nthreads()
    assert_becomes_idle(client)
    data = client.persist(chunked(rows, 0, 2, 300, 0), workers=[busy])
    client.gather(client.futures_of(data))  # Not a task, which the idle worker could steal with its block.
    assert {worker: len(keys) for worker, keys in client.has_what().items()} == {busy: 5, idle: 0}
    model = kind(4, client=client, random_state=0).fit(data)
    assert_allclose(answer(model), answer(kind(4, random_state=0).fit(rows)), atol=1e-12)
    # With the same chunks, not one bit depends on the workers.
    assert_array_equal(answer(model), answer(kind(4, random_state=0).fit(chunked(rows, 0, 2, 300, 0))))
    assert_allclose(client.compute(model.transform(data)).result(), model.transform(rows), atol=1e-12)


def test_pca_has_scikit_learns_components_signs_and_variances(client):
    rows = correlated(1000, 128)
    frame = dd.from_pandas(pd.DataFrame(rows).add_prefix("x"), npartitions=5)
    ours, theirs = (
        PCA(20, client=client).fit(frame),
        sklearn.decomposition.PCA(20, svd_solver="full").fit(rows),
    )
    assert_allclose(ours.components_, theirs.components_, atol=1e-10)
    assert_allclose(ours.explained_variance_, theirs.explained_variance_)
    assert_allclose(client.compute(ours.transform(frame)).result(), theirs.transform(rows), atol=1e-9)


def test_more_clusters_than_rows(client):
    with pytest.raises(
        InputError, match=r"n_clusters=12 is more than the rows of X \(n_samples=7\)"
    ) as error:
        KMeans(12, client=client).fit(chunked(blobs(7), 3))
    assert_becomes_idle(client)
    assert error.traceback  # still held, as a notebook would hold it


@pytest.mark.parametrize("kind", KINDS)
def test_nan_names_the_block_and_leaves_no_task(client, kind):
    rows = blobs()
    rows[310, 4] = np.nan
    with pytest.raises(InputError, match=r"Block 3 of X holds NaN .* row 10, column 4") as error:
        kind(2, client=client).fit(da.from_array(rows, chunks=(100, -1)))
    assert_becomes_idle(client)
    assert error.traceback


@pytest.mark.parametrize("kind", KINDS)
def test_a_clone_shares_the_client_and_a_pickle_drops_it(client, kind):
    rows = blobs()
    model = kind(2, client=client, random_state=0).fit(client.persist(chunked(rows, 300)))
    assert clone(model).get_params() == model.get_params()
    saved = pickle.dumps(model)
    assert b"distributed" not in saved
    assert model.client is client
    assert_array_equal(pickle.loads(saved).transform(rows), model.transform(rows))


def test_the_current_client_is_used_if_none_is_given(client):
    here = os.getpid()
    data = da.ones((8, 2), chunks=(4, 2)).map_blocks(lambda block: block * (os.getpid() != here), dtype=float)
    with client.as_current():
        assert PCA(1).fit(data).mean_.tolist() == [1, 1]
        assert make_blobs()[0].numblocks == (2, 1)


def test_forty_fits_in_a_row(client):
    data, _ = make_blobs(400, 4, 3, n_parts=2, random_state=0)
    models = [kind(3, client=client, random_state=0) for kind in KINDS]
    models.append(KMeans(3, client=client, init="random", n_init=1, random_state=0))
    first = [answer(model.fit(data)) for model in models]
    for _ in range(9):
        for model, expected in zip(models, first, strict=True):
            assert_array_equal(answer(model.fit(data)), expected)
    assert_becomes_idle(client)


def test_client_memory_is_flat_at_ten_times_the_data(client):
    def peak(rows):
        data, _ = make_blobs(rows, 16, 4, n_parts=4, random_state=0, dtype="float64")
        tracemalloc.start()
        try:
            for kind in KINDS:
                kind(4, client=client, random_state=0).fit(data)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(100_000)
    assert peak(1_000_000) < small + 2e6  # less than one label for each row


def test_a_worker_dies_during_a_fit(client, caplog):
    data, _ = make_blobs(2000, 4, 6, 4.0, n_parts=4, random_state=0)
    expected = KMeans(6, random_state=0).fit(data)
    killed = []

    def kill_a_worker_that_holds_blocks(record):
        if record.args[0] == 2:
            held = client.has_what()
            killed.append(client.run(os.getpid)[max(held, key=lambda worker: len(held[worker]))])
            os.kill(killed[0], signal.SIGKILL)

    caplog.set_level(logging.DEBUG, "instep.dask._clustering.lloyd")
    log = logging.getLogger("instep.dask._clustering.lloyd")
    log.addFilter(kill_a_worker_that_holds_blocks)
    try:
        model = KMeans(6, client=client, random_state=0).fit(data)
    finally:
        log.removeFilter(kill_a_worker_that_holds_blocks)
    assert killed
    assert model.n_iter_ > 2
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_)


def test_the_example():
    example = Path(__file__).parents[2] / "examples/dask_clustering.py"
    output = subprocess.check_output([sys.executable, example, "--rows", "5000"], text=True)
    assert "100.0% of rows" in output
