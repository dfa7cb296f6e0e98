"""A forecast comes back in the caller's own terms."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from instep._data import as_frame, forecast_table, read, write_table

DAYS = pd.date_range("2024-01-20", periods=33)
TIMES = {
    "microseconds": DAYS,
    "nanoseconds": DAYS.as_unit("ns"),
    "seconds in a zone": DAYS.as_unit("s").tz_localize("Asia/Tokyo"),
    "dates": DAYS.date,
    "Arrow dates": pd.array(DAYS.date, pd.ArrowDtype(pa.date32())),
    "periods": pd.period_range("2020-01", periods=33, freq="M"),
    "ISO text": DAYS.strftime("%Y-%m-%d"),
    "text, day first": DAYS.strftime("%d/%m/%Y %H:%M"),
    "text, month first": pd.date_range("2020", periods=33, freq="MS").strftime("%m/%d/%Y"),
    "years": np.arange(1990, 2023, dtype=np.int32),
}


def forecast_of(data):
    dataset = read(data)
    return as_frame(forecast_table(dataset, {"y": np.full((len(dataset.series), 3), 0.5)}), data)


@pytest.mark.parametrize("kind", TIMES)
@pytest.mark.parametrize("indexed", [False, True])
def test_a_pandas_forecast_joins_on_the_callers_own_columns(kind, indexed):
    frame = pd.DataFrame({"unique_id": pd.Categorical(["a"] * 33), "ds": TIMES[kind], "y": np.arange(33) % 5})
    forecast = forecast_of(frame[:30].set_index(["unique_id", "ds"]) if indexed else frame[:30])
    assert list(forecast) == ["unique_id", "ds", "y"] and forecast.y.tolist() == [0.5] * 3
    assert forecast.ds.dtype == frame.ds.dtype
    assert forecast.merge(frame, on=["unique_id", "ds"]).y_y.tolist() == [0, 1, 2]


def test_arrow_and_polars_come_back_as_themselves():
    polars = pytest.importorskip("polars")
    table = pa.table({"item_id": ["a"] * 33, "time": TIMES["nanoseconds"]})
    table = table.append_column("y", [np.arange(33) % 5])
    assert forecast_of(table[:30]).select([0, 1]) == table[30:].select([0, 1])
    for kinds in ({}, {"item_id": polars.Categorical, "time": polars.Date}):
        frame = polars.from_arrow(table).cast(kinds)
        assert forecast_of(frame[:30]).join(frame, on=["item_id", "time"])["y_right"].to_list() == [0, 1, 2]


def test_several_origins_in_a_series_and_values_that_are_absent(tmp_path):
    dataset = read(pd.DataFrame({"id": np.repeat(["a", "b"], 33), "time": DAYS.append(DAYS).date, "y": 1.0}))
    table = forecast_table(dataset, {"y": np.array([[1.0], [np.nan], [3.0]])}, np.array([0, 5, 33]))
    write_table(table, tmp_path / "f.csv")
    rows = (tmp_path / "f.csv").read_text().split()
    assert rows == ["id,time,y", "a,2024-01-21,1.0", "a,2024-01-26,", "b,2024-01-21,3.0"]
    assert as_frame(table, "data.csv").time.tolist() == list(DAYS[[1, 6, 1]])
