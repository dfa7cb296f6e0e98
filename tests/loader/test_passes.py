import gc
import pickle
import threading
from itertools import count, islice

import numpy as np
import pytest

from instep import InputError
from instep.loader import Loader
from instep.loader._sources.table import TableSource
from tests.loader.layouts import ids, numbered, write


def shuffled(**options):
    return Loader(numbered(200), 10, shuffle=True, **options)


def epoch(number, **options):
    loader = shuffled(**options)
    loader.set_epoch(number)
    return ids(loader)


def loader_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("instep-")}


def test_each_pass_is_the_next_epoch():
    loader = shuffled()
    assert [ids(loader), ids(loader)] == [epoch(0), epoch(1)]
    assert epoch(0) != epoch(1) != epoch(1, seed=1) == epoch(1, seed_fn=lambda: 1, parts_per_chunk=4)


def test_a_look_keeps_the_epoch_and_a_short_pass_uses_it_up():
    loader = shuffled()
    next(iter(loader))
    assert ids(islice(loader, 5)) == epoch(0)[:5]
    assert ids(islice(loader, len(loader))) == epoch(1)
    assert ids(loader) == epoch(2)


@pytest.mark.parametrize("rows", [10, 20])
@pytest.mark.parametrize("taken", [1, 2])
def test_a_look_keeps_an_epoch_of_one_or_two_batches(rows, taken):
    looked, other = (Loader(numbered(rows), 10, shuffle=True) for _ in range(2))
    ids(islice(looked, min(taken, len(looked))))
    first, second = ids(looked), ids(looked)
    assert [first, second] == [ids(other), ids(other)] and first != second


def test_repeated_looks_are_warned_of_once(caplog):
    loader = shuffled()
    for _ in range(3):
        next(iter(loader))
        ids(loader)
    assert not caplog.text
    assert ids(next(iter(loader)) for _ in range(5)) == epoch(3)[:1] * 5
    assert caplog.text.count("next(iter(loader))") == 1


def test_an_iterator_goes_on_where_it_was():
    batches = iter(shuffled())
    assert ids(islice(batches, 4)) + ids(batches) == epoch(0)


def test_peek_and_next():
    loader = shuffled()
    seen = [loader.peek(), next(loader), loader.peek(), loader.peek(), next(loader)]
    assert ids(seen) == [epoch(0)[step] for step in (0, 0, 1, 1, 1)]


def test_epochs_runs_through_several():
    loader = shuffled()
    assert (len(loader.epochs(2)), ids(loader.epochs(2))) == (40, epoch(0) + epoch(1))
    assert len(loader) == 20


def test_targets_are_none_an_array_or_a_dict():
    table = numbered(4).append_column("label", [[1, 0, 1, 0]])
    assert Loader(table, 4).peek()[1] is None
    inputs, target = Loader(table, 4, columns=["half"], targets="label").peek()
    assert (list(inputs), target.tolist()) == (["half"], [1, 0, 1, 0])
    inputs, target = Loader(table, 4, targets=["label", "id"]).peek()
    assert (list(inputs), list(target)) == (["half"], ["label", "id"])


def test_transforms_see_the_targets_and_map_comes_last():
    def double(batch):
        return {key: array * 2 for key, array in batch.items()}

    loader = Loader(numbered(3), 3, targets="id", transforms=[double, double])
    ((total,),) = [loader.map(lambda inputs, target: inputs["half"] + target).map(np.sum)]
    assert total == (0 + 1 + 2) * 4 * 1.5


@pytest.mark.parametrize("shuffle", [False, True])
def test_changing_a_batch_changes_nothing_else(shuffle):
    table = numbered(50)
    loader = Loader(table, 10, shuffle=shuffle)
    for inputs, _ in loader:
        inputs["id"][:] = -1
    assert table["id"].to_pylist() == list(range(50))


@pytest.fixture
def collector_off():
    gc.disable()
    yield
    gc.enable()


def test_no_thread_outlives_a_pass(collector_off):
    others = loader_threads()
    with shuffled(window_rows=32) as loader:
        next(loader)
        assert loader_threads() - others
    assert loader_threads() <= others
    for _ in loader:
        break
    assert loader_threads() <= others


def test_the_collector_does_not_wait_for_an_abandoned_pass(collector_off, monkeypatch):
    """It may run on a thread that holds what the pass's threads need, as this one does."""
    busy, released, waits = threading.Event(), threading.Event(), []
    column = TableSource.column

    def held_after_the_first_window(*arguments):
        if next(windows):
            busy.set()
            waits.append(released.wait(20))
        return column(*arguments)

    others, windows = loader_threads(), count()
    loader = Loader(numbered(200).select(["id"]), 10, shuffle=True, window_rows=32)
    monkeypatch.setattr(TableSource, "column", held_after_the_first_window)
    next(loader)
    assert busy.wait(20)
    threads = loader_threads() - others
    del loader
    gc.collect()
    released.set()
    for thread in threads:
        thread.join(20)
    assert waits == [True]
    assert threads
    assert not threads & loader_threads()


def test_a_loader_can_be_sent_to_another_process(tmp_path):
    loader = Loader(write(tmp_path, numbered(200)), 10, shuffle=True)
    ids(loader)
    next(loader)
    assert ids(pickle.loads(pickle.dumps(loader))) == epoch(1)


def test_the_state_after_the_last_batch_is_the_next_epoch():
    loader, resumed = shuffled(), shuffled()
    ids(islice(loader, len(loader)))
    resumed.load_state_dict(loader.state_dict())
    assert ids(resumed) == epoch(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": 201}, "saved with rows=201, and this loader has rows=200"),
        ({"shuffle": False}, "saved with shuffle=False"),
        ({"format": 3}, "Upgrade instep"),
        ({"position": 200}, "past the data's 200 rows"),
        ({"epoch": "1"}, "epoch is '1'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        shuffled().load_state_dict(shuffled().state_dict() | change)
