"""Ranks that each hold a share of the series come to what one process does with them all."""

import json
import logging
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import instep
from instep._data import ReadOptions, read
from instep._data.shares.agreement import read_share
from instep._data.shares.division import divide
from instep._data.shares.whole import Whole
from instep._forecast.problem.sample import MOST_SERIES

SERIES = MOST_SERIES + 200
ROLES = {"target": ["sales"], "past": ["price"], "static": ["region"]}
SMALL = {"horizon": 2, "lookback": 4, "epochs": 1, "precision": "fp64", "threads": 1}


def shops(count, months=20):
    """Each half has regions of its own. Some series begin late, have gaps or lack a price."""
    random = np.random.default_rng(0)
    item, month = np.divmod(np.arange(count * months), months)
    frame = pd.DataFrame({
        "item": [f"item{number}" for number in item],
        "month": (np.datetime64("2020-01") + month).astype("M8[us]"),
        "region": np.array(["south", "east", "north", "west"])[2 * (item >= count / 2) + item % 2],
        "price": np.where(item % 7, random.uniform(1, 2, len(item)) + item / count, np.nan),
        "sales": (1 + item % 50) * (10 + np.sin(month + item) + random.normal(0, 0.1, len(item))),
    })  # fmt: skip
    return frame[(month >= item % 5) & ((month != 9) | (item % 11 > 0))].reset_index(drop=True)


def in_files(frame, folder, count=4):
    """Cut by rows, so a series may lie in two."""
    folder.mkdir()
    for number, rows in enumerate(np.array_split(np.arange(len(frame)), count)):
        frame.iloc[rows].to_parquet(folder / f"part-{number}.parquet", index=False)
    return folder


def always(series, cells):
    return True


def assert_alike(run, other):
    weights = [load_file(own.folder / "weights.safetensors") for own in (run, other)]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-6)
    assert run.result["data"] == other.result["data"]
    assert run.result["test"]["mase"] == pytest.approx(other.result["test"]["mase"], rel=1e-5)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    frame = shops(SERIES)
    # The first files hold the last series.
    backwards = frame.iloc[np.argsort(-frame["item"].str[4:].astype(int).to_numpy(), kind="stable")]
    return frame, in_files(backwards, tmp_path_factory.mktemp("many") / "sales")


def lines_run(action):
    """How often each line of instep ran."""
    counts, package, before = Counter(), str(Path(instep.__file__).parent), sys.gettrace()

    def count(frame, event, _):
        counts[frame.f_code.co_filename, frame.f_lineno] += event == "line"
        return count

    sys.settrace(lambda frame, *_: count if frame.f_code.co_filename.startswith(package) else None)
    try:
        action()
    finally:
        sys.settrace(before)
    return counts


@pytest.mark.slow
def test_no_line_of_a_backtest_runs_for_each_series(tmp_path):
    def backtest(count):
        settings = {"folds": 1, "horizon": 2, "epochs": 1, "refit": False, "threads": 1, **ROLES}
        return lines_run(partial(instep.backtest, shops(count), out=tmp_path / str(count), **settings))

    few, more = backtest(SERIES), backtest(SERIES + 3000)  # with samples of one size, so as many batches
    assert sum(more.values()) > 10_000
    assert [(place, count) for place, count in (more - few).most_common(5) if count > 2000] == []


def test_a_rank_opens_only_the_files_of_its_own_series(tmp_path):
    frame = shops(120)
    division = divide(in_files(frame, tmp_path / "sales", 9), ReadOptions(), always)
    files = [{source.path.name for source in division.share(rank, 3).sources} for rank in range(3)]
    assert all(3 <= len(own) <= 5 for own in files)
    assert not files[0] & files[2]


def test_small_data_and_other_formats_are_not_divided(tmp_path):
    frame = shops(20)
    frame.to_csv(tmp_path / "sales.csv", index=False)
    one = in_files(frame[frame["item"] == "item1"].drop(columns=["item", "region"]), tmp_path / "one")
    assert divide(in_files(frame, tmp_path / "few"), ReadOptions(), lambda series, _: series > 20) is None
    for data in (tmp_path / "sales.csv", frame, one, tmp_path / "absent"):
        assert divide(data, ReadOptions(), always) is None


def test_shares_are_read_as_the_whole_is_however_the_files_are_cut(tmp_path):
    frame, options = shops(60), ReadOptions(columns=("sales",), inputs=("price", "region"))
    frame.loc[frame.index[5:8], "sales"] = -999  # a code that only one share has
    frame.loc[frame.index[-1], "item"] = "ITEM3"
    frame.loc[frame.index[-1], ["month", "region"]] = pd.Timestamp("2021-09-01"), "east"
    frame.to_parquet(tmp_path / "one.parquet", index=False)
    frame.to_parquet(tmp_path / "hive", partition_cols=["region"])
    cuts = [
        in_files(frame, tmp_path / "by-series"),
        in_files(frame.sort_values("month", kind="stable"), tmp_path / "by-time"),
        in_files(frame.sample(frac=1, random_state=0), tmp_path / "shuffled"),
        tmp_path / "one.parquet",
        tmp_path / "hive",
    ]
    # In the first share, the price is mostly missing, and so would be left out.
    sparse = frame.assign(price=frame["price"].where(frame.index > len(frame) / 2))
    unlike = in_files(sparse, tmp_path / "unlike")

    def script():
        found = []
        for data in cuts:
            whole = Whole.of(read_share(divide(data, options, always), options, instep.init()))
            found.append((len(whole.own.series), whole.taken(np.arange(whole.series)), whole.fingerprint()))
        return found, read_share(divide(unlike, ReadOptions(), always), ReadOptions(), instep.init())

    expected = read(frame, options)
    for found, fallen_back in instep.launch(script, ranks=3):
        for held, joined, fingerprint in found:
            assert 15 <= held <= 25
            assert joined.series == expected.series
            np.testing.assert_allclose(joined.values, expected.values, rtol=1e-12)
            for name in ("observed", "segments", "first_times"):
                np.testing.assert_array_equal(getattr(joined, name), getattr(expected, name))
            for name in ("categories", "missing_codes", "calendar", "spans"):
                assert getattr(joined.layout, name) == getattr(expected.layout, name)
            assert joined.repairs["values_filled"] == expected.repairs["values_filled"]
            assert fingerprint == Whole.of(expected).fingerprint()
        assert fallen_back.fingerprint() == read(sparse).fingerprint()
        assert "the shares differ in their columns" in fallen_back.notes[-1]


