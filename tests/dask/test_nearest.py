"""The kernels, against SciPy's distances."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from instep.dask._clustering.fused import fused_cluster_sums, fused_nearest
from instep.dask._clustering.nearest import plain_cluster_sums, plain_nearest


@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 37), st.integers(1, 19)),
    dtype=st.sampled_from(["float32", "float64"]),
    mean=st.sampled_from([0, 1e3]),
    scale=st.sampled_from([1e-25, 1, 1e25]),
    seed=st.integers(0, 99),
)
def test_both_kernels_equal_a_direct_search(shape, dtype, mean, scale, seed):
    (count, width, clusters), random = shape, np.random.default_rng(seed)
    rows = ((random.standard_normal((count, width)) + mean) * scale).astype(dtype)
    centres, weights = (random.standard_normal((clusters, width)) + mean) * scale, random.random(count)
    squared = cdist(rows, centres, "sqeuclidean")
    sums = np.zeros((clusters, width + 1))
    np.add.at(sums, squared.argmin(axis=1), np.column_stack([rows, np.ones(count)]) * weights[:, None])
    for labels, found in (fused_nearest(rows, centres), plain_nearest(rows, centres, 16)):
        assert_array_equal(labels, squared.argmin(axis=1))
        assert_allclose(found, squared.min(axis=1), rtol=1e-12)
    assert_allclose(fused_cluster_sums(rows, weights, centres), sums, rtol=1e-9)
    assert_allclose(plain_cluster_sums(rows, weights, centres, 16), sums, rtol=1e-9)


def test_gaps_too_small_for_float32_are_resolved():
    random = np.random.default_rng(0)
    centres = random.standard_normal((2, 28))
    sides = random.choice([-1e-11, 1e-11], 1000)
    rows = centres.mean(axis=0) + sides[:, None] * (centres[1] - centres[0])
    assert_array_equal(fused_nearest(rows, np.vstack([centres, centres + 50]))[0], sides > 0)


def test_a_far_centre_or_row_does_not_blur_the_others():
    centres = np.array([[0.0], [1.0], [1e15]])
    assert fused_nearest(np.array([[0.4], [0.6], [9e14]]), centres)[0].tolist() == [0, 1, 2]
    assert fused_nearest(np.array([[1e10], [-1e10]]), np.array([[0.0], [1e-3]]))[0].tolist() == [1, 0]
    assert fused_nearest(np.array([[1e60]]), centres)[1].tolist() == [pytest.approx(1e120)]


def test_an_exact_tie_goes_to_the_first_centre():
    rows = np.tile([1.0, 0, 0, 0, 0], (37, 1))
    centres = np.array([[9.0, 1, 7, 3, 3], [2, 0, 0, 0, 0], [0, 0, 0, 0, 0]])
    assert set(fused_nearest(rows, centres)[0]) == {1}


def test_subnormal_numbers_count():
    rows = np.array([[1e-40], [3e-40]], np.float32)
    assert fused_nearest(rows, rows.astype(np.float64))[0].tolist() == [0, 1]


def test_rows_in_another_byte_order_or_with_strides():
    random = np.random.default_rng(0)
    rows, centres = random.standard_normal((40, 12)).astype(">f4")[::2, ::2], random.standard_normal((6, 5)).T
    assert_array_equal(fused_nearest(rows, centres)[0], cdist(rows, centres).argmin(axis=1))


@pytest.mark.slow
def test_threads_that_start_together_share_one_kernel_and_load_no_torch(tmp_path):
    script = """if True:
        import sys, numpy as np
        from concurrent.futures import ThreadPoolExecutor
        from instep.dask._clustering.fused import fused_nearest
        found = ThreadPoolExecutor(4).map(fused_nearest, [np.eye(3)] * 4, [np.eye(3)] * 4)
        assert [labels.tolist() for labels, _ in found] == [[0, 1, 2]] * 4
        assert not {"torch", "numba"} & sys.modules.keys()
    """
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"INSTEP_CACHE": str(tmp_path)}, check=True
    )
    assert len(list((tmp_path / "kernels").iterdir())) == 1
