"""Roles, scales and quantiles, from training to the exported file."""

import json
import sys

import numpy as np
import pandas as pd
import pandas.tseries.holiday
import pytest

import instep
from instep._cli.main import main
from instep._data import ReadOptions, read

ROLES = {"target": ["sales"], "known": ["price", "sky"], "past": ["visits"], "static": ["kind"]}
JOB = {"lookback": 12, "horizon": 3, "threads": 1}
SIZES = {"kiosk": 2.0, "mall": 4e5}


def shops(rows=400, seed=0):
    """Sales follow only this hour's price and sky, and the visits of three hours before."""
    random, frames = np.random.default_rng(seed), []
    for shop, size in SIZES.items():
        price, visits = random.normal(size=(2, rows))
        sky = random.choice(["sun", "rain"], rows)
        share = (
            1
            - 0.1 * price
            + 0.1 * (sky == "sun")
            + 0.1 * np.roll(visits, 3)
            + 0.003 * random.normal(size=rows)
        )
        columns = {"sales": size * share, "price": price, "sky": sky, "visits": visits, "kind": shop[0]}
        frames.append(
            pd.DataFrame({"shop": shop, "time": pd.date_range("2024", periods=rows, freq="h"), **columns})
        )
    return pd.concat(frames, ignore_index=True)


DATA = shops()
AHEAD = DATA.groupby("shop").cumcount(ascending=False) < 3
HISTORY, TRUTH = DATA[~AHEAD], DATA[AHEAD]
FUTURE = TRUTH[["shop", "time", "price", "sky"]]


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    return instep.train(
        HISTORY, model="linear", scaling="series", out=tmp_path_factory.mktemp("r"), **ROLES, **JOB
    )


@pytest.mark.parametrize(
    ("model", "share"), [("linear", 0.25), ("lstm", 0.6), ("mlp", 0.4), ("tests.forecast.nets:Informed", 0.6)]
)
def test_inputs_tell_a_model_what_its_history_cannot(model, share, tmp_path):
    settings = {"model": model, "anchor": False, "lr": 0.01, "epochs": 3 if model == "mlp" else 6, **JOB}
    run = instep.train(HISTORY, out=tmp_path, **ROLES, **settings)
    # With no inputs, the best forecast is each shop's mean, whose squared error is the shop's variance.
    assert (
        run.result["test"]["columns"]["sales"]["rmse"] ** 2
        < share * DATA.groupby("shop")["sales"].var().mean()
    )
    forecast = run.predict(HISTORY, future=FUTURE.sample(frac=1, random_state=0))
    assert list(forecast.columns) == ["shop", "time", "sales"]
    np.testing.assert_allclose(forecast["sales"], TRUTH["sales"], rtol=0.3)


def test_the_future_may_be_rows_whose_targets_are_empty(linear, tmp_path):
    expected = linear.predict(HISTORY, future=FUTURE)
    np.testing.assert_allclose(expected["sales"], TRUTH["sales"], rtol=0.05)
    whole = DATA.assign(sales=DATA["sales"].mask(AHEAD), visits=DATA["visits"].mask(AHEAD))
    pd.testing.assert_frame_equal(linear.predict(whole), expected)
    whole.to_csv(tmp_path / "shops.csv", index=False)
    roles = [word for role, names in ROLES.items() for word in (f"--{role}", ",".join(names))]
    words = ["--model=linear", "--scaling=series", "--lookback=12h", "--out", str(tmp_path / "next.csv")]
    assert main(["forecast", str(tmp_path / "shops.csv"), *roles, *words]) == 0
    np.testing.assert_allclose(pd.read_csv(tmp_path / "next.csv")["sales"], expected["sales"], rtol=1e-6)


@pytest.mark.parametrize(
    ("future", "message"),
    [
        (None, r"no value of 'price' in series 'kiosk' at 2024-01-17 13:00:00\..* with `future"),
        (FUTURE[:-1], "no value of 'price' in series 'mall' at 2024-01-17 15:00"),
        (FUTURE[:3], "no value of 'price' in series 'mall' at 2024-01-17 13:00"),
        (FUTURE.assign(price=[1, np.nan, 1, 1, 1, 1]), "'price' in series 'kiosk' at 2024-01-17 14:00"),
        (FUTURE.drop(columns="sky"), "sky"),
    ],
)
def test_a_future_with_a_hole_is_refused_with_its_place(linear, future, message):
    with pytest.raises(instep.InputError, match=message):
        linear.predict(HISTORY, future=future)


