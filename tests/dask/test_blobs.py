import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from instep._base.errors import InputError
from instep.dask import make_blobs


def test_the_parts_do_not_change_the_values():
    whole = make_blobs(5000, 40, 4, n_parts=1, random_state=3)
    parts = make_blobs(5000, 40, 4, n_parts=7, random_state=3)
    assert (parts[0].numblocks, parts[0].dtype, parts[1].chunks) == ((7, 1), np.float32, parts[0].chunks[:1])
    for one, other in zip(whole, parts, strict=True):
        assert_array_equal(one.compute(), other.compute())
    assert len(np.unique(whole[0].compute(), axis=0)) == 5000
    assert (make_blobs(5000, 40, 4, n_parts=1, random_state=4)[0] != whole[0]).all().compute()


def test_rows_scatter_about_their_centres():
    centres, spreads = [[0, 0, 0], [5, -5, 50]], [0.5, 2]
    data = make_blobs(
        20_000, centers=centres, cluster_std=spreads, n_parts=3, random_state=0, dtype="float64"
    )
    rows, labels = (part.compute() for part in data)
    for label in (0, 1):
        assert_allclose(rows[labels == label].mean(axis=0), centres[label], atol=0.1)
        assert_allclose(rows[labels == label].std(axis=0), spreads[label], rtol=0.05)
    assert labels.mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    "setting",
    [{"n_samples": 0}, {"centers": [1, 2]}, {"cluster_std": [1, 2]}, {"dtype": "int32"}, {"n_parts": 1.5}],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        make_blobs(**setting)
