"""The shapes that weather services, grid operators and loggers give to a table."""

import random
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from instep import InputError
from instep._data import ReadOptions, read
from tests.data.samples import labels, read_text, timed


def wave(rows, level=20.0):
    return (level * (1 + 0.2 * np.sin(np.arange(rows) * np.pi / 12) + np.arange(rows) / 9000)).round(2)


def times_of(dataset):
    return pd.DatetimeIndex(dataset.times(np.arange(len(dataset.values))).astype("M8[us]"))


def spelled(*patterns):
    return lambda times: [times.strftime(pattern) for pattern in patterns]


def period(start, between, end):
    return lambda times: [times.strftime(start) + between + (times + times.freq).strftime(end)]


# The step, the names of the time's columns, and their cells.
TIMES = {
    "iso": ("h", "time", spelled("%Y-%m-%d %H:%M")),
    "year and quarter": ("QS", "year,quarter", lambda t: [t.year, t.quarter]),
    "year and Q": ("QS", "Year,Qtr", lambda t: [t.year, "Q" + t.quarter.astype(str)]),
    "year and III": (
        "QS",
        "Year,Quarter",
        lambda t: [t.year, np.array(["I", "II", "III", "IV"])[t.quarter - 1]],
    ),
    "year and half": ("6MS", "Year,Half", lambda t: [t.year, t.month // 6 + 1]),
    "year and week in digits": ("W-MON", "yearweek", spelled("%G%V")),
    "hours with fractions": (
        "30min",
        "year,doy,hour",
        lambda t: [t.year, t.day_of_year, t.hour + t.minute / 60],
    ),
    "HE01": ("h", "Date,Hour", spelled("%Y-%m-%d", "HE%H")),
    "00 - 01": ("h", "Date,Hours", lambda t: [t.strftime("%Y-%m-%d"), *period("%H", " - ", "%H")(t)]),
    "year and period": ("MS", "Year,Period", spelled("%Y", "M%m")),
    "year and month's name": ("MS", "Year,Month", spelled("%Y", "%b")),
    "year and week": ("W-MON", "YEAR,WEEK", spelled("%G", "%V")),
    "year and day": ("D", "YEAR,DOY", lambda t: [t.year, t.day_of_year]),
    "year and long day": ("D", "year,day", lambda t: [t.year, t.day_of_year]),
    "year, day and hhmm": ("30min", "Year,JDay,hhmm", spelled("%Y", "%j", "%H%M")),
    "short fields": ("10min", "YY,MM,DD,hh,mm", spelled("%y", "%m", "%d", "%H", "%M")),
    "ordinal": ("D", "date", spelled("%Y-%j")),
    "ordinal digits": ("D", "date", spelled("%Y%j")),
    "hour ending": ("h", "Date,HE", lambda t: [(s := t - t.freq).strftime("%Y-%m-%d"), s.hour + 1]),
    "24:00": (
        "h",
        "Day,Hour Ending",
        lambda t: [(s := t - t.freq).strftime("%Y-%m-%d"), (s.hour + 1).astype(str) + ":00"],
    ),
    "digits and hour": ("h", "YYYYMMDD,HH", lambda t: [(s := t - t.freq).strftime("%Y%m%d"), s.hour + 1]),
    "half hours": (
        "30min",
        "Date,Settlement Period",
        lambda t: [t.strftime("%Y-%m-%d"), t.hour * 2 + t.minute // 30 + 1],
    ),
    "hour and interval": (
        "15min",
        "Date,Hour,Interval",
        lambda t: [t.strftime("%Y-%m-%d"), t.hour, t.minute // 15 + 1],
    ),
    "colon": ("h", "time", spelled("%Y%m%d:%H%M")),
    "underscore": ("h", "stamp", spelled("%Y%m%d_%H%M%S")),
    "unknown name": ("h", "AAAAMMJJHH", spelled("%Y%m%d%H")),
    "period": ("h", "MTU", period("%d.%m.%Y %H:%M", " - ", "%d.%m.%Y %H:%M (CET)")),
    "period of clocks": ("h", "time", period("%Y-%m-%d %H:%M", " - ", "%H:%M")),
    "period like an offset": ("h", "time", period("%Y-%m-%d %H:%M", "-", "%H:%M")),
    "period of days": ("W-MON", "week", period("%d %b %Y", " to ", "%d %b %Y")),
    "iso period": ("D", "period", period("%Y-%m-%d", "/", "%Y-%m-%d")),
    "date and period": (
        "h",
        "date,slot",
        lambda t: [t.strftime("%Y-%m-%d"), *period("%H:%M", "-", "%H:%M")(t)],
    ),
    "begin and end": (
        "MS",
        "EndDate,BeginDate",
        lambda t: [(t + t.freq).strftime("%Y-%m-%d"), t.strftime("%Y-%m-%d")],
    ),
    "begin and end in digits": (
        "30min",
        "TIMESTAMP_START,TIMESTAMP_END",
        lambda t: [s.strftime("%Y%m%d%H%M") for s in (t, t + t.freq)],
    ),
}


def table(shape, rows=120):
    step, names, cells = TIMES[shape]
    times = pd.date_range("1991-12-28", periods=rows, freq=step)
    frame = pd.DataFrame(dict(zip(names.split(","), cells(times), strict=True)))
    return times, frame.assign(temp=wave(rows), load=wave(rows, 1500))


@pytest.mark.parametrize("shape", TIMES)
def test_time_in_any_shape(tmp_path, shape):
    times, frame = table(shape)
    for dataset in (read_text(tmp_path, frame.to_csv(index=False)), read(frame)):
        assert (dataset.columns, len(dataset.series)) == (["temp", "load"], 1)
        assert times_of(dataset).tolist() == times.tolist()
        np.testing.assert_array_equal(dataset.values, frame[["temp", "load"]])
    assert times_of(read(frame[-1:], layout=dataset.layout)).tolist() == [times[-1]]


@pytest.mark.parametrize(("first", "last"), [(1962, 1975), (1949, 1960), (1995, 2021), (1890, 2020)])
@pytest.mark.parametrize("direction", [1, -1])
def test_years_of_two_digits_continue_their_series(tmp_path, first, last, direction):
    months = pd.date_range(str(first), f"{last}-12", freq="MS")
    dataset = read_text(tmp_path, timed(months.strftime("%b-%y")[::direction]))
    assert times_of(dataset).tolist() == months.tolist()
    new = read(pd.DataFrame({"time": [f"Jan-{(last + 1) % 100:02}"], "x": 1}), layout=dataset.layout)
    assert labels(new) == [f"{last + 1}-01-01"]


MONTHS = pd.date_range("2001", periods=12, freq="MS")
DAYS = {"Date": pd.date_range("2001", periods=5).strftime("%Y-%m-%d")}


@pytest.mark.parametrize(
    ("keys", "names", "step", "start"),
    [
        ({"YEAR": range(2001, 2006)}, MONTHS.strftime("%b").str.upper(), "MS", "2001"),
        ({"": range(2001, 2006)}, MONTHS.strftime("%B"), "MS", "2001"),
        ({"year": range(2001, 2006)}, ["Q1", "Q2", "Q3", "Q4"], "QS", "2001"),
        (DAYS, [f"H{hour}" for hour in range(1, 25)], "h", "2001-01-01 01:00"),
        (DAYS, range(1, 25), "h", "2001-01-01 01:00"),
        (DAYS, range(24), "h", "2001"),
        (DAYS, pd.date_range("2001", periods=48, freq="30min").strftime("%H:%M"), "30min", "2001"),
    ],
)
def test_time_along_the_header(tmp_path, keys, names, step, start):
    values = wave(5 * len(names))
    wide = pd.DataFrame(values.reshape(5, -1), columns=names)
    frame = pd.concat([pd.DataFrame(keys), wide], axis=1).assign(Total=wide.sum(axis=1).round(2))
    dataset = read_text(tmp_path, frame.to_csv(index=False))
    np.testing.assert_array_equal(dataset.values, values[:, None])
    assert times_of(dataset).tolist() == pd.date_range(start, periods=len(values), freq=step).tolist()
    assert len(read(frame[-1:], layout=dataset.layout).values) == len(names)


def test_days_or_dates_along_the_header(tmp_path):
    days = pd.DataFrame({"at": pd.date_range("2001", periods=120), "y": wave(120)})
    wide = days.assign(year=2001, month=days["at"].dt.month, day=days["at"].dt.day)
    dataset = read_text(tmp_path, wide.pivot(index=["year", "month"], columns="day", values="y").to_csv())
    np.testing.assert_array_equal(dataset.values.ravel(), days.y)

    dataset = read_text(tmp_path, "Country,2001,2002,2003,2004\nPeru,1.5,2,3,4\nChad,5,6,7,8.5\n")
    assert (dataset.series, dataset.values.ravel().tolist()) == (
        ["Chad", "Peru"],
        [5, 6, 7, 8.5, 1.5, 2, 3, 4],
    )


def test_numbered_signals_are_not_hours():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 24)), pd.date_range("2001", periods=40))
    assert len(read(frame).columns) == 24
    hours = frame.set_axis(range(1, 25), axis=1).reset_index(names="date")
    assert len(read(hours, ReadOptions(time_column="date")).columns) == 24


@pytest.mark.parametrize(
    "codes",
    [[-99.9], [99], [999.9], [9999], [-999, -9999], [-99, 9999], [32767], [-32768], [9.96921e36], [1e20]],
)
@pytest.mark.parametrize("kind", [np.float64, np.float32])
def test_missing_codes(codes, kind):
    values = wave(200, 12).astype(kind)
    values[5 : 5 + len(codes)] = codes
    dataset = read(pd.DataFrame({"y": values}))
    assert np.flatnonzero(~dataset.observed).tolist() == list(range(5, 5 + len(codes)))
    assert dataset.layout.missing_codes["y"] == pytest.approx(sorted(codes))
    assert any(f"{codes[0]:g}" in note and "in y" in note for note in dataset.notes)


@pytest.mark.parametrize(
    "values",
    [
        [999, 1013, 990],
        [999, 950, 920],
        [99, 60, 98, 99, 99],
        [299, 999, 499, 999, 999],
        [0, 99, 99, 0, 99],
        [0, 5, 400, 999],
    ],
)
def test_a_real_value_that_looks_like_a_code_stays(values):
    assert read(np.array(values)).observed is None


def test_real_files(real_data):
    buoy = read(real_data / "field/ndbc-stdmet-2020.txt.gz")
    found = buoy.describe()
    assert {"WDIR", "WSPD", "PRES", "ATMP"} <= {*buoy.columns} and not {"mm", "VIS", "TIDE"} & {*buoy.columns}
    assert found["max"]["WDIR"] <= 360 and found["max"]["WSPD"] < 40 and found["max"]["PRES"] < 1060
    sun = read(real_data / "field/pvgis-hourly.csv")
    assert labels(sun)[::13] == ["2016-01-01 00:10:00", "2016-01-01 13:10:00"] and len(sun.columns) == 7


def lines(rows, separator):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


ABOVE = {
    "nothing": [],
    "title": [["Hourly report of station 7"], []],
    "facts": [
        ["Source", "Site", "Latitude", "Longitude", "Zone", "Units", "Version"],
        ["Survey", 4711, 40, -108, -7, "w/m2", "v3"],
    ],
    "numbers about the site": [["latitude", "longitude", "elevation"], [52, 13, 38], []],
    "sites": [["id", "lat", "lon"], *([site, 40, -108] for site in range(9)), []],
    "pairs": [["Latitude:", 45], ["Elevation (m):", 250], ["Exported:", "2024-04-01"], []],
    "comments": [["# made on 2024-04-01"], ["# 9999 is missing"]],
}
BELOW = {
    "nothing": [],
    "legend": [
        [],
        ["temp: the air at 2 m"],
        ["0", "measured"],
        ["9999 = missing"],
        ["(c) Survey", "2001-2021"],
    ],
    "summary": [[], ["Summary"], ["statistic", "temp"], ["lowest", 3], ["highest", 30]],
    "daily table": [
        [],
        ["day", "low", "high", "rain", "snow", "sun", "wind", "gust", "fog"],
        ["1991-12-28", *range(8)],
    ],
}
BESIDE = {
    "nothing": lambda rows: {},
    "record": lambda rows: {"RECORD": np.arange(4000, 4000 + rows)},
    "station": lambda rows: {"STATIONS_ID": 44, "site_no": 1646500},
    "flags": lambda rows: {
        "temp_qc": np.arange(rows) % 7 // 6,
        "QN_9": 3,
        "load quality": np.arange(rows) % 2,
    },
}


@pytest.mark.parametrize("seed", [*range(100), 187])
def test_a_random_mix_of_shapes_reads_as_the_clean_table(tmp_path, seed):
    choose = random.Random(seed).choice
    times, clean = table(choose(list(TIMES)))
    frame = clean.assign(**BESIDE[choose(list(BESIDE))](len(clean)))
    code, separator = choose([None, -99.9, 9999, -32768]), choose(",;\t|")
    if code:
        frame.loc[[7, 30], "temp"] = code
    header, *body = (
        frame[:: choose([1, -1])]
        .to_csv(index=False, sep=separator, decimal="." if separator == "," else choose(".,"))
        .splitlines(keepends=True)
    )
    header = choose(["{}\n", "#{}\n", f"{{}}{separator * 2}\n", f"{{}}{separator}remark\n"]).format(
        header.strip()
    )
    above, below = (lines(around[choose(list(around))], separator) for around in (ABOVE, BELOW))
    content = (above + header + "".join(body) + below).replace("\n", choose(["\n", "\r\n"]))
    dataset = read_text(tmp_path, content.encode(choose(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    assert (dataset.columns, times_of(dataset).tolist()) == (["temp", "load"], times.tolist())
    seen = np.ones((len(clean), 2), bool)
    seen[[7, 30], 0] = code is None
    np.testing.assert_array_equal(seen, True if dataset.observed is None else dataset.observed)
    np.testing.assert_array_equal(dataset.values[seen], clean[["temp", "load"]].to_numpy()[seen])


def test_a_second_table_of_the_same_width(tmp_path):
    hourly = table("iso")[1].to_csv(index=False)
    dataset = read_text(tmp_path, hourly + "\ntime,low,high\n1991-12-28,1,2\n1991-12-29,3,4\n")
    assert dataset.fingerprint() == read_text(tmp_path, hourly).fingerprint()
    assert any("second table" in note and "row 123" in note for note in dataset.notes)
    for second in ("time,a,b\n1999-01-01,1,2\n", "time,temp,load,wind\n1999-01-01,1,2,3\n"):
        with pytest.raises(InputError, match="row 123: a second table starts here, and goes on in time"):
            read_text(tmp_path, hourly + "\n" + second)


def test_a_note_among_the_rows_does_not_end_the_table(tmp_path):
    rows = table("iso")[1].to_csv(index=False).splitlines(keepends=True)
    dataset = read_text(
        tmp_path, "".join([*rows[:90], "\nSensor replaced,see the log,by hand\n", *rows[90:]])
    )
    assert len(dataset.values) == 120


def test_rows_may_leave_out_their_last_empty_cells(tmp_path):
    rows = "".join(f"{time},1.5,2.5{',3.5' * (time % 3 > 0)}\n" for time in range(30))
    assert read_text(tmp_path, "time,a,b,c\n" + rows).observed.sum(axis=0).tolist() == [30, 30, 20]


@pytest.mark.parametrize("last", ["Total,{}", "Sum of all,{}", "\nMean,7\nMax,9"])
def test_a_total_with_no_time_column(tmp_path, last):
    rows = "".join(f"r{at},{value}\n" for at, value in enumerate(wave(30)))
    assert len(read_text(tmp_path, f"label,y\n{rows}{last.format(wave(30).sum())}\n").values) == 30


def test_a_total_with_no_label(tmp_path):
    assert len(read_text(tmp_path, "a,b\n" + "1,2\n3,5\n" * 10 + "40,70\n").values) == 20


def test_a_year_that_is_written_once(tmp_path):
    times, frame = table("year and month's name")
    frame.loc[frame.Month != "Jan", "Year"] = ""
    assert times_of(read_text(tmp_path, frame.to_csv(index=False))).tolist() == times.tolist()


def test_signals_with_the_names_of_bookkeeping_stay():
    frame = pd.DataFrame(
        {"NO": [3, 9, 2, 7], "air_quality": [1, 2, 2, 1], "record": [0.5, 1, 2, 3], "humid": 4}
    )
    assert read(frame).columns == list(frame)


def test_dots_between_thousands_are_not_guessed_at(tmp_path):
    content = "time\ty\n1\t900\n2\t1.250\n3\t2.500\n"
    with pytest.raises(InputError, match="`decimal`"):
        read_text(tmp_path, content)
    assert read_text(tmp_path, content, decimal=",").values.ravel().tolist() == [900, 1250, 2500]


@pytest.mark.parametrize("names", [("unique_id", "ds", "y"), ("item_id", "timestamp", "target")])
@pytest.mark.parametrize("keys", [["a", "b", "c"], [0, 1, 2]])
@pytest.mark.parametrize("times", [pd.date_range("2024", periods=15), np.arange(15)])
@pytest.mark.parametrize("apart", [0, 5])
def test_the_names_that_other_forecasters_use(names, keys, times, apart):
    rows = [(key, times[apart * at + row], row + 0.5) for at, key in enumerate(keys) for row in range(5)]
    dataset = read(pd.DataFrame(rows, columns=names))
    assert (dataset.series_column, dataset.time_column, *dataset.columns) == names and len(
        dataset.series
    ) == 3


def test_a_zip_with_one_table_and_its_notes(tmp_path):
    content = table("iso")[1].to_csv(index=False)
    with zipfile.ZipFile(path := tmp_path / "data.zip", "w") as archive:
        for name in ("README.txt", "Metadata_sites.csv", "terms.html", "export/hourly.txt"):
            archive.writestr(name, content if "hourly" in name else "1,2\n3,4\n")
    assert read(path).fingerprint() == read_text(tmp_path, content).fingerprint()
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("export/daily.txt", content)
    with pytest.raises(InputError, match=r"daily\.txt"):
        read(path)


@pytest.mark.parametrize("stray", ["XFD1", "XFD50"])
def test_a_stray_cell_does_not_widen_a_sheet(tmp_path, stray):
    frame, book = table("iso", 2000)[1], openpyxl.Workbook()
    for row in [list(frame), *frame.to_numpy().tolist()]:
        book.active.append(row)
    book.active[stray] = 7
    book.save(path := tmp_path / "book.xlsx")
    assert read(path).fingerprint() == read(frame).fingerprint()
