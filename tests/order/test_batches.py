import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from instep._base.order import Order, share

orders = st.builds(
    Order,
    count=st.integers(0, 120),
    batch_size=st.integers(4, 150),
    seed=st.integers(0, 2**63),
    shuffle=st.booleans(),
    run_length=st.integers(1, 40),
)


def rank_samples(order, epoch, step, rank, ranks):
    return order.samples(epoch, share(order.batch(step), rank, ranks))


@given(orders, st.integers(1, 9), st.integers(0, 5))
def test_ranks_take_each_sample_once_in_the_same_global_batches(order, ranks, epoch):
    seen = []
    for step in range(order.steps):
        slices = [rank_samples(order, epoch, step, rank, ranks).tolist() for rank in range(ranks)]
        joined = [sample for piece in slices for sample in piece]
        assert joined == rank_samples(order, epoch, step, 0, 1).tolist()
        assert max(map(len, slices)) - min(map(len, slices)) <= 1
        seen += joined
    assert sorted(seen) == list(range(order.count))


def test_more_ranks_than_samples_leaves_the_last_ranks_empty():
    order = Order(count=2, batch_size=8)
    assert order.steps == 1
    assert [len(rank_samples(order, 0, 0, rank, 5)) for rank in range(5)] == [1, 1, 0, 0, 0]


@given(st.integers(0, 50), st.integers(0, 200), st.integers(1, 12))
def test_share_cuts_as_numpy_does(start, size, parts):
    whole = range(start, start + size)
    expected = [piece.tolist() for piece in np.array_split(np.array(whole), parts)]
    assert [list(share(whole, part, parts)) for part in range(parts)] == expected


def test_runs_are_consecutive_and_begin_elsewhere_in_other_epochs():
    order = Order(count=800, batch_size=64, run_length=8)
    phases = set()
    for epoch in range(12):
        runs = order.samples(epoch, range(800)).reshape(-1, 8)
        assert (np.diff(runs) % 800 == 1).all()
        phases.add(runs[0, 0] % 8)
    assert len(phases) > 3


def test_memory_does_not_depend_on_the_sample_count():
    tracemalloc.start()
    samples = rank_samples(Order(count=10**15, batch_size=256), 0, 10**12, 0, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(samples)) == 256
    assert peak < 100_000


def test_a_long_epoch_is_the_same_in_small_batches_as_all_at_once():
    order = Order(count=13_001, batch_size=700, run_length=3)
    pieces = [order.samples(1, order.batch(step)) for step in range(order.steps)]
    assert np.concatenate(pieces).tolist() == order.samples(1, range(order.count)).tolist()
