from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep import InputError
from instep._data import ReadOptions, read
from instep._forecast.config.settings import Settings
from instep._forecast.problem.folds import Folds
from instep._forecast.problem.padding import Padding
from instep._forecast.problem.preparation import prepare
from instep._forecast.problem.scaling import Scaling


def split(dataset, parts, by, lookback, horizon, shift=1, leave_last=0):
    settings = {"split": parts, "split_by": by, "window_shift": shift, "leave_last": leave_last}
    settings = Settings.from_mapping(settings | {"model": "linear", "lookback": lookback, "horizon": horizon})
    prepared = prepare(dataset, settings, 1)
    origins = {part: prepared.origins(part) for part in ("train", "val", "test")}
    starts = {part: own.rows(np.arange(len(own))) - lookback for part, own in origins.items()}
    return SimpleNamespace(**starts, scaling=prepared.problem.scaling)


@pytest.mark.parametrize(
    ("path", "parts", "lookback", "horizon", "train", "test", "persistence"),
    [
        ("grid/scenarios", "8,1,1", 60, 30, 1688, 211, 0.03849),
        ("ett/ETTh1.csv", "8640,2880,2880", 60, 30, 8551, 2851, 1.18205),
        ("ett/ETTh1.csv", "8640,2880,2880", 336, 96, 8209, 2785, 1.29437),
        ("ett/ETTh1.csv", "8640,2880,2880", 336, 192, 8113, 2689, 1.32488),
    ],
)
def test_real_data_gives_the_known_counts_and_errors(
    real_data, path, parts, lookback, horizon, train, test, persistence
):
    dataset = read(real_data / path)
    parted = split(dataset, parts, None, lookback, horizon)
    scaled = parted.scaling.apply(dataset.values)
    last = parted.test[:, None] + lookback - 1
    assert (len(parted.train), len(parted.test)) == (train, test)
    assert round(np.mean((scaled[last + 1 + np.arange(horizon)] - scaled[last]) ** 2), 5) == persistence


