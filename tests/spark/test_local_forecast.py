import shutil

import numpy as np
import pandas as pd
import pytest
from pyspark.errors import PythonException

import instep
import instep.spark
from tests.data.other_disk import python_without
from tests.forecast import test_many_series as many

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


@pytest.fixture(scope="module")
def shops(tmp_path_factory):
    """A run of the default model, its rows, and the known inputs of the six hours after them."""
    random, hours = np.random.default_rng(0), np.arange(126)
    times, heat = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h"), random.normal(size=len(hours))
    rows = pd.concat(
        pd.DataFrame({
            "shop": shop,
            "at": times,
            "heat": heat,
            "offer": np.where(hours % 5, "none", "half price"),
            "sales": 10 * shop + 3 * heat + 4 * (hours % 5 == 0) + np.sin(hours * np.pi / 12),
        })
        for shop in range(1, 6)
    )  # fmt: skip
    past, future = rows[rows["at"] < times[-6]], rows[rows["at"] >= times[-6]].drop(columns="sales")
    roles = {"target": ["sales"], "known": ["heat", "offer"], "series_column": "shop"}
    return instep.train(past, out=tmp_path_factory.mktemp("shops") / "run", horizon=6, **roles), past, future


def test_known_inputs_and_quantiles_give_what_the_run_itself_gives(spark, shops, request):
    run, past, future = shops
    # The model knows the hour of the day, which must be the one that the session shows.
    request.addfinalizer(lambda: spark.conf.set("spark.sql.session.timeZone", "UTC"))
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    expected = run.predict(past, future=future, quantiles=[0.1, 0.9])
    frame = spark.createDataFrame(past.sample(frac=1, random_state=0)).repartition(3)
    with_a_stranger = pd.concat([future, future.assign(shop=future.shop + 10)]).astype({"shop": "int32"})
    at_the_end = frame.unionByName(spark.createDataFrame(future), allowMissingColumns=True)
    for rows, ahead in [
        (frame, spark.createDataFrame(with_a_stranger[::-1])),
        (frame, spark.createDataFrame(future[future.shop == 1].drop(columns="shop"))),
        (at_the_end, None),
    ]:
        found = instep.spark.forecast(run, rows, future=ahead, quantiles=[0.1, 0.9]).toPandas()
        found = found.sort_values(["shop", "at"], ignore_index=True)
        pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-3)


def test_a_dataframe_trains_and_backtests_as_its_rows_do_in_pandas(spark, shops, tmp_path):
    _, past, _ = shops
    past = past.assign(at=past["at"].dt.tz_localize("UTC"))
    frame = spark.createDataFrame(past.sample(frac=1, random_state=0)).repartition(3)
    settings = {
        "model": "linear",
        "horizon": 6,
        "target": ["sales"],
        "past": ["offer"],
        "series_column": "shop",
    }
    local, run = (instep.train(data, runs_folder=tmp_path, **settings) for data in (past, frame))
    assert run.result["data"] == local.result["data"]
    np.testing.assert_allclose(run.predict(frame)["sales"], local.predict(past)["sales"], rtol=1e-9)
    assert instep.spark.forecast(run, frame).count() == 5 * 6
    scores = [instep.backtest(data, folds=2, **settings).scores["mse"] for data in (past, frame)]
    assert scores[1] == pytest.approx(scores[0], rel=1e-9)
    with pytest.raises(instep.InputError, match="The data has no rows"):
        instep.train(frame.limit(0), runs_folder=tmp_path, **settings)


def test_executors_write_the_rows_where_they_can_and_the_weights_are_a_local_runs(
    spark, tmp_path, caplog, monkeypatch
):
    rows, runs = many.shops(many.SERIES), tmp_path / "runs"
    rows["month"] = rows["month"].dt.tz_localize("UTC")
    settings = many.SMALL | {"model": "linear", "target": ["sales"]}
    local = instep.train(rows, out=runs / "local", **settings)
    frame = spark.createDataFrame(rows).repartition(4, "item")
    many.assert_alike(instep.train(frame, out=runs / "shared", ranks=2, **settings), local)
    assert "passed through" not in caplog.text and "Every rank read all" not in caplog.text
    monkeypatch.setattr(spark.sparkContext, "pythonExec", python_without(runs, tmp_path / "python"))
    many.assert_alike(instep.train(frame, out=runs / "apart", **settings), local)
    assert f"cannot write to {runs}, so {len(rows):,} rows passed through" in caplog.text
    assert sorted(path.name for path in runs.iterdir()) == ["apart", "local", "shared"]


def test_a_series_never_takes_the_future_of_another(spark, shops):
    run, past, future = shops
    frame = spark.createDataFrame(past[past.shop < 3]).coalesce(1)
    only_first = spark.createDataFrame(future[future.shop == 1])
    with pytest.raises(PythonException, match=r"""no value of 'heat' .*"shop":2"""):
        instep.spark.forecast(run, frame, future=only_first).collect()
    with pytest.raises(instep.InputError, match="no value of 'heat'"):
        instep.spark.forecast(run, frame)
    with pytest.raises(instep.InputError, match="future has no column 'shop'"):
        instep.spark.forecast(
            run, frame, future=spark.createDataFrame(future.rename(columns={"shop": "store"}))
        )
    with pytest.raises(instep.InputError, match="future is not a Spark DataFrame"):
        instep.spark.forecast(run, frame, future=future)
