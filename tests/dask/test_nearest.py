"""The kernels, against SciPy's distances."""

import os
import runpy
import subprocess
import sys

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from instep.dask._clustering.compile import compile_kernel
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


def test_an_edit_beside_a_kernel_is_not_hidden_by_the_cache(tmp_path):
    kernel_file = tmp_path / "kernel.py"
    kernel_file.write_text("def scaled(x):\n    return FACTOR * x\n")

    def result_and_hits(factor):
        (tmp_path / "part.py").write_text(f"FACTOR = {factor}")
        names = {"__name__": "__main__", "FACTOR": runpy.run_path(str(tmp_path / "part.py"))["FACTOR"]}
        exec(compile(kernel_file.read_text(), kernel_file, "exec"), names)
        kernel = compile_kernel(names["scaled"], (numba.int64,))
        return kernel(7), sum(kernel.stats.cache_hits.values())

    assert [result_and_hits(factor) for factor in (2, 2, 3)] == [(14, 0), (14, 1), (21, 0)]


KERNEL = """
import numba, runpy, sys
def double(x):
    return 2 * x
kernel = runpy.run_path(sys.argv[1])["compile_kernel"](double, (numba.int64,))
print(kernel(21), sum(kernel.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_workers_that_start_together_compile_once_and_none_needs_a_writable_cache(tmp_path):
    from instep.dask._clustering import compile as _compile

    def start(folder, **environment):
        (folder / "kernel.py").write_text(KERNEL)
        command = [sys.executable, folder / "kernel.py", _compile.__file__]
        inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
        return command, inherited | environment

    locked = tmp_path / "locked"
    locked.mkdir()
    (locked / "__pycache__").touch()  # a file where the folder should be stops even root
    jobs = [start(tmp_path)] * 2 + [start(locked, HOME="/dev/null", XDG_CACHE_HOME="/dev/null")]
    workers = [subprocess.Popen(job, env=env, stdout=subprocess.PIPE, text=True) for job, env in jobs]
    outputs = [worker.communicate()[0].strip() for worker in workers]
    assert sorted(outputs[:2]) == ["42 0", "42 1"]
    assert outputs[2] == "42 0"