def test_a_category_that_training_never_saw_counts_as_the_usual_one(linear, caplog):
    sun, rain, snow = (
        linear.predict(HISTORY, future=FUTURE.assign(sky=sky))["sales"] for sky in ("sun", "rain", "snow")
    )
    assert ((rain < snow) & (snow < sun)).all()
    assert "snow" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"known": ["prize"]}, "no column 'prize'.*Did you mean 'price'"),
        ({"target": ["sales"], "past": ["Sales"]}, "'Sales' is in `target` and `past`"),
        ({"static": ["price"]}, "static input 'price' changes in series 'kiosk' at 2024-01-01 01:00"),
        ({"model": "cnn", "known": ["price"]}, "cnn cannot take.*choose one of auto"),
        ({"model": "tests.forecast.nets:Dense", "known": ["price"]}, "forward has no argument 'known'"),
        ({"holidays": "XX"}, "holidays='XX'.*ISO 3166"),
        ({"quantiles": [0, 0.5]}, "levels from 0.005"),
        ({"horizon": 10**6}, "at most 100,000"),
        ({"horizon": "10min"}, "0.167 rows"),
    ],
)
def test_a_problem_that_cannot_be_stated_says_why(settings, message, tmp_path):
    with pytest.raises(instep.InputError, match=message):
        instep.train(HISTORY, out=tmp_path, **{"model": "linear", **JOB} | settings)


def test_holidays_are_known_in_advance(tmp_path):
    days = pd.date_range("2016-01-01", "2023-12-22")
    closed = days.isin(pd.tseries.holiday.USFederalHolidayCalendar().holidays("2016", "2024"))
    data = pd.DataFrame(
        {"day": days, "calls": 100 - 60 * closed + np.random.default_rng(0).normal(size=len(days))}
    )
    forecast = instep.forecast(data, model="linear", holidays="US", lookback=7, horizon=4, threads=1)
    assert forecast["calls"].tolist() == pytest.approx([100, 100, 40, 100], abs=15)  # 23 to 26 December


@pytest.mark.parametrize("model", ["linear", "lstm"])
def test_by_default_a_series_is_forecast_alike_at_any_size(model, tmp_path):
    run = instep.train(HISTORY, target=["sales"], model=model, epochs=1, out=tmp_path, **JOB)
    mall = HISTORY[HISTORY["shop"] == "mall"]
    large, tiny = (
        run.predict(mall.assign(sales=mall["sales"] * f), interval=0.8).filter(like="sales")
        for f in (1, 1e-6)
    )
    np.testing.assert_allclose(tiny, 1e-6 * large, rtol=1e-4)


def test_a_network_learns_skewed_quantiles(tmp_path):
    noise = np.random.default_rng(0).exponential(size=4000)
    levels = np.array([0.1, 0.5, 0.9])
    run = instep.train(noise, model="lstm", anchor=False, quantiles=levels, epochs=4, out=tmp_path, **JOB)
    forecast = run.predict(noise)[[f"0_q{level}" for level in levels]].mean()
    np.testing.assert_allclose(forecast, -np.log(1 - levels), atol=0.15, rtol=0.1)


