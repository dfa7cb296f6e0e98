"""What a sweep does before it trains: the grid, the stored plan, the job array and bad input."""

import csv
import json
import os
import subprocess
import sys

import pytest

from instep._cli.main import main
from instep._sweep.grid import cells_of
from instep._sweep.plan import holding, read_plan
from tests.report.made_up import result, write_run


@pytest.fixture(autouse=True)
def folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.csv").write_text("a\n1\n")


def plan(*flags, out="out", data="data.csv"):
    return main(["sweep", data, "--out", str(out), "--slurm", *flags])


def test_strong_scaling_divides_the_batch_and_weak_multiplies_it():
    cells = cells_of({"batch_size": [64], "ranks": [1, 4, 4]}, ["strong", "weak"], repeats=2)
    chosen = {cell.name: cell.settings({"seed": 7}) for cell in cells}
    assert [(name, each["batch_size"], each["seed"]) for name, each in chosen.items()] == [
        ("lstm-b64-r1", 64, 7),
        ("lstm-b64-r4", 64, 7),
        ("lstm-b64-weak-r1", 64, 7),
        ("lstm-b64-weak-r4", 256, 7),
        ("lstm-b64-r1-2", 64, 8),
        ("lstm-b64-r4-2", 64, 8),
        ("lstm-b64-weak-r1-2", 64, 8),
        ("lstm-b64-weak-r4-2", 256, 8),
    ]


def test_every_cell_has_a_folder_of_its_own():
    axes = {
        "model": ["cnn", "../a:b", "a/b:c", "a.b:c"],
        "framework": ["torch", "tensorflow"],
        "precision": ["fp32", "bf16"],
        "engine": ["fast", "reference"],
        "batch_size": ["auto", 32],
        "ranks": [1, 12],
    }
    names = {cell.name for cell in cells_of(axes, ["strong", "weak"], repeats=2)}
    assert len(names) == 4 * 2**7
    assert not any("/" in name or name.startswith(".") for name in names)


def test_a_sweep_grows_but_keeps_its_settings(tmp_path, capsys):
    (tmp_path / "c.toml").write_text('model = "cnn"\nepochs = 3\nsplit = "8,1,1"')
    assert plan("--config", "c.toml", "--ranks", "2") == 0
    assert plan("--config", "c.toml", "--ranks", "1", "--ranks", "2", "--network", "10Gbit") == 0
    assert plan("--config", "c.toml", "--epochs", "4", "--ranks", "8") == 2
    assert "--epochs was 3 and is now 4" in capsys.readouterr().err
    stored = read_plan(tmp_path / "out")
    assert [cell.name for cell in stored.cells] == ["cnn-r2", "cnn-r1"]
    assert stored.network.bits_per_second == 10e9


def test_lookback_rate_and_options_vary_and_a_lone_value_is_shared(tmp_path):
    def cells():
        stored = read_plan(tmp_path / "out")
        chosen = {cell.name: cell.settings(stored.settings) for cell in stored.cells}
        return {name: (own["lookback"], own["lr"], own["model_options"]) for name, own in chosen.items()}

    first = ["--model=dmd", "--lr=0.01", "--model-option=note=a,b", "--known=price", "--horizon=24h"]
    assert plan(*first, "--lookback=8,2d", "--model-option=delays=2") == 0
    options = {"note": "a,b", "delays": 2}
    assert list(cells().values()) == [(8, 0.01, options), ("2d", 0.01, options)]
    assert plan(*first, "--lookback=8", "--lr=1e-3", "--model-option=delays=2,4") == 0
    assert list(cells().items())[2:] == [
        ("dmd-lookback=8-delays=4-r1", (8, 0.01, options | {"delays": 4})),
        ("dmd-lookback=8-lr=0.001-r1", (8, 0.001, options)),
        ("dmd-lookback=8-lr=0.001-delays=4-r1", (8, 0.001, options | {"delays": 4})),
    ]


def test_runs_are_ranked_by_validation_error_and_not_by_the_test(tmp_path, capsys):
    assert plan("--lr", "0.1,0.2") == 0
    for rate, validation, test in ((0.1, 0.9, 0.1), (0.2, 0.3, 0.5)):
        document = result(mse=test) | {"best_epoch": 2}
        document["history"][1]["val_mse"] = validation
        write_run(tmp_path / f"out/runs/lstm-lr={rate}-r1", document)
    capsys.readouterr()
    assert main(["sweep", "--out", "out", "--collect"]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text().partition("<td")[2]):
        assert text.index("lr=0.2") < text.index("lr=0.1")
    with (tmp_path / "out/sweep.csv").open() as file:
        rows = [(row["lr"], row["val_mse"], row["val_place"]) for row in csv.DictReader(file)]
    assert rows == [("0.1", "0.9", "2"), ("0.2", "0.3", "1")]


