"""Calendars other than a fixed step, beside pandas' offsets and cftime's years."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from pandas import offsets

from instep._data import ReadOptions, forecast_table, read
from instep._data.calendars.calendar import DAY, Calendar


def dates(freq, periods=120, start="2021-03-03 00:00", **options):
    return pd.date_range(start, periods=periods, freq=freq, **options)


def market(days=12):
    minutes = dates("5min", 288 * days, "2024-03-04")
    return minutes[(minutes.day_of_week < 5)].to_series().between_time("09:30", "15:55").index


def shop():
    hours = dates("h", 24 * 7 * 5, "2024-03-04")
    return hours[(hours.hour >= 9) & (hours.hour < np.array([18] * 5 + [13, 0])[hours.day_of_week])]


def on_days(*days):
    every = dates("D", 1200)
    return every[every.day.isin(days)]


# Each with the rows in its season.
CALENDARS = {
    "twice a month": (dates("SMS"), 24),
    "the 15th and the last": (dates("SME"), 24),
    "the 1st and the 20th": (dates("SMS-20"), 24),
    "paydays": (pd.DatetimeIndex(map(offsets.BDay().rollback, dates("SME"))), 24),
    "dekads": (on_days(1, 11, 21), 36),
    "last business day": (dates("BME"), 12),
    "first business day": (dates("BMS"), 12),
    "last business day of a quarter": (dates("BQE", 40), 4),
    "first business day of a year": (dates("BYS", 30), None),
    "last of a Sunday to Thursday month": (dates(offsets.CBMonthEnd(weekmask="Sun Mon Tue Wed Thu")), 12),
    "third Friday": (dates("WOM-3FRI"), 12),
    "third Friday of a quarter": (dates("3WOM-3FRI", 40), 4),
    "first Monday, at noon": (dates("WOM-1MON", start="2021-03-01 12:00"), 12),
    "last Thursday": (dates("LWOM-THU"), 12),
    "Sunday to Thursday": (dates(offsets.CDay(weekmask="Sun Mon Tue Wed Thu")), 5),
    "every other business day": (dates("2B"), None),
    "six days": (dates(offsets.CDay(weekmask="1111110")), 6),
    "Monday and Thursday": (dates(offsets.CDay(weekmask="Mon Thu")), 2),
    "weekends": (dates(offsets.CDay(weekmask="Sat Sun")), 2),
    "business hours": (dates("bh", 203, "2024-01-01 09:00"), 8),
    "a week of business hours": (dates("bh", 56, "2024-01-01 09:00"), 8),
    "a lunch break": (dates(offsets.BusinessHour(start=["08:00", "13:00"], end=["12:00", "18:00"]), 200), 9),
    "night shifts": (dates(offsets.BusinessHour(start="22:00", end="06:00"), 200, "2024-01-01 22:00"), 8),
    "a market's minutes": (market(), 78),
    "a market, into summer time": (market(30).tz_localize("America/New_York"), 78),
    "hours that end as summer time begins": (dates("bh", 126, "2024-03-11 09:00").tz_localize("CET"), 8),
    "short Saturdays": (shop(), 49),
    "three readings a day": (dates("h", 600)[dates("h", 600).hour.isin([7, 14, 21])], 3),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_the_calendar_is_found_and_continued(name):
    times, season = CALENDARS[name]
    dataset = read(pd.DataFrame({"time": times[:-6], "x": np.arange(len(times) - 6.0) ** 0.5}))
    calendar, rows = dataset.calendar, np.arange(len(times))
    assert not dataset.repairs and dataset.season == season
    assert forecast_table(dataset, {"x": np.zeros((1, 6))})["time"].to_pylist() == list(times[-6:])
    np.testing.assert_array_equal(calendar.civil(dataset.times(rows)), times.tz_localize(None))
    np.testing.assert_array_equal(calendar.steps_between(dataset.times(9), dataset.times(rows)), rows - 9)
    assert Calendar(**json.loads(json.dumps(asdict(calendar)))) == calendar


@pytest.mark.parametrize("name", CALENDARS)
def test_an_absent_row_is_a_gap_in_the_same_calendar(name):
    times = CALENDARS[name][0]
    dataset = read(pd.DataFrame({"time": times.delete(17), "x": 1.0}))
    assert len(dataset.values) == len(times) and np.flatnonzero(~dataset.observed).tolist() == [17]
    assert dataset.calendar.civil(dataset.times(17)) == times[17].tz_localize(None)


@pytest.mark.parametrize("freq", ["h", "D", "W", "2W", "10D", "4W", "15min"])
def test_rows_absent_by_chance_make_no_calendar(freq):
    rng = np.random.default_rng(0)
    for rows in rng.integers(15, 500, 25):
        times = dates(freq, rows)
        kept = times[rng.random(rows) > rng.uniform(0, 0.25)]
        calendar = read(pd.DataFrame({"time": kept, "x": 1.0})).calendar
        assert (calendar.unit, calendar.step_seconds) == ("fixed", (times[1] - times[0]).total_seconds())


def test_a_stray_row_is_no_part_of_a_calendar():
    times = dates("h", 24 * 30)
    dataset = read(pd.DataFrame({"time": times.insert(6, times[5] + pd.Timedelta("10min")), "x": 1.0}))
    assert dataset.calendar.unit == "fixed" and len(dataset.values) == len(times)


def test_a_month_end_that_a_holiday_moves_keeps_its_row():
    times = dates(offsets.CBMonthEnd(holidays=["2021-05-31", "2024-03-29"]), 50)
    dataset = read(pd.DataFrame({"time": times[:-3], "x": 1.0}))
    assert dataset.repairs == {"times_moved": 2}
    assert forecast_table(dataset, {"x": np.zeros((1, 3))})["time"].to_pylist() == list(times[-3:])


def test_resampling_to_days_keeps_the_working_week():
    hours = dates(offsets.CustomBusinessHour(weekmask="Sun Mon Tue Wed Thu"), 400, "2024-01-01 09:00")
    dataset = read(pd.DataFrame({"time": hours, "x": 1.0}), ReadOptions(resample="1d"))
    assert dataset.calendar.describe() == "1 business day (Mon Tue Wed Thu Sun)" and dataset.observed is None


def test_resampling_keeps_opening_hours():
    dataset = read(pd.DataFrame({"time": market(), "x": 1.0}), ReadOptions(resample="1h"))
    assert (dataset.season, len(dataset.segments), dataset.observed) == (7, 1, None)


@pytest.mark.parametrize("name", CALENDARS)
def test_a_few_new_rows_take_the_calendar_of_training(name):
    frame = pd.DataFrame({"time": CALENDARS[name][0], "x": 1.0})
    recent = read(frame[-8:-6], layout=read(frame[:-6]).layout)
    assert forecast_table(recent, {"x": np.zeros((1, 6))})["time"].to_pylist() == list(frame.time[-6:])


@pytest.mark.parametrize("years", ["noleap", "all_leap", "360_day", "julian"])
def test_model_years_are_those_of_cftime(years):
    cftime = pytest.importorskip("cftime")
    days = np.random.default_rng(0).integers(-600_000, 200_000, 500)
    expected = cftime.num2date(days, "days since 1970-01-01", years)
    calendar = Calendar(step=DAY, scale=None, years=years)
    assert calendar.labels(days * DAY) == [date.isoformat()[:10] for date in expected]
    for real, date in zip(calendar.civil(days * DAY).tolist(), expected, strict=True):
        assert (real.year, real.month) == (date.year, date.month) and real.day in (date.day, 28, 29)
