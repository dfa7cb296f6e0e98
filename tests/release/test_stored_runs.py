"""What a release stored opens whole in every later one. Never renew a folder of `stored`; add one."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import instep
from instep._cli.main import main


@pytest.fixture(params=sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize("model", ["lstm", "cnn", "stgcn", "linear", "dmd"])
def test_a_stored_run_forecasts_and_scores_as_it_did(stored, model):
    run = instep.load(stored / model)
    forecast = run.predict(stored / "data.csv", interval=0.9).drop(columns="time")
    expected = pd.read_csv(stored / model / "expected.csv").drop(columns="time")
    pd.testing.assert_frame_equal(forecast, expected, rtol=1e-5, atol=1e-5)
    scores = run.evaluate(stored / "data.csv")
    assert scores["windows"] == run.result["test"]["windows"]
    assert scores["mse"] == pytest.approx(run.result["test"]["mse"], rel=1e-4)
    assert main(["report", str(stored / model), "--out", str(stored / "page.html")]) == 0
    assert "frequency" in (stored / "page.html").read_text()


def test_a_stored_checkpoint_resumes_to_the_stored_weights(stored):
    instep.train(stored / "data.csv", graph=stored / "graph.csv", out=stored / "stopped", resume=True)
    assert instep.load(stored / "stopped").result["ranks"][0]["windows"] < 100  # it did not start again
    resumed, whole = (load_file(stored / name / "weights.safetensors") for name in ("stopped", "cnn"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-4)