@pytest.mark.slow
def test_a_rank_may_hold_none_of_a_batch(many, tmp_path):
    frame, folder = many
    settings = SMALL | ROLES | {"model": "mlp", "batch_size": 2}
    local = instep.train(frame, out=tmp_path / "local", **settings)
    assert_alike(instep.train(folder, ranks=2, out=tmp_path / "shared", **settings), local)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["auto", "lstm"])
def test_two_ranks_with_a_share_each_learn_the_weights_of_a_local_run(many, model, tmp_path):
    frame, folder = many
    settings = SMALL | ROLES | {"model": model}
    local = instep.train(frame, out=tmp_path / "local", **settings)
    shared = instep.train(folder, ranks=2, out=tmp_path / "shared", **settings)
    assert_alike(shared, local)
    data, ranks = shared.result["data"], shared.result["ranks"]
    assert (data["series"], data["sample"]) == (SERIES, MOST_SERIES)
    assert sum(rank["windows"] for rank in ranks) == local.result["ranks"][0]["windows"]
    assert "Every rank read all" not in (shared.folder / "logs/rank-0.log").read_text()
    assert shared.evaluate()["mase"] == pytest.approx(shared.result["test"]["mase"], rel=1e-5)


@pytest.mark.slow
def test_a_launchers_ranks_and_a_dask_frame_give_the_same_run(many, tmp_path):
    import dask.dataframe as dd

    frame, folder = many
    settings = SMALL | {"model": "linear", "target": ["sales"]}
    local = instep.train(frame, out=tmp_path / "local", **settings)
    instep.launch(lambda: instep.train(folder, out=tmp_path / "launched", **settings) and None, ranks=3)
    assert_alike(instep.load(tmp_path / "launched"), local)
    by_month = dd.from_pandas(frame.set_index("month"), npartitions=5)
    run = instep.train(by_month, ranks=2, out=tmp_path / "dask", **settings)
    assert_alike(run, local)
    assert run.result["config"]["data"] is None
    pd.testing.assert_frame_equal(run.predict(by_month), local.predict(frame), check_dtype=False)


@pytest.mark.slow
def test_a_finished_run_is_kept_when_its_shares_have_changed(many, tmp_path):
    frame, folder = many
    settings = SMALL | {"model": "linear", "target": ["sales"], "out": tmp_path / "run"}
    done = instep.train(folder, **settings).result
    assert instep.train(folder, ranks=2, resume=True, **settings).result == done
    changed = in_files(frame.assign(sales=frame["sales"] + (frame.index == 77)), tmp_path / "changed")
    with pytest.raises(instep.InputError, match="cannot be resumed with other data"):
        instep.train(changed, ranks=2, resume=True, **settings)
    assert instep.load(tmp_path / "run").result == done


@pytest.mark.slow
def test_a_failure_in_shares_is_recorded_and_a_bad_cell_is_named(many, tmp_path):
    frame, folder = many
    with pytest.raises(instep.InputError, match="diverged"):
        instep.train(
            folder,
            ranks=2,
            out=tmp_path / "run",
            model="cnn",
            optimizer="sgd",
            lr=1e30,
            horizon=2,
            lookback=8,
        )
    assert json.loads((tmp_path / "run/result.json").read_text())["status"] == "failed"
    texts = frame.assign(sales=frame["sales"].astype(str).where(frame.index != len(frame) - 1, "oops"))
    with pytest.raises(instep.InputError, match=rf"part-7.parquet, row {len(frame) // 8}: 'oops'"):
        instep.train(in_files(texts, tmp_path / "bad", 8), ranks=2, out=tmp_path / "bad-run", **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("ended", [False, True])
def test_a_backtest_in_shares_is_the_local_one(many, ended, tmp_path, caplog):
    frame, folder = many
    if ended:  # the first rank's series all end before the origins
        frame = frame[(frame.index > 0.7 * len(frame)) | (frame["month"] < "2021-02")]
        folder = in_files(frame, tmp_path / "ended")
    settings = SMALL | {"model": "linear", "target": ["sales"], "folds": 2}
    local = instep.backtest(frame, out=tmp_path / "local", **settings)
    with caplog.at_level(logging.WARNING):
        shared = instep.backtest(folder, ranks=2, out=tmp_path / "shared", **settings)
    assert ("Every rank reads all" in caplog.text) == ended
    pd.testing.assert_frame_equal(shared.forecasts, local.forecasts, check_dtype=False, rtol=1e-6)
    found, expected = (
        pd.json_normalize([own.scores, *own.result["origins"]]).select_dtypes("number")
        for own in (shared, local)
    )
    pd.testing.assert_frame_equal(found, expected, rtol=1e-6)
    drawn = [re.findall(r"item\d+", (own.folder / "report.html").read_text()) for own in (shared, local)]
    assert drawn[0] == drawn[1] != []