@given(
    stretches=st.lists(st.lists(st.integers(1, 25), min_size=1, max_size=3), min_size=1, max_size=3),
    lookback=st.integers(1, 4),
    horizon=st.integers(1, 3),
    shift=st.integers(1, 3),
    leave_last=st.integers(0, 2),
)
def test_windows_are_those_that_a_search_finds(stretches, lookback, horizon, shift, leave_last):
    arrays = [np.concatenate([np.append(np.ones(size), np.nan) for size in sizes]) for sizes in stretches]
    dataset = read(arrays, ReadOptions(max_gap=0))
    expected, first = ([], [], []), 0
    for sizes in stretches:
        rows, at = sum(sizes), 0
        edges = [0, rows // 2, rows - rows // 4, rows]
        for size in sizes:
            for start in range(at, min(at + size, rows - leave_last) - lookback - horizon + 1, shift):
                for part in range(3):
                    if edges[part] <= start + lookback and start + lookback + horizon <= edges[part + 1]:
                        expected[part].append(first + start)
            at += size
        first += rows
    arguments = dataset, (0.5, 0.25, 0.25), "time", lookback, horizon
    if not expected[0]:
        with pytest.raises(InputError, match=r"shorter than one window|no training window"):
            split(*arguments, shift=shift, leave_last=leave_last)
        return
    parted = split(*arguments, shift=shift, leave_last=leave_last)
    assert tuple(part.tolist() for part in (parted.train, parted.val, parted.test)) == expected


@pytest.mark.parametrize(("rows", "windows"), [(1400, 1308), (672, 580)])
def test_proxytsprd_window_counts(rows, windows):
    dataset = (
        read(np.random.default_rng(0).normal(size=(4, 1500, 2))).take(np.arange(3)).reshaped(last_rows=rows)
    )
    parted = split(dataset, "2,0,1", "series", 60, 30, leave_last=3)
    assert (len(parted.train), len(parted.val), len(parted.test)) == (2 * windows, 0, windows)


def test_reshaping_keeps_values_and_times_together():
    array = np.arange(2 * 10 * 3.0).reshape(2, 10, 3)
    last = read(array[..., :2]).reshaped(last_rows=4, repeat_columns=2)
    np.testing.assert_array_equal(last.values, np.repeat(array[:, -4:, :2], 2, axis=2).reshape(8, 4))
    assert last.time_labels([0, 4, 7]) == ["6", "6", "9"] and len(set(last.columns)) == 4
    np.testing.assert_array_equal(read(array).take(np.array([1])).reshaped(first_rows=3).values, array[1, :3])
    np.testing.assert_array_equal(read(array).reshaped(last_rows=99).values, array.reshape(20, 3))


@pytest.mark.parametrize(("count", "taken"), [(3, [1, 1, 1]), (10, [7, 1, 2]), (148, [103, 15, 30])])
def test_fractions_of_series_leave_no_part_empty(count, taken):
    parted = split(read(np.ones((count, 2, 1))), None, "series", 1, 1)
    assert [len(parted.train), len(parted.val), len(parted.test)] == taken


def test_scaling_sees_only_what_training_rows_observed():
    values = np.column_stack([60 + 1e-6 * np.random.default_rng(0).normal(size=100), np.full(100, 0.1)])
    values[10:14, 0], values[50:] = np.nan, 1e9
    dataset = read(values)
    scaling = Scaling.from_json(split(dataset, "50,25,25", None, 2, 1).scaling.to_json())
    np.testing.assert_allclose(scaling.mean, np.nanmean(values[:50], axis=0), rtol=1e-14)
    np.testing.assert_allclose(scaling.scale, [np.nanstd(values[:50, 0]), 1], rtol=1e-9)
    np.testing.assert_allclose(scaling.undo(scaling.apply(dataset.values)), dataset.values, rtol=1e-14)


@pytest.mark.parametrize(
    ("parts", "by", "lookback", "message"),
    [
        ("0.7,0.1,0.2", None, 200, "shorter than one window of 202 rows.* 100 rows"),
        ("8,1,1", None, 20, "whole numbers count rows"),
        ("90,20,20", None, 5, "asks for 130 rows"),
        ("2,1,1", "series", 5, "needs 4 series.* has 1"),
        ("0.7,0.3", None, 5, "three numbers"),
        ("0.9,0.9,0.9", None, 5, "three numbers"),
        ("nan,1,1", None, 5, "three numbers"),
        (None, "rows", 5, "time, series"),
    ],
)
def test_a_split_that_cannot_work_says_why(parts, by, lookback, message):
    with pytest.raises(InputError, match=message):
        split(read(np.arange(100.0)), parts, by, lookback, 2)


@given(
    sizes=st.lists(st.integers(1, 12), min_size=1, max_size=5),
    before=st.integers(1, 5),
    after=st.integers(1, 3),
)
def test_a_padded_window_holds_the_rows_that_its_times_have(sizes, before, after):
    values = np.concatenate([np.append(np.ones(size), [np.nan] * size) for size in sizes])
    values *= np.arange(len(values))
    dataset = read([values, values], ReadOptions(max_gap=0))
    padding = Padding.of(dataset, before, after)
    origins = Folds.cut(dataset, (1, 0, 0), "time").origins("all", padding, before, after, masked=True)
    assert len(origins) >= len(dataset.values) - len(dataset.segments)
    for origin in origins.rows(np.arange(len(origins))):
        rows = origin + np.arange(-before, after)
        (sources, real), times = padding.data_rows(rows), padding.times(rows)
        assert np.diff(times).tolist() == [1] * (len(rows) - 1)
        expected = np.pad(values, 10, constant_values=np.nan)[times + 10]
        np.testing.assert_array_equal(np.where(real, dataset.values[sources, 0], np.nan), expected)


def test_two_dates_are_where_validation_and_the_test_begin():
    frame = pd.DataFrame({"time": pd.date_range("2024-03-01", periods=60 * 24, freq="h", tz="Europe/Berlin")})
    parted = split(read(frame.assign(y=np.arange(60 * 24.0))), "2024-04-01,2024-04-10T06:00", None, 5, 2)
    assert [str(frame["time"][part[0] + 5]) for part in (parted.val, parted.test)] == [
        "2024-04-01 00:00:00+02:00",
        "2024-04-10 06:00:00+02:00",
    ]
    with pytest.raises(InputError, match="runs from 2024-03-01 to 2024-04-30"):
        split(read(frame.assign(y=1.0)), "2025-01-01,2025-02-01", None, 5, 2)
