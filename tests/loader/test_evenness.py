import json
from itertools import chain, islice, pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instep._base.errors import InputError
from instep._base.order import BlockOrder
from instep.loader import Loader
from tests.loader.layouts import global_batches, ids, job, numbered, write


@st.composite
def cases(draw):
    rows = draw(st.integers(9, 300))
    ranks = draw(st.integers(1, 9))
    return {
        "rows": rows,
        "cuts": sorted(draw(st.lists(st.integers(0, rows) | st.sampled_from([0, 1, rows]), max_size=4))),
        "group": draw(st.sampled_from([3, 17, 1000])),
        "ranks": ranks,
        "batch": draw(st.integers(ranks, 90)),
        "window": draw(st.sampled_from([48, 100, 1000])),
        "shuffle": draw(st.booleans()),
        "interleave": draw(st.booleans()),
        "drop_last": draw(st.booleans()),
    }


def planned(rows, batch, ranks, order, drop_last=False):
    edges = list(range(0, rows + 1, batch))
    if not drop_last and edges[-1] < rows:
        joins = rows - edges[-1] < ranks and len(edges) > 1
        edges[len(edges) - joins :] = [rows]
    return [order.rows(0, range(*pair)).tolist() for pair in pairwise(edges)]


@pytest.mark.filterwarnings("ignore:.*no batches")
@settings(max_examples=40)
@given(cases())
def test_any_layout_and_rank_count_give_the_batches_of_the_pure_order(tmp_path_factory, case):
    rows, batch, ranks = case["rows"], case["batch"], case["ranks"]
    folder = write(
        tmp_path_factory.mktemp("data"), numbered(rows), case["cuts"], row_group_size=case["group"]
    )
    options = {"shuffle": case["shuffle"], "drop_last": case["drop_last"], "window_rows": case["window"]}
    loaders = job(folder, ranks, global_batch_size=batch, interleave=case["interleave"], **options)
    by_rank = [ids(loader) for loader in loaders]
    steps = list(zip(*by_rank, strict=True))

    assert {len(loader) for loader in loaders} == {len(steps)}
    for step in steps:
        assert 1 <= min(map(len, step)) >= max(map(len, step)) - 1
    found = [list(chain(*step)) for step in steps]
    assert len(set(chain(*found))) == len(list(chain(*found))) == rows - rows % batch * case["drop_last"]
    order = BlockOrder(rows, case["window"], shuffle=case["shuffle"], interleave=case["interleave"])
    assert found == planned(rows, batch, ranks, order, case["drop_last"])


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_tight_budget_gives_the_same_batches_in_every_layout(tmp_path, shuffle):
    """Between them the layouts take every way of reading: whole groups, held groups and single pages."""
    rows = 90_000
    lengths = np.arange(rows) % 4
    tags = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), np.repeat(np.arange(rows), lengths))
    table = numbered(rows).append_column("tags", tags)
    options = {"global_batch_size": 1500, "shuffle": shuffle, "memory": "4MiB"}
    expected = global_batches(job(table, 1, **options))
    assert sorted(chain(*expected)) == list(range(rows))
    layouts = [((), {"data_page_size": 20_000}, 3), ((0, 5, 60_000), {"row_group_size": 2000}, 2)]
    for number, (cuts, layout, ranks) in enumerate(layouts):
        loaders = job(write(tmp_path / str(number), table, cuts, **layout), ranks, **options)
        by_rank = [[inputs for inputs, _ in loader] for loader in loaders]
        assert [
            [row for part in step for row in part["id"]] for step in zip(*by_rank, strict=True)
        ] == expected
        for inputs in chain(*by_rank):
            assert np.array_equal(inputs["half"] * 2, inputs["id"])
            assert np.array_equal(np.diff(inputs["tags__offsets"]), inputs["id"] % 4)
            assert np.array_equal(inputs["tags__values"], np.repeat(inputs["id"], inputs["id"] % 4))


