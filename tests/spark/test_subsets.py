import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from instep.spark._learners.subsets import split


@given(st.lists(st.integers(0, 40), min_size=1, max_size=4), st.floats(0.01, 0.99))
def test_a_fraction_splits_each_ranks_rows_in_two(counts, fraction):
    for rank, count in enumerate(counts):
        parts = split([[count, 0] for count in counts], rank, fraction)
        rows = np.concatenate([part.local_rows(np.arange(part.count)) for part in parts])
        assert sorted(rows[rows >= 0]) == list(range(count))
    if sum(counts) > 1:
        assert min(part.count for part in parts) >= 1
        assert abs(parts[1].count - fraction * sum(counts)) <= 1


def test_marked_rows_follow_the_others_on_each_rank():
    train, val = split([[3, 1], [2, 2]], 1, 0.0)
    assert train.local_rows(np.arange(5)).tolist() == [-1, -1, -1, 0, 1]
    assert val.local_rows(np.arange(3)).tolist() == [-1, 2, 3]
