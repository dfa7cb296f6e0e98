import numpy as np
import pandas as pd
import pytest

import instep
from instep._cli.main import main
from tests.forecast.signals import flags, waves

pytest.importorskip("matplotlib")

QUICK = {"model": "linear", "lookback": 24, "horizon": 6, "threads": 1}
NAME = r"<img src=x> $\notacommand$"


@pytest.fixture(scope="module")
def data():
    return waves().rename(columns={"angle": NAME})


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return instep.train(data[["time", "load", NAME]], out=tmp_path_factory.mktemp("runs") / "<b>", **QUICK)


def test_the_figure_holds_the_history_and_what_predict_gives(run, data):
    figure, forecast = run.plot(data, interval=0.8, horizon=9), run.predict(data, interval=0.8, horizon=9)
    assert [axes.get_title("left") for axes in figure.axes] == ["load", NAME]
    (history, curve), (band,) = figure.axes[0].lines, figure.axes[0].collections
    assert history.get_ydata() == pytest.approx(data["load"].tail(len(history.get_ydata())).to_numpy())
    assert list(pd.to_datetime(curve.get_xdata())) == list(forecast["time"])
    assert curve.get_ydata() == pytest.approx(forecast["load"].to_numpy())
    edges = np.unique(band.get_paths()[0].vertices[:, 1])
    assert edges == pytest.approx(np.unique(forecast[["load_lower", "load_upper"]]))
    assert figure._repr_png_().startswith(b"\x89PNG")
    (axes,) = run.plot(data, panels=1).axes
    assert [band.get_label() for band in axes.collections] == ["90% band", "50% band"]


def test_a_notebook_gets_the_verdict_with_names_as_text(run):
    shown = run._repr_html_()
    assert "This model beats" in shown
    assert "&lt;img src=x&gt;" in shown
    assert "Run &lt;b&gt;" in shown
    assert "<img" not in shown


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_plot_replaces_only_a_plot(run, data, tmp_path, monkeypatch, capsys, suffix):
    monkeypatch.chdir(tmp_path)
    data.to_csv("data.csv", index=False)
    command, mine = ["predict", str(run.folder), "data.csv", "--plot"], tmp_path / f"mine.{suffix}"
    assert [main([*command, f"next.{suffix}"]) for _ in range(2)] == [0, 0]
    mine.write_text("my thesis")
    refusals = {mine.name: "did not write it", "data.csv": "is the data itself", "a.txt": "End it in .png"}
    for name, message in refusals.items():
        assert main([*command, name, "--out", "table.csv"]) == 2
        assert message in capsys.readouterr().err
    assert mine.read_text() == "my thesis"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.csv", mine.name, f"next.{suffix}"]


def test_forecast_draws_bands_that_its_table_was_not_asked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    waves()[["time", "load"]].to_csv("data.csv", index=False)
    assert main(["forecast", "data.csv", "--out", "next.csv", "--plot", "next.svg", *flags(**QUICK)]) == 0
    assert list(pd.read_csv("next.csv")) == ["time", "load"]
    assert "90% band" in (tmp_path / "next.svg").read_text()
