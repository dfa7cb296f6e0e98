import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from instep._base.order import Permutation


@given(st.integers(0, 3000), st.integers(0, 2**64))
def test_it_is_a_bijection(size, key):
    permutation = Permutation(size, key)
    values = permutation(np.arange(size))
    assert sorted(values) == list(range(size))


@pytest.mark.parametrize("size", [5, 40])
def test_every_value_is_equally_likely_at_every_position(size):
    counts = np.zeros((size, size))
    for key in range(400):
        counts[np.arange(size), Permutation(size, key)(np.arange(size))] += 1
    assert stats.chisquare(counts.ravel()).pvalue > 1e-3


def test_neighbours_are_unrelated():
    values = Permutation(100_000, 7)(np.arange(100_000))
    assert abs(np.corrcoef(values[:-1], values[1:])[0, 1]) < 0.01
    assert abs(np.corrcoef(values, np.arange(100_000))[0, 1]) < 0.01


@pytest.mark.parametrize("position", [-1, 10])
def test_a_position_outside_the_range_is_refused(position):
    with pytest.raises(IndexError):
        Permutation(10, 0)([position])
