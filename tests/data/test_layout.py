"""New rows are read as training's were."""

import json

import numpy as np
import pandas as pd
import pytest

from instep import InputError
from instep._data import Layout, ReadOptions, read
from tests.data.samples import labels, read_text, timed

HOURS = pd.date_range("2024-03-01", periods=60, freq="h")


def stored(dataset):
    layout = Layout.from_json(json.loads(json.dumps(dataset.layout.to_json(), allow_nan=False)))
    assert layout == dataset.layout
    return layout


def again(folder, layout, content, **options):
    (path := folder / "new.csv").write_text(content)
    return read(path, ReadOptions(**options), layout=layout)


def shops():
    rows = pd.DataFrame({"time": HOURS, "y": np.arange(60) + 0.5, "price": np.arange(60) % 7 + 0.25})
    rows = rows.assign(sky=["sun", "rain", "fog"] * 20, open=[True, False] * 30, other=0.5)
    return pd.concat([rows.assign(shop=1), rows.assign(shop=2, y=rows.y + 100)], ignore_index=True)


SHOP_OPTIONS = ReadOptions(columns=("y",), inputs=("price", "sky", "open"))


@pytest.mark.parametrize(
    ("content", "value"),
    [
        ("time;y\n2024-05-01 00:00;823.640\n", 823640),
        ("time\ty\n2024-05-01 00:00\t823.640\n", 823640),
        ("time;y\n2024-05-01 00:00;823,640\n", 823.64),
        ("time;y\n2024-05-01 00:00;823.64\n", 823.64),
        ("time,y\n2024-05-01 00:00,823.640\n", 823.64),
    ],
)
def test_the_decimal_mark_holds_unless_the_file_shows_another(tmp_path, content, value):
    layout = stored(read_text(tmp_path, "time;y\n" + "".join(f"{time};823.640,5\n" for time in HOURS)))
    assert again(tmp_path, layout, content).values.tolist() == [[value]]
    assert read(pd.DataFrame({"y": [1.234]}, HOURS[:1]), layout=layout).values.tolist() == [[1.234]]


def test_an_epoch_column_stays_the_time(tmp_path):
    layout = stored(read_text(tmp_path, timed(1_700_000_000 + 3600 * np.arange(30))))
    assert again(tmp_path, layout, timed([1_700_003_600, 1_700_000_000], [2, 1])).values.tolist() == [
        [1],
        [2],
    ]
    assert again(tmp_path, layout, timed([1_700_003_600])).step_seconds == 3600
    assert read(pd.DataFrame({"time": HOURS[:1], "x": 1}), layout=layout).step_seconds == 3600


def test_the_date_order_holds(tmp_path):
    layout = stored(read_text(tmp_path, timed(pd.date_range("2024-01-01", periods=40).strftime("%d/%m/%Y"))))
    assert labels(again(tmp_path, layout, timed(["03/04/2024"]))) == ["2024-04-03"]
    assert labels(again(tmp_path, layout, timed(["04/23/2024"]))) == ["2024-04-23"]


@pytest.mark.parametrize(
    "frequency", ["20ms", "h", "D", "B", "W", "MS", "ME", "QS", "YS", "SMS", "BME", "bh"]
)
@pytest.mark.parametrize("rows", [[40], [40, 41], [38, 39, 42], [34, 35, 36, 37, 38, 39, 40]])
def test_a_few_rows_get_the_calendar_of_training(frequency, rows):
    frame = pd.DataFrame(
        {"time": pd.date_range("1980-01-03", periods=50, freq=frequency), "x": np.arange(50.0)}
    )
    new = read(frame.iloc[rows], layout=stored(read(frame[:30])))
    assert len(new.values) == rows[-1] - rows[0] + 1
    following = new.calendar.advance(new.times([len(new.values) - 1]), np.arange(1, 7))
    assert following.astype("M8[us]").tolist() == frame.time[rows[-1] + 1 : rows[-1] + 7].tolist()


def test_plain_numbers_keep_their_step(tmp_path):
    layout = stored(read_text(tmp_path, timed(np.arange(30) / 4)))
    assert again(tmp_path, layout, timed([8])).step_seconds == 0.25


def test_other_zones_are_put_on_the_clock_of_training():
    frame = pd.DataFrame({"time": HOURS.tz_localize("Asia/Tokyo"), "x": 1.5})
    new = read(frame.assign(time=frame.time.dt.tz_convert("UTC")), layout=stored(read(frame)))
    assert labels(new)[0] == "2024-03-01 00:00:00+09:00"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[::2], "a row every 2 hours, and the model learned from one every 1 hour. Give"),
        (
            lambda rows: rows[:60].assign(time=pd.date_range("2024", periods=60, freq="min")),
            "resample='3600s'",
        ),
        (lambda rows: rows.rename(columns={"price": "prize"}), "no column 'price'.*Did you mean 'prize'"),
        (lambda rows: rows.drop(columns="time"), "no time column, and training had 'time'"),
        (lambda rows: rows.drop(columns="shop").assign(y=0.5), "no column 'shop'"),
        (lambda rows: rows.assign(price="dear"), "'price' holds numbers in training, and 'dear'"),
        (lambda rows: np.ones((9, 3)), "3 columns with no names, and the model needs 4"),
    ],
)
def test_rows_that_do_not_fit_are_refused_with_the_difference(change, message):
    with pytest.raises(InputError, match=message):
        read(change(shops()), layout=stored(read(shops(), SHOP_OPTIONS)))