def test_the_exported_file_takes_the_inputs_that_it_names(linear, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    linear.export(tmp_path / "a.onnx", quantiles=[0.1, 0.9])
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    about = json.loads(session.get_modelmeta().custom_metadata_map["instep"])
    assert about["inputs"] == ["windows", "past", "known", "static", "moments"]
    mall = DATA[DATA["shop"] == "mall"].copy()
    for name, values in about["categories"].items():
        mall[name] = mall[name].map(values.index)
    given = {
        "windows": mall[about["columns"]][-15:-3],
        "past": mall[about["past"]][-15:-3],
        "known": mall[about["known"]][-15:],
        "static": mall[about["static"]].iloc[0],
        "moments": [[mall["sales"][:-3].mean()], [mall["sales"][:-3].std(ddof=0)]],
    }
    forecast, quantiles = session.run(
        None, {name: np.array([own], about["io"]) for name, own in given.items()}
    )
    expected = linear.predict(HISTORY, future=FUTURE, quantiles=[0.1, 0.9])[3:].filter(like="sales")
    np.testing.assert_allclose(np.column_stack([forecast[0], quantiles[0, :, 0]]), expected, rtol=1e-5)


def test_a_stored_run_imports_its_module_only_when_trusted(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "their_net.py").write_text(
        "from tests.forecast.nets import Dense\nopen('imported', 'w').close()"
    )
    HISTORY.to_csv("data.csv", index=False)
    run = instep.train("data.csv", target=["sales"], model="their_net.py:Dense", epochs=1, out="mine", **JOB)
    expected = run.predict("data.csv")
    (tmp_path / "mine").rename("received")
    (tmp_path / "imported").unlink()
    for words in (
        "predict received data.csv --out a.csv",
        "evaluate received",
        "export received --out a.onnx",
        "update received data.csv",
        "train data.csv --start-from received --out next",
    ):
        assert main(words.split()) == 2
        assert "imports 'their_net.py'" in (said := capsys.readouterr().err) and "--trust-code" in said
    result = tmp_path / "received/result.json"
    done = result.read_text()
    result.write_text(done.replace('"done"', '"interrupted"'))
    assert main(["train", "--out", "received", "--resume"]) == 2
    assert not (tmp_path / "imported").exists()
    result.write_text(done)
    pd.testing.assert_frame_equal(instep.load("received", trust_code=True).predict("data.csv"), expected)


def test_no_other_name_in_a_stored_run_is_imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.py").write_text("open('imported', 'w').close()")
    HISTORY.to_csv("data.csv", index=False)
    instep.train("data.csv", target=["sales"], model="linear", refit=True, out="run", **JOB)
    stored = tmp_path / "run/result.json"
    result = json.loads(stored.read_text())
    result["tested"][0]["name"] = "theirs.py:Net"
    stored.write_text(json.dumps(result))
    for run in (instep.load("run"), instep.train(out="run", resume=True, model="linear")):
        with pytest.raises(instep.InputError, match="trust_code=True"):
            run.evaluate()
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize("in_python", [True, False])
def test_a_kept_runs_report_opens_with_the_forecast_for_its_future(tmp_path, monkeypatch, in_python):
    monkeypatch.chdir(tmp_path)
    HISTORY.to_csv("data.csv", index=False)
    FUTURE.to_csv("future.csv", index=False)
    if in_python:
        instep.forecast("data.csv", future="future.csv", run="run", out="next.csv", model="linear", **ROLES)
    else:
        words = [
            "forecast",
            "data.csv",
            "--future=future.csv",
            "--run=run",
            "--out=next.csv",
            "--model=linear",
        ]
        assert main([*words, *(f"--{role}={','.join(names)}" for role, names in ROLES.items())]) == 0
    shown = json.loads((tmp_path / "run/forecasts.json").read_text())["next"]["examples"]
    for example, (shop, made) in zip(shown, pd.read_csv("next.csv").groupby("shop"), strict=True):
        assert (example["series"], example["times"][-3:]) == (shop, made["time"].tolist())
        assert example["forecast"][0] == pytest.approx(made["sales"].tolist())
        assert example["truth"][0][-4] == pytest.approx(HISTORY["sales"][HISTORY["shop"] == shop].iloc[-1])
    page = (tmp_path / "run/report.html").read_text()
    assert "3 rows, from 2024-01-17 13:00" in page and "latest origin" not in page


def test_a_forecast_with_no_horizon_ends_with_a_short_future():
    future = DATA[AHEAD].drop(columns=["sales", "visits", "kind"])
    made = instep.forecast(HISTORY, future=future, model="linear", threads=1, **ROLES)
    assert made["time"].tolist() == future["time"].tolist()


def test_a_series_that_lacks_a_category_has_an_unknown_one_in_training_and_after():
    rows = HISTORY.assign(sky=HISTORY["sky"].where(HISTORY["shop"] == "mall"))[10:]
    trained = read(rows[rows["sky"].notna() | (rows.index < 100)], ReadOptions(inputs=("sky",)))
    for dataset in (trained, read(rows[:50], layout=trained.layout)):
        assert (dataset.with_columns(["sky"]).values[:50] == -1).all()


def test_help_fits_one_screen_and_help_all_has_the_rest(capsys):
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            main(["train", flag])
    brief, whole = capsys.readouterr().out.split("usage:")[1:]
    assert len(brief.splitlines()) <= 24 and "--known" in brief and "--n_gpus" not in brief
    assert "--n_gpus" in whole and "--model-option" in whole


def in_zone(rows, zone):
    """The same instants. Times with no zone are Tokyo's."""
    return rows.assign(time=rows["time"].dt.tz_localize("Asia/Tokyo").dt.tz_convert(zone))


@pytest.mark.parametrize("zoned", ["history", "future"])
def test_a_future_on_another_clock_is_refused_until_its_zone_is_named(zoned, tmp_path):
    history, future = HISTORY, DATA[["shop", "time", "price", "sky"]]
    history, future = (
        (in_zone(history, "Asia/Tokyo"), future) if zoned == "history" else (history, in_zone(future, "UTC"))
    )
    run = instep.train(history, model="linear", out=tmp_path, **ROLES, **JOB)
    with pytest.raises(instep.InputError, match=r"have no zone.*timezone="):
        run.predict(history, future=future)
    made = run.predict(history, future=future, timezone="Asia/Tokyo")
    np.testing.assert_allclose(made["sales"], TRUTH["sales"], rtol=0.05)


def test_times_named_as_utc_are_put_on_the_clock_of_training(tmp_path):
    history, future = in_zone(HISTORY, "Asia/Tokyo"), in_zone(FUTURE, "Asia/Tokyo")
    run = instep.train(history, model="harmonic", out=tmp_path, **ROLES, **JOB)
    plain = future.assign(time=future["time"].dt.tz_convert(None))
    pd.testing.assert_frame_equal(
        run.predict(history, future=plain, timezone="UTC"), run.predict(history, future=future)
    )


@pytest.mark.parametrize("future", [None, FUTURE.drop(FUTURE.index[1])], ids=["none", "with a hole"])
def test_a_forecast_checks_its_future_before_it_trains(future, tmp_path):
    with pytest.raises(instep.InputError, match="has no value of 'price' in series 'kiosk'"):
        instep.forecast(HISTORY, future=future, run=tmp_path / "run", **ROLES, **JOB)
    assert not (tmp_path / "run").exists()


def test_the_series_columns_may_be_a_list():
    rows = HISTORY[["shop", "kind", "time", "sales"]]
    made = instep.forecast(rows, series_column=["shop", "kind"], model="linear", **JOB)
    assert made[["shop", "kind"]].drop_duplicates().to_numpy().tolist() == [["kiosk", "k"], ["mall", "m"]]
