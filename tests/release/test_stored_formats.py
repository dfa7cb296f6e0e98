"""What a release stored opens whole in every later one. Never renew a sample in `stored`; add one."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import instep
from instep._cli.main import main
from instep._runs import is_own
from tests.release.store import FILE_FORMATS, STORED

WORKLOAD = ["-w", "storage/workload.toml", "-g", "h100", "-c", "open", "-n", "1"]
WORKLOAD += ["-p", "dataset.data_folder=storage/data"]


def read(path):
    return json.loads(Path(path).read_text())


def assert_forecasts_as(run, data, expected):
    forecast = run.predict(data, interval=0.9)
    expected = pd.read_csv(expected, parse_dates=["time"])
    assert list(forecast["time"]) == list(expected["time"])
    pd.testing.assert_frame_equal(
        forecast.drop(columns="time"), expected.drop(columns="time"), rtol=1e-5, atol=1e-5, check_like=True
    )


@pytest.mark.parametrize("name", ["lstm", "cnn", "stgcn", "linear", "dmd", "auto", "own", "shops"])
def test_a_run_forecasts_and_scores_as_it_did(stored, name, monkeypatch):
    monkeypatch.delitem(sys.modules, "stored_models", raising=False)
    before = read(f"{name}/result.json")
    run, [data] = instep.load(name, trust_code=name == "own"), before["config"]["data"]
    assert_forecasts_as(run, data, f"{name}/expected.csv")
    scores = run.evaluate(data)
    assert scores["windows"] == run.result["test"]["windows"] == before["test"]["windows"]
    assert run.result["test"]["mse"] == before["test"]["mse"]
    assert scores["mse"] == pytest.approx(before["test"]["mse"], rel=1e-4)
    assert main(["report", name, "--out", "page.html"]) == 0
    assert before["data"]["columns"][1] in Path("page.html").read_text()
    assert main(["train", "--out", name, "--resume"]) == 0
    assert read(f"{name}/result.json") == before


def test_a_checkpoint_resumes_to_the_stored_weights(stored):
    run = instep.train(out="stopped", resume=True)
    assert run.result["ranks"][0]["windows"] < 100  # it did not start again
    resumed, whole = (load_file(f"{name}/weights.safetensors") for name in ("stopped", "cnn"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-4)


def test_a_stopped_choice_among_models_ends_as_the_whole_one_did(stored):
    run = instep.train(out="auto-stopped", resume=True)
    forecast = run.predict("data.csv").drop(columns="time")  # its bands are calibrated only now
    np.testing.assert_allclose(
        forecast, pd.read_csv("auto/expected.csv")[forecast.columns], rtol=1e-5, atol=1e-5
    )
    whole = read("auto/result.json")["candidates"]
    errors = [[each["val_mse"] for each in tried] for tried in (run.result["candidates"], whole)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-3)


def test_a_failure_and_a_trace_are_reported(stored):
    assert main(["report", "failed"]) == 0
    assert "rank 1 exited while rank 0 waits" in Path("failed/report.html").read_text()
    Path("profiled/report.html").rename("before.html")
    assert main(["report", "profiled", "--out", "before.html"]) == 0
    assert "rank 1" in Path("before.html").read_text()


def test_an_exported_file_and_a_new_export_of_its_run_are_used_alike(stored):
    import onnxruntime

    assert main(["export", "linear", "--out", "today.onnx"]) == 0
    sessions = [onnxruntime.InferenceSession(name) for name in ("linear.onnx", "today.onnx")]
    before, now = (json.loads(each.get_modelmeta().custom_metadata_map["instep"]) for each in sessions)
    assert all(now[key] == value for key, value in before.items() if key != "format")
    windows = pd.read_csv("data.csv")[before["columns"]].to_numpy(before["io"])[None, -before["lookback"] :]
    expected = pd.read_csv("linear/expected.csv")[before["columns"]].to_numpy()[None]
    for session in sessions:
        [forecast] = session.run(None, {"windows": windows})
        np.testing.assert_allclose(forecast, expected, rtol=1e-4, atol=1e-4)


def test_an_entry_of_the_cache_gives_what_its_file_gives(stored, monkeypatch):
    monkeypatch.setenv("INSTEP_CACHE", str(stored / "now"))
    job = {"model": "linear", "lookback": 6, "horizon": 2, "threads": 1, "cache": "always"}
    fresh = instep.train("shops.csv", out="fresh", **job)
    [entry] = [path.parent for path in Path("now").rglob("dataset.json")]
    shutil.rmtree(entry)
    Path("cache").rename(entry)
    cached = instep.train("shops.csv", out="cached", **job)
    assert cached.result["test"] == fresh.result["test"]
    pd.testing.assert_frame_equal(cached.predict("shops.csv"), fresh.predict("shops.csv"))


@pytest.mark.parametrize(("batch_size", "order"), [(4, list), (7, sorted)])
def test_a_loader_goes_on_from_its_state(stored, batch_size, order):
    from instep.loader import Loader

    loader = Loader("loader/rows.parquet", batch_size=batch_size, shuffle=True, seed=3, framework="numpy")
    loader.load_state_dict(read("loader/state.json"))
    epochs = [[row for inputs, _ in loader for row in inputs["row"].tolist()] for _ in range(2)]
    assert list(map(order, epochs)) == list(map(order, read("loader/expected.json")))


@pytest.mark.slow
def test_a_sweep_keeps_its_finished_run_and_does_the_rest(stored):
    before = pd.read_csv("sweep/sweep.csv")
    assert main(["sweep", "--out", "sweep"]) == 0
    after = pd.read_csv("sweep/sweep.csv")
    assert list(before["status"]) == ["done", "pending"] and list(after["status"]) == ["done", "done"]
    kept = ["name", "model", "ranks", "test_mse", "windows_per_second"]
    pd.testing.assert_frame_equal(after[kept][:1], before[kept][:1])
    today = instep.train("data.csv", model="dmd", lookback=6, horizon=2, out="today")
    assert after["test_mse"][1] == pytest.approx(today.result["test"]["mse"], rel=1e-4)
    again = ["data.csv", "--model", "linear,dmd", "--lookback", "6", "--horizon", "2", "--threads", "1"]
    assert main(["sweep", *again, "--out", "sweep"]) == 0
    assert len(pd.read_csv("sweep/sweep.csv")) == 2


def test_storage_results_give_the_same_report(stored):
    before = read("storage/results/mlperf_storage_report.json")
    assert main(["storage", "reportgen", "-r", "storage/results"]) == 2  # A result takes five runs.
    after = read("storage/results/mlperf_storage_report.json")
    assert before["overall"].items() <= after["overall"].items()
    assert (after["runs"], after["problems"]) == (before["runs"], before["problems"])


@pytest.mark.parametrize("name", FILE_FORMATS)
def test_a_generated_data_set_is_kept_and_read(stored, name, capsys):
    assert main(["storage", "datagen", *WORKLOAD, f"dataset.format={name}"]) == 0
    assert "Wrote 0 files" in capsys.readouterr().out
    assert main(["storage", "run", *WORKLOAD, f"dataset.format={name}", "-r", "storage/results/run2"]) == 0
    before, now = (read(f"storage/results/{run}/summary.json") for run in ("run1", "run2"))
    assert now["samples_read"] == before["samples_read"] == [4]
    if name == before["parameters"]["dataset.format"]:  # so that earlier runs count towards a report
        main(["storage", "reportgen", "-r", "storage/results"])
        assert "there are 2" in capsys.readouterr().err


@pytest.mark.slow
def test_spark_models_transform_as_they_did_and_estimators_load(stored, tmp_path):
    from instep.spark import KerasEstimator, KerasModel, TorchEstimator, TorchModel
    from tests.spark.sessions import session

    expected = read("spark/expected.json")
    kinds = {"torch": (TorchEstimator, TorchModel), "keras": (KerasEstimator, KerasModel)}
    with session("local[1]", tmp_path / "spark") as spark:
        frame = spark.createDataFrame(map(tuple, expected["rows"]), ["x", "y"])
        for name, (estimator, model) in kinds.items():
            loaded = model.load(str(stored / f"spark/{name}-model"))
            assert loaded.getHistory() == expected[name]["history"]
            outputs = [row.y__output for row in loaded.transform(frame).collect()]
            assert outputs == pytest.approx(expected[name]["outputs"], abs=1e-5)
            unfitted = estimator.load(str(stored / f"spark/{name}-estimator"))
            assert unfitted.getGlobalBatchSize() == 4 and unfitted.getFeatureCols() == ["x"]


def test_every_result_file_is_known_for_insteps_own():
    """Or a job would refuse the folder that an earlier release wrote."""
    results = [path for path in STORED.glob("*/**/*") if path.suffix in (".json", ".html", ".safetensors")]
    others = {"cache", "loader", "spark"}
    results = [
        path
        for path in [*results, *STORED.rglob("sweep.csv")]
        if not others & set(path.relative_to(STORED).parts)
    ]
    assert len(results) > 50 and [path for path in results if not is_own(path)] == []


def test_no_sample_names_the_machine_that_wrote_it():
    files = [path for path in STORED.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert [
        path for path in files if re.search(rb"/(home|root|tmp|usr|Users|work)/", path.read_bytes())
    ] == []
