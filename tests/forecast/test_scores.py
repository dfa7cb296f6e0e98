"""The figures of a run's report, beside plain pandas."""

import json

import numpy as np
import pandas as pd
import pytest

import instep
from instep._cli.main import main

ROWS, TEST_FROM, HORIZON, ZONE = 1000, 800, 6, "Europe/Berlin"
QUICK = {"model": "linear", "lookback": 30, "horizon": HORIZON, "threads": 1}


def shops():
    """Two shops of unlike sizes with a weekly pattern. The small one is noisier, and has one wild day."""
    random = np.random.default_rng(0)
    times = pd.date_range("2024-02-20", periods=ROWS, freq="h", tz=ZONE)  # the clocks change in the test part
    week = np.resize(random.normal(size=168), ROWS)
    wild = (times.strftime("%F") == "2024-03-28") * random.normal(scale=40, size=ROWS)
    sales = {"big": 500 + 50 * week + random.normal(size=ROWS), "small": 20 + week + random.normal(size=ROWS)}
    sales["small"] += 20 * wild
    return pd.concat([pd.DataFrame({"shop": k, "time": times, "sales": v}) for k, v in sales.items()])


def shown(run):
    return json.loads((run.folder / "forecasts.json").read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return instep.train(shops(), out=tmp_path_factory.mktemp("runs") / "shops", **QUICK)


@pytest.fixture(scope="module")
def misses():
    """A row for each shop, test origin and lead, with each baseline's absolute error."""
    origins = np.arange(TEST_FROM, ROWS - HORIZON + 1)[:, None]
    rows, frames = origins + np.arange(HORIZON), []
    for shop, own in shops().groupby("shop"):
        sales = own["sales"].to_numpy()
        repeated = {"persistence": origins - 1, "seasonal": rows - 24, "seasonal_168": rows - 168}
        errors = {name: np.abs(sales[source] - sales[rows]).ravel() for name, source in repeated.items()}
        change = np.abs(sales[24:TEST_FROM] - sales[: TEST_FROM - 24]).mean()
        frames.append(
            pd.DataFrame(errors).assign(shop=shop, time=own["time"].array[rows.ravel()], change=change)
        )
    return pd.concat(frames)


def test_a_season_longer_than_the_lookback_is_a_baseline_too(run, misses):
    baselines = run.result["test"]["baselines"]
    assert [own.get("period") for own in baselines.values()] == [None, 24, 168]
    for name, own in baselines.items():
        assert own["columns"]["sales"]["mae"] == pytest.approx(misses[name].mean())
        assert own["mase"] == pytest.approx((misses[name] / misses["change"]).mean())
    assert "repeating the last week, the strongest baseline" in (run.folder / "report.html").read_text()


def test_errors_fall_on_the_hours_and_days_of_the_local_clock(run, misses):
    (view,) = shown(run)["breakdown"]
    errors, clock = misses["seasonal_168"], misses["time"].dt
    assert view["hour"]["seasonal_168"] == pytest.approx(
        errors.groupby(clock.hour.to_numpy()).mean().tolist()
    )
    assert view["weekday"]["seasonal_168"] == pytest.approx(
        errors.groupby(clock.day_of_week.to_numpy()).mean().tolist()
    )
    by_day = errors.groupby(clock.strftime("%F").to_numpy()).mean()
    assert view["days"][0]["day"] == "2024-03-28"
    assert [day["seasonal_168"] for day in view["days"]] == pytest.approx(
        [by_day[d["day"]] for d in view["days"]]
    )
    assert [own["name"] for own in view["series"]] == ["small", "big"]
    assert np.mean([own["mase"] for own in view["series"]]) == pytest.approx(run.result["test"]["mase"])


def test_a_baseline_never_reaches_into_another_series_and_the_bias_has_its_sign(tmp_path):
    times = pd.date_range("2024-01-01", periods=800, freq="h")
    rising = pd.DataFrame({"shop": "a", "time": times, "sales": np.arange(800.0)})
    young = pd.DataFrame({"shop": "b", "time": times[-100:], "sales": 1e6 + np.arange(100.0)})
    data = pd.concat([rising, rising.assign(shop="a2"), young])
    test = instep.train(data, out=tmp_path / "run", **QUICK | {"model": "seasonal"}).result["test"]
    assert 24 < test["baselines"]["seasonal_168"]["columns"]["sales"]["mae"] < 168
    assert test["columns"]["sales"]["bias"] == pytest.approx(-test["columns"]["sales"]["mae"])


def test_the_next_forecast_is_that_of_predict(run):
    forecast = run.predict(shops(), quantiles=[0.05, 0.95], output="pandas")
    for example in shown(run)["next"]["examples"]:
        own = forecast[forecast["shop"] == example["series"]]
        assert example["times"][-HORIZON:] == [time.isoformat(" ") for time in own["time"]]
        for key, column in {"forecast": "sales", "low": "sales_q0.05", "high": "sales_q0.95"}.items():
            assert example[key][0] == pytest.approx(own[column].tolist())
        assert example["truth"][0][-HORIZON:] == [None] * HORIZON


@pytest.mark.parametrize("future", [0, 2, HORIZON])
def test_the_next_forecast_starts_where_the_known_inputs_allow(tmp_path, capsys, future):
    random = np.random.default_rng(1)
    data = pd.DataFrame(random.normal(size=(600, 2)), columns=["price", "rumour"])
    data["time"] = pd.date_range("2024-01-01", periods=600, freq="D")
    data["sales"] = (100 - 10 * data["price"] + random.normal(size=600)).where(data.index < 600 - future)
    data.to_csv(tmp_path / "data.csv", index=False)
    words = f"--known price,rumour --model linear --lookback 8 --horizon {HORIZON} --threads 1".split()
    assert main(["train", str(tmp_path / "data.csv"), *words, "--out", str(tmp_path / "run")]) == 0
    run = instep.load(tmp_path / "run")
    (example,) = shown(run)["next"]["examples"]
    assert example["rows_before_end"] == HORIZON - future
    assert example["forecast"][0] == pytest.approx((100 - 10 * data["price"][-HORIZON:]).tolist(), abs=2)
    for text in (capsys.readouterr().out, (run.folder / "report.html").read_text()):
        assert ("starts from the latest origin" in text) == (future < HORIZON)
        assert "This model beats repeating the last" in text
    price, rumour = (own["shuffled"] for own in run.result["contributions"]["inputs"])
    assert price > 5
    assert rumour == pytest.approx(1, abs=0.15)


def test_each_member_with_a_weight_is_scored_alone(tmp_path):
    options = {"members": "seasonal,smoothing,linear"}
    data = shops().query("shop == 'big'").assign(sales=lambda own: own["sales"].rolling(5).mean())
    result = instep.train(
        data, out=tmp_path / "run", **QUICK | {"model": "auto", "model_options": options}
    ).result
    assert result["val_mse"] > 0
    weighed = [own["name"] for own in result["tested"] if own["weight"]]
    members = result["contributions"].get("members", [])
    assert [own["name"] for own in members] == weighed * (len(weighed) > 1)
    # The absolute error of a mean is at most the mean of the absolute errors.
    weights = {own["name"]: own["weight"] for own in result["tested"]}
    assert sum(weights[own["name"]] * own["alone"] for own in members) >= 1 - 1e-9


def test_an_update_says_that_it_has_no_test(run, tmp_path):
    updated = run.update(shops(), out=tmp_path / "later")
    for text in ((updated.folder / "report.html").read_text(), updated._repr_html_()):
        assert "is an update, so it has no test" in text
        assert str(run.folder) in text
    assert shown(updated)["next"]["examples"]


def test_a_field_is_mapped_north_up_and_weighted_by_latitude(tmp_path):
    xarray = pytest.importorskip("xarray")
    times, latitudes = pd.date_range("2024-01-01", periods=120, freq="h"), [0.0, 60.0]
    slopes = np.array([[1.0, 1, 1], [4, 4, 4]])
    values = np.arange(120)[:, None, None] * slopes + np.random.default_rng(0).normal(0, 1e-6, (120, 2, 3))
    coordinates = {"time": times, "lat": latitudes, "lon": [10.0, 20, 30]}
    field = xarray.Dataset({"t": (("time", "lat", "lon"), values, {"units": "K"})}, coordinates)
    run = instep.train(field, out=tmp_path / "run", model="linear", lookback=4, horizon=1, threads=1)
    (drawn,) = shown(run)["maps"]
    assert drawn["latitudes"] == [60, 0]
    assert np.subtract(drawn["states"]["truth"], drawn["states"]["1"]) == pytest.approx(
        slopes[::-1], abs=1e-4
    )
    # Persistence misses by 1 at the equator and by 4 at 60 degrees, which has half the weight.
    assert "K on average, against 2." in (run.folder / "report.html").read_text()


@pytest.mark.slow
def test_two_ranks_find_what_one_does(tmp_path):
    data = shops().assign(price=lambda own: np.cos(own["sales"]))
    one, two = (instep.train(data, known=["price"], ranks=n, out=tmp_path / str(n), **QUICK) for n in (1, 2))
    assert two.result["test"]["mase"] == pytest.approx(one.result["test"]["mase"])
    assert two.result["contributions"]["inputs"][0] == pytest.approx(one.result["contributions"]["inputs"][0])
    for axis in ("lead", "hour", "weekday"):
        first, second = (shown(run)["breakdown"][0][axis]["model"] for run in (one, two))
        assert second == pytest.approx(first)
