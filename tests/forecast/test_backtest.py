import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import instep
from instep._cli.main import main
from tests.forecast.signals import flags

QUICK = {"model": "linear", "lookback": 10, "horizon": 4, "threads": 1}


def shops(seed=0, rows=160):
    random, days = np.random.default_rng(seed), pd.date_range("2024-01-01", periods=rows)
    frames = []
    for shop, size in {"a": 100, "b": 10}.items():
        price = random.normal(size=rows)
        sales = size * (5 + np.sin(2 * np.pi * np.arange(rows) / 7) - price + random.normal(0, 0.1, rows))
        frames.append(pd.DataFrame({"shop": shop, "day": days, "price": price, "sales": sales}))
    return pd.concat(frames, ignore_index=True)


def test_each_origin_is_train_and_predict_on_its_own_past(tmp_path):
    data, settings = shops(), QUICK | {"known": ["price"]}
    found = instep.backtest(data, folds=2, step="10d", afresh=True, **settings)
    table = found.forecasts
    assert list(table) == [
        "shop",
        "day",
        "origin",
        "sales_truth",
        "sales",
        *(f"sales_q0.{n}" for n in (1, 5, 9)),
    ]
    assert table["origin"].unique().tolist() == data["day"].iloc[[-15, -5]].tolist()
    for origin, own in table.groupby("origin"):
        past = data[data["day"] <= origin]
        run = instep.train(past, refit=True, out=tmp_path / str(origin.date()), **settings)
        expected = run.predict(past, future=data[["shop", "day", "price"]], quantiles=[0.1, 0.5, 0.9])
        pd.testing.assert_frame_equal(own[list(expected)].reset_index(drop=True), expected)

    joined = table.merge(data.assign(last_week=data.groupby("shop")["sales"].shift(7)), on=["shop", "day"])
    assert joined["sales_truth"].equals(joined["sales_y"])
    misses, scores = joined["sales_x"] - joined["sales_truth"], found.scores
    assert scores["columns"]["sales"]["mae"] == pytest.approx(misses.abs().mean())
    assert scores["columns"]["sales"]["bias"] == pytest.approx(misses.mean())
    seasonal = (joined["last_week"] - joined["sales_truth"]).abs().mean()
    assert scores["baselines"]["seasonal"]["columns"]["sales"]["mae"] == pytest.approx(seasonal)
    inside = joined["sales_truth"].between(joined["sales_q0.1"], joined["sales_q0.9"])
    assert scores["coverage"]["0.8"] == pytest.approx(inside.mean())
    by_origin = [own["scores"]["columns"]["sales"]["mae"] for own in found.result["origins"]]
    assert by_origin == pytest.approx(misses.abs().groupby(joined["origin"]).mean().tolist())


@pytest.mark.parametrize(("seed", "model"), [(0, "linear"), (1, "linear"), (2, "smoothing"), (3, "auto")])
def test_rows_after_an_origin_never_change_its_forecast(seed, model):
    """With holes, a series that ends early, and a target and an input whose readings begin late."""
    random, data = np.random.default_rng(seed), shops(seed)
    data["visits"], data["queue"] = random.normal(50, 5, (2, len(data)))
    data.loc[random.random(len(data)) < 0.1, "sales"] = np.nan
    days = data["day"].unique()
    data.loc[(data["shop"] == "b") & (data["day"] < days[-3]), ["visits", "queue"]] = np.nan
    data = data[(data["shop"] == "a") | (data["day"] < days[-1])]
    settings = QUICK | {
        "model": model,
        "known": ["price"] * (model != "smoothing"),
        "epochs": 1,
        "batch_size": 8,
    }
    settings |= {"past": ["queue"] * (model != "smoothing"), "folds": 2, "afresh": seed == 1}
    before = instep.backtest(data, **settings).forecasts
    origin = before["origin"].unique()[seed % 2]
    later = data["day"] > origin
    changed = data.copy()
    changed.loc[later, ["sales", "visits", "queue"]] *= random.uniform(2, 9, (later.sum(), 3))
    changed.loc[data["day"] > origin + pd.Timedelta(days=4), "price"] += 3
    after = instep.backtest(changed, **settings).forecasts
    forecasts, settled = [name for name in before if "truth" not in name], before["origin"] <= origin
    pd.testing.assert_frame_equal(
        after.loc[settled, forecasts], before.loc[settled, forecasts], check_exact=True
    )
    assert not after["sales_truth"].equals(before["sales_truth"])


def test_a_series_whose_last_readings_are_absent_is_forecast_for_the_same_times():
    line = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=100), "level": np.arange(100.0)})
    line.loc[[94, 95], "level"] = np.nan
    table = instep.backtest(pa.Table.from_pandas(line), folds=1, **QUICK).forecasts
    assert table["origin"].type == table["day"].type
    assert table["day"].to_pylist() == line["day"][96:].tolist()
    assert table["level"].to_pylist() == pytest.approx([96, 97, 98, 99], abs=0.1)


def test_series_with_no_dates_are_counted_from_their_own_ends():
    lengths = {"a": 90, "b": 60}
    data = pd.concat(
        [pd.DataFrame({"id": k, "step": range(n), "y": np.sin(range(n))}) for k, n in lengths.items()]
    )
    table = instep.backtest(data, folds=2, **QUICK).forecasts
    assert table.groupby("id")["origin"].unique().map(list).to_dict() == {"a": [81, 85], "b": [51, 55]}


def test_the_command_writes_its_folder_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shops().to_csv("data.csv", index=False)
    command = [
        "backtest",
        "data.csv",
        "--folds",
        "3",
        "--known",
        "price",
        "--quantiles",
        "0.2,0.8",
        *flags(**QUICK),
    ]
    assert main([*command, "--out", "bt"]) == 0
    assert "This model beats repeating the last week" in capsys.readouterr().out
    assert sorted(path.name for path in (tmp_path / "bt").iterdir()) == [
        "backtest.json",
        "forecasts.csv",
        "report.html",
    ]
    table = pd.read_csv("bt/forecasts.csv")
    assert (len(table), list(table)[-2:]) == (3 * 2 * 4, ["sales_q0.2", "sales_q0.8"])
    assert len(json.loads((tmp_path / "bt/backtest.json").read_text())["origins"]) == 3
    assert "Error by origin" in (tmp_path / "bt/report.html").read_text()
    assert main([*command, "--out", "bt"]) == 2
    assert "already holds a backtest" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--folds 0", "from 1 to 1,000"),
        ("--folds 40 --horizon 4", "has 160 rows, and 40 folds with a horizon of 4"),
        ("--step soon", "or a span such as"),
        ("--out table.csv", "names a file"),
        ("--out mine --horizon 4", "instep did not write it"),
        ("--model linear --lookback 500 --horizon 4", "at the origin 2024-05-19: "),
    ],
)
def test_bad_input_leaves_nothing(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    shops().to_csv("data.csv", index=False)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/forecasts.csv").write_text("mine")
    assert main(["backtest", "data.csv", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.glob("*/*")] == ["mine"]
