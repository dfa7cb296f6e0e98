import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep._base.order import BlockOrder, share

orders = st.builds(
    BlockOrder,
    count=st.integers(1, 600) | st.integers(16_000, 70_000),
    window_rows=st.integers(2_000, 80_000),
    seed=st.integers(0, 2**64),
    stretches=st.sampled_from([1, 4, 16, 512]),
) | st.builds(BlockOrder, count=st.integers(1, 300), window_rows=st.integers(1, 100))


def epoch_rows(order, epoch, batch_size):
    cuts = range(0, order.count, batch_size)
    return [order.rows(epoch, range(start, min(start + batch_size, order.count))) for start in cuts]


@given(orders, st.integers(0, 9), st.integers(1, 3))
def test_an_epoch_has_each_row_once(order, epoch, batches):
    rows = np.concatenate(epoch_rows(order, epoch, -(-order.count // batches)))
    assert np.array_equal(np.sort(rows), np.arange(order.count))


@given(orders, st.data())
def test_the_rows_before_a_position_do_not_depend_on_the_batch_size(order, data):
    stop = data.draw(st.integers(0, min(order.count, 3000)))
    cut = data.draw(st.integers(0, stop))
    in_two = [*order.rows(1, range(cut)), *order.rows(1, range(cut, stop))]
    assert sorted(in_two) == sorted(order.rows(1, range(stop)))


@given(orders)
def test_a_window_is_bounded_and_read_in_few_ranges(order):
    for number in {0, order.windows - 1}:
        ranges = order.window(0, number).row_ranges(np.arange(order.lanes))
        assert sum(map(len, ranges)) <= max(order.stretches, order.window_rows)
        assert len(ranges) <= 2 * order.stretches + 1


@given(orders)
def test_later_ranges_are_the_rows_of_the_later_windows(order):
    window = order.window(0, order.windows // 2)
    later = [row for run in window.later_ranges(np.arange(order.lanes)) for row in run]
    assert sorted(later) == sorted(order.rows(0, range(window.positions.stop, order.count)))


@pytest.mark.parametrize("ranks", [2, 3, 4, 7, 9, 64])
@pytest.mark.parametrize("batch_size", [256, 1000, 4099])
def test_a_rank_needs_only_its_share_of_the_lanes(ranks, batch_size):
    order = BlockOrder(10**9, 10**6)
    batches = [order.arrange(range(step * batch_size, (step + 1) * batch_size)) for step in range(64)]
    for rank in range(ranks):
        mine = share(range(batch_size), rank, ranks)
        lanes = np.unique(order.lane_of(np.concatenate([batch[mine.start : mine.stop] for batch in batches])))
        assert len(lanes) <= order.lanes / ranks + 3


def test_unshuffled_rows_are_in_order():
    assert np.array_equal(np.concatenate(epoch_rows(BlockOrder(100, 7, shuffle=False), 3, 9)), np.arange(100))


def test_a_row_may_come_anywhere_in_the_epoch():
    order = BlockOrder(200, 64)
    steps = [
        np.flatnonzero(np.concatenate(epoch_rows(order, epoch, 50)) == 0)[0] // 50 for epoch in range(100)
    ]
    assert np.bincount(steps, minlength=4).min() >= 12  # 25 are expected, give or take 4.3


def test_files_that_are_sorted_alike_do_not_line_up():
    order = BlockOrder(16 * 100_000, 20_000)
    places_in_file = order.rows(0, range(512)) % 100_000
    assert len(set(places_in_file // 10_000)) >= 6


def test_a_trillion_rows_need_no_table():
    assert len(set(BlockOrder(10**12, 20_000).rows(0, range(10**11, 10**11 + 500)))) == 500


def test_the_order_is_the_same_in_every_release():
    """Saved states depend on it."""
    assert BlockOrder(100_000, 20_000, seed=1).rows(2, range(50_000, 50_004)).tolist() == [
        26111,
        32202,
        975,
        73003,
    ]
