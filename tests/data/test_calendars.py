"""Times as real data has them, and the times that a forecast continues with."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep import InputError
from instep._data import ReadOptions, forecast_table, read
from tests.data.samples import labels, read_text, timed


def following(dataset, horizon=3):
    table = forecast_table(dataset, {"x": np.zeros((len(dataset.series), horizon))})
    return table["time" if "time" in table.column_names else dataset.time_column].to_pylist()


def berlin(start, periods, freq="h"):
    return pd.date_range(start, periods=periods, freq=freq, tz="Europe/Berlin")


@pytest.mark.parametrize("start", ["2024-03-30", "2024-10-26"])
def test_two_offsets_across_a_clock_change_are_one_series(tmp_path, start):
    times = berlin(start, 75)
    dataset = read_text(tmp_path, timed(times[:72]))
    assert dataset.values.ravel().tolist() == list(range(72)) and not dataset.repairs
    assert [time.isoformat() for time in following(dataset)] == [time.isoformat() for time in times[72:]]


def test_daily_rows_keep_to_the_local_clock(tmp_path):
    times = berlin("2024-10-20", 13, "D")
    from_text = read_text(tmp_path, timed(times[:10]))
    from_frame = read(pd.DataFrame({"x": np.arange(6.0)}, times[:6]))
    assert not from_text.repairs and following(from_text) == list(times[10:])
    assert following(from_frame) == list(times[6:9])  # the clocks change within this forecast


def test_local_times_with_no_offsets(tmp_path):
    content = timed(berlin("2024-03-30", 24 * 215).tz_localize(None))
    dataset = read_text(tmp_path, content)
    assert len(dataset.segments) == 1
    assert dataset.repairs == {"repeats_averaged": 1, "rows_filled": 1, "values_filled": 1}
    assert "daylight saving" in dataset.notes[-1]
    zoned = read_text(tmp_path, content, timezone="Europe/Berlin")
    assert zoned.values.ravel().tolist() == list(range(24 * 215)) and not zoned.repairs


def test_repeats_disorder_and_gaps(tmp_path, caplog):
    hours = [3, 0, 1, 1, 2, 2, 2, 6, 7, 40, 41]
    values = [30, 0, 10, 10, 20, 26, 20, 60, 70, 400, 410]
    dataset = read_text(
        tmp_path, timed([datetime(2024, 1, 1) + timedelta(hours=hour) for hour in hours], values)
    )
    assert dataset.values.ravel().tolist() == [0, 10, 23, 30, 30, 30, 60, 70, 400, 410]
    assert np.flatnonzero(~dataset.observed).tolist() == [4, 5]
    assert dataset.segments.tolist() == [(0, 0, 8), (0, 8, 10)]
    assert dataset.repairs == {
        "rows_out_of_order": 1,
        "exact_repeats": 2,
        "repeats_averaged": 1,
        "rows_filled": 2,
        "values_filled": 2,
        "long_gaps": 1,
    }
    assert "Averaged 1 row" in caplog.text and labels(dataset)[8] == "2024-01-02 16:00:00"


@given(
    st.lists(
        st.tuples(
            st.sampled_from("ab"), st.integers(0, 40), st.none() | st.integers(0, 3), st.integers(0, 2)
        ),
        min_size=1,
        max_size=40,
    ),
    st.integers(0, 3),
)
def test_any_observations_become_what_pandas_makes_of_them(rows, max_gap):
    frame = pd.DataFrame([*rows, ("a", 0, 1, 1)], columns=["id", "time", "x", "y"]).astype({"x": float})
    dataset = read(frame, ReadOptions(time_column="time", series_column="id", resample="2s", max_gap=max_gap))
    distinct = frame.drop_duplicates()
    expected = distinct.groupby(["id", distinct.time // 2 * 2])[["x", "y"]].mean()
    seen = np.ones(dataset.values.shape, bool) if dataset.observed is None else dataset.observed
    real = seen.any(axis=1)
    np.testing.assert_allclose(np.where(seen, dataset.values, np.nan)[real], expected)
    assert dataset.times(np.flatnonzero(real)).tolist() == expected.index.get_level_values("time").tolist()
    gaps = expected.reset_index().groupby("id").time.diff()
    assert len(dataset.segments) == len(dataset.series) + (gaps > 2 * (max_gap + 1)).sum()


@pytest.mark.parametrize(
    ("freq", "season"),
    [("MS", 12), ("ME", 12), ("QS", 4), ("QE", 4), ("YS", None), ("B", 5), ("W", 52), ("28D", None),
     ("15min", 96), ("20ms", None)],
)  # fmt: skip
def test_the_forecast_continues_the_calendar(tmp_path, freq, season):
    times = pd.date_range("2021-01-01", periods=31, freq=freq)
    dataset = read_text(tmp_path, timed(times[:25].astype(str)))
    assert not dataset.repairs and dataset.season == season
    assert list(pd.to_datetime(following(dataset, 6))) == list(times[25:])


def test_a_holiday_or_a_missing_month_is_a_short_gap(tmp_path):
    for freq in ("B", "MS", "BME"):
        dataset = read_text(
            tmp_path, timed(pd.date_range("2021-01-01", periods=30, freq=freq).delete(9).date)
        )
        assert len(dataset.values) == 30 and np.flatnonzero(~dataset.observed).tolist() == [9]


def test_the_day_of_the_month_survives_february(tmp_path):
    dataset = read_text(tmp_path, timed(["2022-11-30", "2022-12-30", "2023-01-30", "2023-02-28"]))
    assert list(map(str, following(dataset, 2))) == ["2023-03-30", "2023-04-30"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (timed([1700000000, 1700000060]), [1700000120, 1700000180]),
        (timed([1700000000000, 1700000000020]), [1700000000040, 1700000000060]),
        (timed([0.02, 0.04, 0.06]), [0.08, 0.1]),
        (timed([1700, 1701, 1702]).replace("time", "year"), [1703, 1704]),
        ("x\n5\n3\n", [2, 3]),
    ],
)
def test_numeric_times_continue_as_numbers(tmp_path, content, expected):
    assert following(read_text(tmp_path, content), 2) == expected


def test_an_ambiguous_date_names_both_readings(tmp_path):
    content = timed([f"03/04/2024 {hour}:00" for hour in range(24)])
    with pytest.raises(
        InputError, match=r"03/04/2024.*date_order='dmy'.*2024-04-03.*date_order='mdy'.*2024-03-04"
    ):
        read_text(tmp_path, content)
    assert labels(read_text(tmp_path, content, date_order="mdy"))[0] == "2024-03-04 00:00:00"
    with pytest.raises(InputError, match="ambiguous"):  # twelve days, or twelve months
        read_text(tmp_path, timed([f"{day}/04/2024" for day in range(1, 13)]))
    with pytest.raises(InputError, match="mixes date orders"):
        read_text(tmp_path, timed(["13/04/2024", "04/14/2024"]))


@pytest.mark.parametrize("pattern", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M"])
@pytest.mark.parametrize(("freq", "periods"), [("h", 100), ("MS", 30)])
def test_the_only_regular_reading_is_taken(tmp_path, pattern, freq, periods):
    times = pd.date_range("2024-04-01", periods=periods, freq=freq)
    assert list(pd.to_datetime(labels(read_text(tmp_path, timed(times.strftime(pattern)))))) == list(times)


def test_irregular_times_need_resampling(tmp_path):
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(60, 1500, 300).cumsum(), "s")
    signal = pd.Series(rng.normal(size=300), times)
    with pytest.raises(InputError, match=r"irregular.*resample='1h'"):
        read_text(tmp_path, timed(times, signal))
    for period, rule in (("1h", "h"), ("1d", "D"), ("1mo", "MS")):
        dataset, expected = (
            read_text(tmp_path, timed(times, signal), resample=period),
            signal.resample(rule).mean(),
        )
        np.testing.assert_allclose(dataset.values.ravel(), expected)
        assert list(pd.to_datetime(labels(dataset))) == list(expected.index)


def test_jitter_and_rounding_do_not_hide_the_step(tmp_path):
    seconds = np.arange(200) * 60 + np.random.default_rng(0).uniform(-2, 2, 200).round(1)
    logger = read_text(
        tmp_path, timed(pd.Timestamp("2024-01-01") + pd.to_timedelta(np.delete(seconds, 50), "s"))
    )
    assert (logger.step_seconds, len(logger.values), labels(logger)[-1]) == (60, 200, "2024-01-01 03:19:00")
    pmu = read_text(tmp_path, timed((np.arange(600) / 60).round(3)))
    assert pmu.step_seconds == pytest.approx(1 / 60, rel=1e-9) and pmu.observed is None


def test_one_stray_row_does_not_shift_the_others(tmp_path):
    times = pd.date_range("2024-01-01", periods=48, freq="h")
    dataset = read_text(tmp_path, timed([*times, times[5] + pd.Timedelta("10min")], [*range(48), 5]))
    assert dataset.values.ravel().tolist() == list(range(48)) and dataset.repairs["times_moved"] == 1


def test_series_with_different_steps_are_refused():
    frames = [
        pd.DataFrame({"x": 1.0}, pd.date_range("2024", periods=n, freq=f)) for n, f in ((90, "h"), (20, "3h"))
    ]
    with pytest.raises(InputError, match="`resample"):
        read(frames)