@pytest.mark.parametrize(("ranks", "batch", "window"), [(1, 4096, 20_000), (3, 768, 17_000), (2, 32, 900)])
@pytest.mark.parametrize("way", ["shuffle", "interleave"])
def test_batches_that_the_lanes_divide_come_in_the_pure_order(tmp_path, way, ranks, batch, window):
    rows = 50_003 if batch > 32 else 2003
    table = numbered(rows).append_column("gaps", pa.array(np.arange(rows) / 2, mask=np.arange(rows) == 7))
    folder = write(tmp_path, table, [5, 1001], row_group_size=7001)
    options = {"shuffle": False, way: True}
    steps = list(
        zip(*job(folder, ranks, global_batch_size=batch, window_rows=window, **options), strict=True)
    )
    found = [[row for inputs, _ in step for row in inputs["id"].tolist()] for step in steps]
    assert found == planned(rows, batch, ranks, BlockOrder(rows, window, **options))
    for inputs, _ in chain(*steps):
        assert np.array_equal(inputs["half"] * 2, inputs["id"])
        assert np.array_equal(inputs["gaps"], np.where(inputs["id"] == 7, np.nan, inputs["half"]), True)


def test_interleaved_ranks_each_read_their_own_stretches_in_order_and_resume():
    loaders = job(numbered(48), 2, batch_size=4, interleave=True, stretches=4)
    for _ in range(2):
        first, second = map(ids, loaders)
        assert (first[:2], second[0]) == ([[0, 1, 12, 13], [2, 3, 14, 15]], [24, 25, 36, 37])
        assert sorted(chain(*first)) == list(range(24))
    next(loaders[0])
    alone = Loader(numbered(48), 8, interleave=True)
    alone.load_state_dict(loaders[0].state_dict())
    assert ids(alone)[0] == first[1] + second[1]
    with pytest.raises(InputError, match="saved with interleave=True"):
        Loader(numbered(48), 8).load_state_dict(alone.state_dict())


def test_one_row_group_on_four_ranks(tmp_path):
    loaders = job(write(tmp_path, numbered(1003)), 4, batch_size=100)
    assert [len(loader) for loader in loaders] == [3] * 4
    assert list(chain(*global_batches(loaders))) == list(range(1003))


def test_a_last_batch_with_fewer_rows_than_ranks_joins_the_one_before():
    assert [[len(batch) for batch in ids(loader)] for loader in job(numbered(26), 3, batch_size=4)] == [
        [4, 5],
        [4, 5],
        [4, 4],
    ]


@pytest.mark.parametrize("shuffle", [False, True])
def test_fewer_rows_than_ranks_warns_and_keeps_the_types(tmp_path, shuffle):
    table = pa.table({"id": [0, 1], "tags": [[1.5], []], "name": ["a", "b"]})
    with pytest.warns(UserWarning, match="2 rows, fewer than the 4 ranks"):
        loaders = job(write(tmp_path, table), 4, batch_size=8, shuffle=shuffle)
    assert sorted(global_batches(loaders)[0]) == [0, 1]
    ((inputs, _),) = loaders[3]
    assert {key: (array.shape, str(array.dtype)) for key, array in inputs.items()} == {
        "id": ((0,), "int64"),
        "tags__values": ((0,), "float64"),
        "tags__offsets": ((1,), "int64"),
        "name": ((0,), "object"),
    }


def test_no_rows_warns(tmp_path):
    with pytest.warns(UserWarning, match="0 rows"):
        loader = Loader(write(tmp_path, numbered(0)), 8, shuffle=True)
    assert (len(loader), list(loader)) == (0, [])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("size", [{"batch_size": 25}, {"global_batch_size": 60}])
def test_stopped_on_two_ranks_and_resumed_on_three(tmp_path, shuffle, size):
    options = {"shuffle": shuffle, "window_rows": 200, **size}
    before = job(write(tmp_path / "a", numbered(1003), [400], row_group_size=70), 2, seed=5, **options)
    for loader in before:
        loader.set_epoch(3)
    first = global_batches([islice(loader, 7) for loader in before])
    state = json.loads(json.dumps(before[0].state_dict()))
    assert state == before[1].state_dict()

    after = job(write(tmp_path / "b", numbered(1003)), 3, **options | {"window_rows": 999})
    for loader in after:
        loader.load_state_dict(state)
        loader.set_epoch(3)
    rest = global_batches(after)
    assert sorted(chain(*first, *rest)) == list(range(1003))
    if "global_batch_size" in size:
        before[0].set_epoch(3), before[1].set_epoch(3)
        assert first + rest == global_batches(before)
    assert sorted(chain(*global_batches(after))) == list(range(1003))


def test_every_batch_of_a_sorted_file_has_the_labels_in_proportion():
    for inputs, _ in Loader(numbered(200_000), 1000, shuffle=True, window_rows=20_000, columns="id"):
        assert np.bincount(inputs["id"] // 50_000, minlength=4).min() >= 180
