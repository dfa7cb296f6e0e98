"""The commands as a user types them, on real data."""

import json
import math
import subprocess
import sys

import pandas as pd
import pytest

import instep
from instep._cli.main import main
from tests.forecast.signals import SMALL, flags, waves


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


@pytest.mark.slow
def test_the_lstm_halves_persistence_on_real_grid_data(instep_command, real_data, tmp_path):
    done = instep_command(
        "train",
        real_data / "grid/scenarios",
        "--model",
        "lstm",
        "--split",
        "8,1,1",
        "--ranks",
        2,
        cwd=tmp_path,
    )
    (folder,) = (tmp_path / "runs").iterdir()
    result = result_of(folder)
    assert result["data"]["windows"] == {"train": 1688, "val": 211, "test": 211}
    assert result["test"]["baselines"]["persistence"]["mse"] == pytest.approx(0.03849, abs=5e-6)
    assert result["test"]["mse"] < 0.03849 / 2
    assert done.stderr.count("epoch 1/20:") == 1
    assert f"runs/{folder.name}/report.html" in done.stdout
    assert {path.name for path in (folder / "logs").iterdir()} == {"rank-0.log", "rank-1.log"}


def test_linear_reaches_the_published_error_on_etth1(real_data, tmp_path):
    window = {"lookback": 336, "horizon": 96, "split": "8640,2880,2880"}
    test = instep.train(real_data / "ett/ETTh1.csv", model="linear", out=tmp_path / "a", **window).result[
        "test"
    ]
    assert test["windows"] == 2785
    assert test["baselines"]["persistence"]["mse"] == pytest.approx(1.29437, abs=5e-6)
    assert test["mse"] <= 0.372


@pytest.mark.slow
def test_evaluate_predict_and_export(waves_run, waves_csv, tmp_path, capsys):
    run = str(waves_run.folder)
    assert main(["evaluate", run, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["mse"] == pytest.approx(waves_run.result["test"]["mse"], rel=1e-5)
    assert scores["runtimes"].keys() == {"torch", "onnx"}

    expected = waves_run.predict(waves_csv, interval=0.9)
    for name, read in {"a.csv": pd.read_csv, "a.parquet": pd.read_parquet}.items():
        assert main(["predict", run, str(waves_csv), "--out", str(tmp_path / name), "--interval", "0.9"]) == 0
        pd.testing.assert_frame_equal(
            read(tmp_path / name).drop(columns="time"), expected.drop(columns="time")
        )

    import onnxruntime

    assert main(["export", run, "--out", str(tmp_path / "a.onnx")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    window = waves().drop(columns="time")[-24:].to_numpy("float32")
    (forecast,) = session.run(None, {session.get_inputs()[0].name: window[None]})
    assert forecast[0, :, 0] == pytest.approx(expected["load"], abs=1)


@pytest.mark.slow
def test_a_proxytsprd_command_line_works(instep_command, real_data, tmp_path):
    command = [
        "train",
        real_data / "grid/scenarios",
        "--config_file",
        real_data / "proxytsprd/gridcnnpt_theta.json",
    ]
    theirs = "--platform cpu --machine_name theta --n_cpus 1 --dtype fp32 --mgpu_strategy DDP --profiling 0"
    instep_command(*command, *f"{theirs} --n_units 2 --n_epochs 2 --batch_size 100".split(), cwd=tmp_path)
    (folder,) = (tmp_path / "output/ProxyTSPRD_IPDPS").iterdir()
    result = result_of(folder)
    assert (result["config"]["batch_size"], result["model"]["parameters"]) == (200, 1_153_264)
    assert result["data"]["windows"] == {"train": 9 * 208, "val": 0, "test": 208}
    assert result["scaling"]["mean"] == [60] * 68 + [1] * 68
    assert result["scaling"]["scale"] == pytest.approx([1 / (2 * math.pi)] * 68 + [0.1] * 68)
    inferred = instep_command(*command, *theirs.split(), "--run_type", "infer", "--json", cwd=tmp_path)
    assert json.loads(inferred.stdout)["mse"] == pytest.approx(result["test"]["mse"], rel=1e-4)


@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        (None, [], "data.csv"),
        (waves(20), [], "shorter than one window"),
        (pd.DataFrame({"name": ["a", "b"] * 99}), [], "numeric"),
        (waves(), ["--epochs", "many"], "whole number"),
        (waves(), ["--model", "stgcn"], "needs a graph"),
        (
            waves(),
            ["--model", "dmd", "--model-option", "delay=3"],
            "no option 'delay'. Did you mean 'delays'",
        ),
        (waves(), ["--model", "absent:build"], "absent"),
        (waves(), ["--resume", "--out", ""], "path"),
    ],
)
def test_bad_input_exits_2_and_leaves_the_folder_free(tmp_path, capsys, content, words, message):
    data, out = tmp_path / "data.csv", tmp_path / "run"
    if content is not None:
        content.to_csv(data, index=False)
    assert main(["train", str(data), *flags(out=out, **SMALL), *words]) == 2
    assert message in capsys.readouterr().err
    assert instep.train(waves(), out=out, **SMALL | {"model": "linear"}).result["status"] == "done"


def test_nothing_is_overwritten(waves_run, waves_csv, capsys):
    files = [waves_csv, *(path for path in waves_run.folder.rglob("*") if path.is_file())]
    before = [path.read_bytes() for path in files]
    assert main(["train", str(waves_csv), "--out", str(waves_run.folder)]) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert main(["predict", str(waves_run.folder), str(waves_csv), "--out", str(waves_csv)]) == 2
    for data in (waves_csv.parent, waves_csv.with_name("*.csv")):
        assert main(["predict", str(waves_run.folder), str(data), "--out", str(waves_csv)]) == 2
    for file in (waves_csv, waves_run.folder / "weights.safetensors"):
        assert main(["export", str(waves_run.folder), "--out", str(file)]) == 2
    assert [path.read_bytes() for path in files] == before


def test_help_for_every_command_loads_nothing_heavy():
    script = (
        "import sys, instep; from instep._cli.main import build_parser; build_parser().format_help();"
        "print(sorted({'numpy', 'torch', 'pyarrow', 'pandas'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_flags_win_over_a_config_file(waves_csv, tmp_path):
    (tmp_path / "job.toml").write_text("exact = true\nbatch-size = 8\nlookback = 9\nepochs = 1")
    words = ["--no-exact", "--rank-batch-size=70", "--stall-timeout=inf", f"--out={tmp_path}/run"]
    assert main(["train", str(waves_csv), f"--config={tmp_path}/job.toml", *words]) == 0
    config = result_of(tmp_path / "run")["config"]
    assert (config["exact"], config["batch_size"], config["lookback"]) == (False, 70, 9)


def test_run_type_infer_takes_the_newest_run_of_the_model_named(waves_csv, tmp_path, capsys):
    runs = [
        instep.train(waves_csv, runs_folder=tmp_path, **SMALL | {"model": model})
        for model in ("dmd", "linear")
    ]
    assert main(["train", "--model=dmd", f"--runs-folder={tmp_path}", "--run_type=infer", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mse"] == pytest.approx(runs[0].result["test"]["mse"])
