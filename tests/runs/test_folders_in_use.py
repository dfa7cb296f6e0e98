"""Every command that writes a folder, given one that holds a user's file under each name that it uses."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from instep import InputError
from instep._cli.main import main
from instep._runs import claim, is_own, new_folder
from instep._training.checkpoints import Checkpoints

DATA = str(Path(__file__).parents[1] / "release/stored/0.1.0/data.csv")
MODEL = ["--model", "linear", "--lookback", "4", "--horizon", "2"]
SMALL = {"dataset.num_files_train": 2, "dataset.num_samples_per_file": 4, "dataset.record_length": 4096}
SMALL |= {
    "reader.batch_size": 2,
    "train.epochs": 1,
    "train.computation_time": 0.001,
    "dataset.data_folder": "d",
}
WORKLOAD = ["-w", "resnet50", "-g", "h100", "--category", "open"]
WORKLOAD += [f"--param={name}={value}" for name, value in SMALL.items()]
JOB = [sys.executable, "-c", "import instep; instep.init(); print('hello')"]
COMMANDS = {
    "train": ["train", DATA, *MODEL, "--profile", "--out", "p"],
    "run": ["run", "--profile", "--out", "p", "--", *JOB],
    "sweep": ["sweep", DATA, *MODEL, "--slurm", "--out", "p"],
    "storage": ["storage", "run", *WORKLOAD, "-n", "1", "--profile", "-r", "p"],
}
BY_ALL = ["report.html", "failure.json", "trace.json", "logs", "logs/rank-0.log", ".instep"]
TENSORS = [f"{name}.safetensors" for name in ("weights", "intervals", "samples", "checkpoint/step-000000001")]
WRITTEN = {
    "train": [*BY_ALL, *TENSORS, "result.json", "forecasts.json", "checkpoint"],
    "run": BY_ALL,
    "sweep": [*BY_ALL, "sweep.json", "sweep.csv", "sweep.sbatch", "submit.sh", "runs/a/notes.txt"],
    "storage": [*BY_ALL, "summary.json"],
}
BYSTANDERS = [".lock", ".scratch/notes.txt", ".0123456789abcdef.scratch/notes.txt"]
BYSTANDERS += ["traces/rank-0.json", "traces/old.json", "logs/mine.log", "logs/failure-1.json", "notes.txt"]
MINE = '{"format": 1, "whose": "mine"}'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path("p")


def put(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(MINE)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_users_file_under_a_name_that_the_job_writes_is_refused_untouched(command, folder, capsys):
    for name in WRITTEN[command]:
        put(folder, [name])
        before = contents(folder)
        assert main(COMMANDS[command]) == 2, name
        assert re.search("did not write it|already holds a run|and no sweep", capsys.readouterr().err)
        assert contents(folder) == before, name
        shutil.rmtree(folder)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_job_works_beside_other_files_and_knows_its_own(command, folder):
    names = BYSTANDERS[:3] if command == "sweep" else BYSTANDERS
    put(folder, names)
    if command == "storage":
        assert main(["storage", "datagen", *WORKLOAD, "-n", "1"]) == 0
    before = contents(folder)
    assert main(COMMANDS[command]) == 0
    assert before.items() <= contents(folder).items()
    written = [path for path in folder.iterdir() if path not in before and path.name not in ("logs", "runs")]
    assert written and [path for path in written if path.is_file() and not is_own(path)] == []
    assert not [path for path in written if path.name.startswith(".")]

    before = contents(folder)
    for other in [other for other in COMMANDS if other != command or other in ("run", "storage")]:
        assert main(COMMANDS[other]) == 2, other
    assert contents(folder) == before


@pytest.mark.parametrize("command", COMMANDS)
def test_a_second_job_is_told_who_holds_the_folder(command, folder, capsys):
    with claim(folder, writes=[]):
        assert main(COMMANDS[command]) == 2
    assert f"another job (pid {os.getpid()} on " in capsys.readouterr().err


def test_a_file_put_in_place_of_insteps_own_is_kept(folder):
    assert main(COMMANDS["sweep"]) == 0
    for name in ("report.html", "sweep.csv", "submit.sh"):
        put(folder, [name])
        assert main(COMMANDS["sweep"]) == 2
        assert (folder / name).read_text() == MINE
        (folder / name).unlink()
    assert main(COMMANDS["sweep"]) == 0


def test_a_users_copies_of_checkpoints_outlive_newer_ones(folder):
    copies = ["step-000000001-best.safetensors", "step-1.safetensors", "step-best.safetensors"]
    put(folder, copies)
    for step in range(2, 6):
        Checkpoints(folder).save(step, b"weights")
    assert {path.name for path in folder.iterdir()} == {
        *copies,
        *(f"step-00000000{n}.safetensors" for n in (4, 5)),
    }


def test_a_link_is_the_users_whatever_it_points_to(folder):
    folder.mkdir()
    (folder / "report.html").symlink_to("nowhere")
    with pytest.raises(InputError, match="did not write it"), claim(folder, writes=["report.html"]):
        pass


def test_what_a_killed_job_left_is_removed_and_its_logs_are_known(folder):
    script = """import os, instep._runs
with instep._runs.claim("p", ["logs"]) as held:
    (held.scratch / "table").write_text("large")
    (held.path / "logs").mkdir()
    (held.path / "logs/rank-0.log").write_text("began")
    os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    for _ in range(2):
        with claim(folder, writes=["logs"]) as held:
            assert [path.name for path in folder.glob(".*.scratch")] == [held.scratch.name]
    assert not held.scratch.exists()


def test_a_rank_may_use_the_folder_of_the_run_that_started_it(folder):
    script = "from instep._runs import *\nwith claim('p', ['logs']) as held: assert held.scratch.is_dir()"
    assert main(["run", "--out", "p", "--", sys.executable, "-c", script]) == 0


def test_new_folders_differ_and_stay_under_their_parent():
    made = {new_folder("runs", "../my.module:make") for _ in range(3)}
    assert len(made) == 3 and made == set(Path("runs").iterdir())
