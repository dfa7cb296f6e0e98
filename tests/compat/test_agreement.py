"""One round of a channel, caught with any operations outstanding on each of three ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from instep.compat.horovod._channel import Channel
from instep.compat.horovod._operations import Barrier

RANKS = [0, 1, 2]


def agree(pending):
    """For each rank, the names that it would run, in order; and whether names were exchanged."""
    meeting, posts, exchanged = threading.Barrier(len(RANKS), timeout=20), [None] * len(RANKS), set()

    def one_rank(rank):
        def gather(value):
            posts[rank] = value
            meeting.wait()
            everyone = posts.copy()
            meeting.wait()
            return everyone

        def allreduce(values, op):
            values[:] = sum(gather(values.copy()))

        def gather_bytes(text):
            exchanged.add(rank)
            return gather(text)

        transport = SimpleNamespace(allreduce=allreduce, gather_bytes=gather_bytes)
        channel = Channel(SimpleNamespace(rank=rank, ranks=RANKS, size=len(RANKS), transport=transport))
        own = [Barrier(name, "barrier") for name in pending[rank]]
        for serial, operation in enumerate(own):
            operation.issue(channel, serial, operation.name)
        return "".join(operation.name for operation in channel._agree(own))

    with ThreadPoolExecutor(len(RANKS)) as pool:
        return list(pool.map(one_rank, RANKS)), bool(exchanged)


@given(st.lists(st.text("abcd", min_size=1, max_size=5), min_size=3, max_size=3))
def test_all_ranks_run_the_same_operations_and_only_those_that_all_have_issued(pending):
    (first, *others), _ = agree(pending)
    assert others == [first, first]
    assert all(first.count(name) <= own.count(name) for name in first for own in pending)
    assert bool(first) == bool(set.intersection(*map(set, pending)))


def test_a_rank_whose_operations_are_the_mean_of_all_ranks_does_not_run_ahead():
    for name in "bcdefghijklmnopqrstuvwxyz":
        assert agree(["a" + name, "a" + 2 * name, "a"])[0] == ["a"] * 3


def test_the_same_operations_in_other_orders_need_no_exchange_of_names():
    assert agree(["abc", "cba", "bac"]) == (["abc"] * 3, False)