def test_the_job_array_survives_any_folder_name(tmp_path):
    """bash runs both scripts, with programs in place of Slurm's that write down their arguments."""
    out = tmp_path / 'it\'s $(touch made) `touch made` %j\n#SBATCH "x"'
    assert plan("--ranks", "1,64", "--model", "lstm,cnn,x;touch made:f", "--threads", "4", out=out) == 0
    write_run(out / "runs/lstm-r1", result())
    assert main(["sweep", "--out", str(out), "--slurm", "--trust-code"]) == 0
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text(
            f"#!{sys.executable} -S\nimport json, os, sys\n"
            "print(json.dumps(sys.argv[1:]), file=open(os.environ['CALLS'], 'a'))\nprint('71;cluster')\n"
        )
        (tmp_path / name).chmod(0o755)
    settings = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CALLS": "calls", "SLURM_ARRAY_TASK_ID": "3"}
    settings["CALLS"] = str(tmp_path / "calls")
    subprocess.run([out / "submit.sh", "--comment=a b"], env=os.environ | settings, check=True)
    subprocess.run([out / "sweep.sbatch"], env=os.environ | settings, check=True)
    small, large, collect, task = map(json.loads, (tmp_path / "calls").read_text().splitlines())
    assert small == ["--parsable", "--comment=a b", "--ntasks=1", "--array=2,4", "../sweep.sbatch"]
    assert large[2:4] == ["--ntasks=64", "--array=1,3,5"]
    assert "--dependency=afterany:71:71" in collect
    assert task[:2] == ["--ntasks=64", "--cpus-per-task=4"]
    assert task[-4:] == [f"--out={out}", "--trust-code", "--cell", "3"]
    assert "#SBATCH --array=1-5\n" in (out / "sweep.sbatch").read_text()
    subprocess.run(["sh", "-c", collect[-1].removeprefix("--wrap=")], cwd=out / "logs", check=True)
    assert (out / "sweep.csv").read_text().count("pending") == 5
    assert not list(tmp_path.rglob("made"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "absent.csv does not exist"),
        (["http://127.0.0.1/a.csv?signature=abc"], "the secret part of http://127.0.0.1/a.csv?***"),
        (["data.csv", "--model", "lstm,lsmt"], "'lsmt'. Choose from"),
        (["data.csv", "--ranks", "1,0"], "--ranks is 0"),
        (["data.csv", "--ranks", "1.5"], "whole number"),
        (["data.csv", "--ranks", ","], "--ranks is empty"),
        (["data.csv", "--lr", "0.1,fast"], "a number above 0"),
        (["data.csv", "--lookback", "8,0"], "1 or more"),
        (["data.csv", "--epochs", "1,2"], "whole number"),
        (["data.csv", "--scaling", "sideways"], "strong, weak"),
        (["data.csv", "--repeats", "0"], "1 or more"),
        (["data.csv", "--repeats", "1000000000"], "the limit is 1,000"),
        (["data.csv", "--network", "fast"], "such as 100Gbit,10us"),
        (["--ranks", "2"], "no data was named"),
        ([], "holds no sweep"),
    ],
)
def test_bad_input_makes_no_folder(tmp_path, capsys, arguments, message):
    assert main(["sweep", *arguments, "--out", "out"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_data_may_be_a_url(tmp_path, monkeypatch):
    monkeypatch.setenv("INSTEP_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data.csv").write_text("a\n" + "".join(f"{row % 7}\n" for row in range(300)))
    assert (
        plan("--model", "linear", "--horizon", "2", "--lookback", "8", data=(tmp_path / "data.csv").as_uri())
        == 0
    )
    assert main(["sweep", "--out", "out", "--cell", "0"]) == 0
    assert json.loads((tmp_path / "out/runs/linear-r1/result.json").read_text())["data"]["rows"] == 300


def test_a_folder_in_use_is_left_alone(tmp_path, capsys):
    write_run(tmp_path / "run", result())
    assert plan(out="run") == 2
    assert "holds result.json and no sweep" in capsys.readouterr().err
    assert os.listdir(tmp_path / "run") == ["result.json"]  # noqa: PTH208
    assert plan(out="data.csv") == 2
    with holding(tmp_path / "out"):
        assert plan() == 2
    assert "another job (pid " in capsys.readouterr().err


def test_a_stored_sweep_imports_its_module_only_when_trusted(tmp_path, monkeypatch, capsys):
    (tmp_path / "theirs.py").write_text("open('imported', 'w').close()\n")
    assert plan("--model", "theirs.py:build") == 0
    for words in ([], ["--cell", "0"], ["--slurm"], ["data.csv", "--model", "cnn"]):
        assert main(["sweep", *words, "--out", "out"]) == 2
        assert "imports 'theirs.py'" in (said := capsys.readouterr().err) and "--trust-code" in said
    assert main(["sweep", "--out", "out", "--collect"]) == 0
    assert main(["sweep", "--out", "out", "--slurm", "--trust-code"]) == 0
    monkeypatch.chdir("out")  # The same name, and another folder's file.
    assert plan("--model", "theirs.py:build", out=".", data="../data.csv") == 2
    assert not (tmp_path / "imported").exists()
