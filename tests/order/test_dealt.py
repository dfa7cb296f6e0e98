import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep._base.order import DealtOrder


@given(st.integers(1, 3000), st.integers(0, 5), st.integers(0, 3), st.data())
def test_an_epoch_takes_every_row_once_however_it_is_cut(count, seed, epoch, data):
    order, cut = DealtOrder(count, 7, seed), data.draw(st.integers(0, count))
    whole = order.samples(epoch, range(count))
    assert sorted(whole) == list(range(count))
    assert [*order.samples(epoch, range(cut)), *order.samples(epoch, range(cut, count))] == whole.tolist()


def test_a_set_large_enough_to_be_read_in_runs_is_still_taken_once():
    count = 3 * 2**20 + 17
    assert (np.bincount(DealtOrder(count, 64).samples(1, range(count)), minlength=count) == 1).all()


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_hold_nearly_equal_shares_of_every_batch(ranks):
    order = DealtOrder(60_000, 32 * ranks)
    owners = order.samples(0, range(order.count)) * ranks // order.count
    shares = [np.bincount(owners[order.batch(step)], minlength=ranks) for step in range(order.steps - 1)]
    assert np.abs(np.array(shares) - 32).max() <= 3  # A plain shuffle strays by 15.


def test_epochs_mix_different_rows_unless_shuffle_is_off():
    def batches(shuffle, epoch):
        return DealtOrder(6400, 64, shuffle=shuffle).samples(epoch, range(6400)).reshape(100, 64)

    assert (batches(False, 0) == batches(False, 1)).all()
    assert max(len(set(batches(True, 0)[0]) & set(batch)) for batch in batches(True, 1)) < 10
