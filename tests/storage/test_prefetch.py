import threading
import time
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep import InputError
from instep._storage.emulation.accelerator import Accelerator
from instep._storage.emulation.pace import take_step
from instep._storage.emulation.prefetch import Prefetcher, pieces
from instep._storage.stores.local import LocalStore
from instep._storage.stores.reader import Reader
from instep._storage.workloads.parameters import Workload
from tests.storage import small


def feed_of(workload, store, names, patience=60):
    sources = [Reader(store, 4096) for _ in range(workload.threads)]
    return Prefetcher(
        workload, names, sources, pieces(workload, 0, 0, 1), on_progress=lambda: None, patience=patience
    )


def settle(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    time.sleep(0.05)


@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 12), st.integers(1, 8))
def test_each_sample_goes_to_one_rank_within_the_steps(files, per_file, ranks, batch):
    workload = Workload("w", num_files_train=files, num_samples_per_file=per_file, batch_size=batch)
    shares = [
        [(file, sample) for file, wanted in pieces(workload, 3, rank, ranks) for sample in wanted]
        for rank in range(ranks)
    ]
    assert sorted(sample for share in shares for sample in share) == [
        divmod(n, per_file) for n in range(files * per_file)
    ]
    lengths = list(map(len, shares))
    assert max(lengths) - min(lengths) <= 1
    assert (workload.steps(ranks) - 1) * batch < max(lengths) <= workload.steps(ranks) * batch


def test_each_epoch_has_its_own_order():
    workload = Workload("w", num_files_train=5000)
    first, second = ([file for file, _ in pieces(workload, epoch, 0, 1)] for epoch in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(5000))


@pytest.mark.parametrize(("format", "per_file"), [("tfrecord", 1), ("tfrecord", 7), ("npy", 7)])
def test_any_threads_and_batch_finish(tmp_path, format, per_file):
    changes = {
        "num_files_train": 11,
        "format": format,
        "num_samples_per_file": per_file,
        "record_length": 1600,
    }
    store, names = small.generate(small.workload(tmp_path, **changes))

    @given(
        st.integers(0, 13), st.integers(1, 30), st.integers(0, 2), st.sampled_from(["pytorch", "tensorflow"])
    )
    def check(threads, batch, prefetch, loader):
        reader = {
            "read_threads": threads,
            "batch_size": batch,
            "prefetch_size": prefetch,
            "data_loader": loader,
        }
        workload = Workload("w", **changes, **reader)
        with feed_of(workload, store, names) as feed:
            for taken in range(0, workload.samples, batch):
                feed.take(min(batch, workload.samples - taken))
        assert feed.delivered == 11 * per_file

    check()


def test_reading_stays_a_bounded_distance_ahead(tmp_path):
    workload = small.workload(tmp_path, num_files_train=30, batch_size=2)
    with feed_of(workload, *small.generate(workload)) as feed:
        settle(lambda: feed.delivered >= 12)
        assert feed.delivered == (4 + 2) * 2  # threads + prefetch, in batches
        feed.take(2)
        settle(lambda: feed.delivered >= 14)
        assert feed.delivered == 14


def test_a_stuck_read_holds_back_later_ones_and_is_named(tmp_path):
    workload = small.workload(tmp_path, num_files_train=10)
    _, names = small.generate(workload)
    first, release = names[next(pieces(workload, 0, 0, 1))[0]], threading.Event()

    class Stuck(LocalStore):
        def open(self, name):
            if name == first:
                release.wait()
            return super().open(name)

    with feed_of(workload, Stuck(tmp_path), names, patience=0.1) as feed:
        try:
            with pytest.raises(TimeoutError, match=first):
                feed.take(1)
            assert feed.delivered == 0
        finally:
            release.set()


def test_a_file_that_vanishes_is_named(tmp_path):
    workload = small.workload(tmp_path)
    store, names = small.generate(workload)
    store.remove(names[2])
    with (
        pytest.raises(InputError, match=r"img_2_of_4\.tfrecord cannot be read: No such"),
        feed_of(workload, store, names) as feed,
    ):
        for _ in range(4):
            feed.take(1)


@given(st.lists(st.floats(0, 0.5), min_size=1, max_size=20))
def test_the_accelerator_repays_short_delays_and_never_runs_fast(delays):
    now, late = 0.0, iter(delays)

    def sleep(seconds):
        nonlocal now
        now += seconds + next(late)

    accelerator = Accelerator(1.0, lambda: now, sleep)
    for _ in delays:
        accelerator.compute()
    assert now == pytest.approx(len(delays) + delays[-1] + sum(max(0, delay - 0.1) for delay in delays[:-1]))


def test_only_the_barriers_own_latency_overlaps_the_step():
    class Late:
        def barrier(self, name):
            time.sleep(0.02)

        def phase(self, name):
            return nullcontext()

    slept = []
    assert take_step(Late(), Accelerator(0.5, sleep=slept.append), barrier_seconds=0.001) >= 0.02
    assert slept == [0.499]
