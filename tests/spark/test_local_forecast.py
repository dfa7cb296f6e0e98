import shutil

import numpy as np
import pandas as pd
import pytest

import instep
import instep.spark

pytestmark = pytest.mark.slow


def test_many_series_get_the_forecasts_that_the_run_itself_gives(spark, tmp_path):
    hours = np.arange(80)
    rows = pd.concat(
        pd.DataFrame({
            "shop": f"{number // 2:03d}",
            "till": number % 2,
            "at": pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(hours + number, "h"),
            "sales": number + np.sin(hours / 3 + number),
        })
        for number in range(12)
    )  # fmt: skip
    named = rows.assign(name=rows.shop + "/" + rows.till.astype(str)).drop(columns=["shop", "till"])
    settings = {"model": "linear", "lookback": 12, "horizon": 4, "series_column": "name", "epochs": 1}
    run = instep.train(named, out=tmp_path / "run", **settings)
    expected = run.predict(named, interval=0.9).sort_values(["name", "at"])
    shutil.rmtree(tmp_path / "run")

    frame = spark.createDataFrame(rows.sample(frac=1, random_state=0)).repartition(3)
    forecasts = instep.spark.forecast(run, frame, ["shop", "till"], interval=0.9)
    assert forecasts.dtypes[:3] == frame.dtypes[:3]
    found = forecasts.toArrow().to_pandas().sort_values(["shop", "till", "at"])
    assert list(found.shop + "/" + found.till.astype(str)) == list(expected.name)
    assert list(found["at"]) == list(expected["at"])
    values = ["sales", "sales_lower", "sales_upper"]
    np.testing.assert_allclose(found[values], expected[values], atol=1e-4)

    with pytest.raises(instep.InputError, match="no column 'name'"):
        instep.spark.forecast(run, frame)
    with pytest.raises(instep.InputError, match="sales"):
        instep.spark.forecast(run, frame.withColumnRenamed("sales", "takings"), ["shop", "till"])