@pytest.mark.parametrize("cache", ["never", "always"])
def test_inputs_may_be_numbers_truths_or_text(tmp_path, monkeypatch, cache):
    monkeypatch.setenv("INSTEP_CACHE", str(tmp_path / "cache"))
    text = shops().sample(frac=1, random_state=0).to_csv(index=False)
    dataset = read_text(tmp_path, text, columns="y", inputs="price,sky,open", cache=cache)
    assert dataset.fingerprint() == read(shops(), SHOP_OPTIONS).fingerprint()
    assert dataset.values[:2].tolist() == [[0.5, 0.25, 2, 1], [1.5, 1.25, 1, 0]]
    assert stored(dataset).categories == {"sky": ["fog", "rain", "sun"]}
    assert list(dataset.ignored) == ["other"]

    new = again(
        tmp_path, dataset.layout, "Open,extra,SKY,shop,time,price,y\nyes,a,hail,2,2024-05-01 03:00,,7\n"
    )
    assert (new.columns, new.series_keys) == (dataset.columns, {"shop": [2]})
    assert new.values[0, [0, 2, 3]].tolist() == [7, -1, 1] and np.isfinite(new.values).all()
    assert new.observed.tolist() == [[True, False, True, True]]
    assert any(all(word in note for word in ("SKY", "'hail'", "'2'", "05-01 03:00")) for note in new.notes)


def test_a_table_of_future_inputs():
    layout = stored(read(shops(), SHOP_OPTIONS)).only(["sky"])
    future = read(pd.DataFrame({"shop": [2, 1], "time": HOURS[-1], "sky": ["fog", "sun"]}), layout=layout)
    assert (future.series, future.values.tolist(), future.step_seconds) == (["1", "2"], [[2], [0]], 3600)
    assert read(pd.DataFrame({"time": HOURS[:2], "sky": "fog"}), layout=layout).values.tolist() == [[0], [0]]


def test_rows_at_the_end_with_only_inputs_are_kept_and_those_with_nothing_are_counted():
    rows = pd.DataFrame({"time": HOURS, "y": [1.5] * 40 + [None] * 20, "x": [2.5] * 55 + [None] * 5})
    dataset = read(rows, ReadOptions(inputs=("x",)))
    assert (dataset.observed.sum(axis=0).tolist(), len(dataset.values), dataset.empty_tail) == (
        [40, 55],
        55,
        5,
    )


def test_an_input_names_the_series_only_by_the_users_word():
    rows = shops().drop(columns="other")
    with pytest.raises(InputError, match=r"differ in the input 'shop'.*`series_column`"):
        read(rows, ReadOptions(columns=("y",), inputs=("shop",)))
    dataset = read(rows, ReadOptions(columns=("y",), inputs=("shop",), series_column="shop"))
    assert (dataset.series, dataset.values[::60, 1].tolist()) == (["1", "2"], [1, 2])


def test_categories_are_never_averaged():
    dataset = read(shops(), ReadOptions(columns=("y",), inputs=("sky",), resample="2h"))
    assert dataset.values[:3].tolist() == [[1, 1], [3, 2], [5, 0]]


def test_a_column_that_is_mostly_blank_or_zero_names_events(tmp_path):
    rows = pd.DataFrame(
        {"time": HOURS, "y": 1.5, "event": [""] * 59 + ["Easter"], "kind": ["0"] * 59 + ["a"]}
    )
    dataset = read_text(tmp_path, rows.to_csv(index=False), inputs="event,kind")
    assert dataset.layout.categories == {"event": ["", "Easter"], "kind": ["0", "a"]}
    assert dataset.observed is None


def test_missing_codes_hold_and_a_real_value_stays_real():
    rows = pd.DataFrame(
        {"time": HOURS, "a": np.arange(60.0) % 9, "b": np.arange(60.0) * 30, "c": np.arange(60.0)}
    )
    rows.loc[5, "a"] = 99
    layout = stored(read(rows))
    new = read(pd.DataFrame({"time": HOURS[:2], "a": [99, 70], "b": [999, 1], "c": [-999, 1]}), layout=layout)
    assert new.observed[0].tolist() == [False, True, False]


def test_arrays_match_by_position():
    layout = stored(read(shops(), ReadOptions(columns=("price", "y"))))
    assert read(np.ones((3, 2)), layout=layout).columns == ["price", "y"]
