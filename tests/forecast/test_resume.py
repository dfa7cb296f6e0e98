import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import instep
from instep._forecast.config.settings import Settings
from instep._forecast.fit.folder import claimed, earlier_result
from tests.forecast.signals import SMALL, flags, waves
from tests.launch.processes import eventually

ROOT = Path(__file__).parents[2]
JOB = SMALL | {"model": "tests.forecast.nets:with_a_fault", "exact": True, "epochs": 3}


def weights(folder):
    return (folder / "weights.safetensors").read_bytes()


def losses(folder):
    return [(entry["train_loss"], entry["val_mse"]) for entry in instep.load(folder).result["history"]]


@pytest.fixture(scope="module")
def uninterrupted(waves_csv, tmp_path_factory):
    return instep.train(waves_csv, out=tmp_path_factory.mktemp("runs") / "whole", **JOB).folder


@pytest.fixture
def fault(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT_FILE", str(tmp_path / "fault"))
    return tmp_path / "fault"


@pytest.fixture
def stopped(waves_csv, tmp_path, fault):
    """A run that Ctrl-C stopped in its second epoch."""
    fault.write_text("0 11 SIGINT")
    with pytest.raises(KeyboardInterrupt, match=r"resume=True, threads=1, trust_code=True\)$"):
        instep.train(waves_csv, out=tmp_path / "run", **JOB)
    return tmp_path / "run"


@pytest.mark.slow
def test_killed_on_2_ranks_and_resumed_on_3(waves_csv, uninterrupted, tmp_path, fault):
    fault.write_text("1 13 SIGKILL")
    out = tmp_path / "run"
    with pytest.raises(instep.RankError, match=r"rank 1.*SIGKILL"):
        instep.train(waves_csv, ranks=2, checkpoint_every=5, out=out, **JOB)
    assert json.loads((out / "failure.json").read_text())["ranks"] == [1]
    assert instep.load(out).result["status"] == "failed"
    assert "SIGKILL" in (out / "report.html").read_text()

    result = instep.train(out=out, resume=True, ranks=3).result
    assert sum(rank["windows"] for rank in result["ranks"]) == 2 * 391 - 2 * 50  # from step 10
    assert weights(out) == weights(uninterrupted)
    assert losses(out) == losses(uninterrupted)
    assert not (out / "failure.json").exists()
    assert "of its last launch; 3 epochs in all" in (out / "report.html").read_text()


@pytest.mark.slow
def test_max_restarts_goes_on_by_itself(waves_csv, uninterrupted, tmp_path, fault):
    fault.write_text("0 13 SIGKILL")
    instep.train(waves_csv, ranks=2, max_restarts=1, out=tmp_path / "run", **JOB)
    assert fault.read_text() == "reached"
    assert weights(tmp_path / "run") == weights(uninterrupted)


@pytest.mark.slow
def test_min_ranks_goes_on_without_a_rank(waves_csv, uninterrupted, tmp_path, fault):
    fault.write_text("2 13 SIGKILL")
    run = instep.train(waves_csv, ranks=3, min_ranks=2, out=tmp_path / "run", **JOB)
    assert fault.read_text() == "reached" and len(run.result["ranks"]) == 2
    assert weights(tmp_path / "run") == weights(uninterrupted)


@pytest.mark.slow
def test_sigterm_checkpoints_and_a_second_job_is_kept_out(waves_csv, uninterrupted, tmp_path, fault):
    fault.write_text("0 11 wait")
    out = tmp_path / "run"
    command = [sys.executable, "-m", "instep", "train", waves_csv, *flags(ranks=2, out=out, **JOB)]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as job:
        try:
            while fault.read_text() != "reached":
                assert job.poll() is None, job.stderr.read()
                time.sleep(0.05)
            with pytest.raises(instep.InputError, match=rf"another job \(pid {job.pid} "):
                instep.train(out=out, resume=True, trust_code=True)
            os.kill(job.pid, signal.SIGTERM)
            assert eventually(fault.with_suffix(".stopping").exists)
        finally:
            fault.write_text("go")
        assert "--resume" in job.communicate()[1]
    assert job.returncode == 130
    assert instep.load(out).result["status"] == "interrupted"
    assert max((out / "checkpoint").iterdir()).name == "step-000000012.safetensors"
    instep.train(out=out, resume=True, trust_code=True)
    assert weights(out) == weights(uninterrupted)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(stopped, uninterrupted, caplog):
    newest = max((stopped / "checkpoint").iterdir())
    newest.write_bytes(newest.read_bytes()[:-9])
    instep.train(out=stopped, resume=True)
    assert f"{newest} is damaged" in caplog.text
    assert weights(stopped) == weights(uninterrupted)


def test_other_settings_or_data_are_refused_with_the_difference(stopped, waves_csv):
    before = {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}
    with pytest.raises(instep.InputError, match=r"`lr` was 0.003 and is now 0.1; `seed` was 0 and is now 4"):
        instep.train(waves_csv, out=stopped, resume=True, lr=0.1, seed=4)
    with pytest.raises(instep.InputError, match="it had 600 rows and now has 599"):
        instep.train(waves()[1:], out=stopped, resume=True)
    with pytest.raises(instep.InputError, match="values or the graph differ"):
        instep.train(waves(seed=1), out=stopped, resume=True)
    with pytest.raises(instep.InputError, match=r"no finished model.*resume=True"):
        instep.load(stopped).predict(waves_csv)
    assert {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()} == before


def test_the_data_and_the_run_may_move(stopped, waves_csv, uninterrupted, tmp_path):
    moved = stopped.rename(tmp_path / "moved")
    instep.train(shutil.copy(waves_csv, tmp_path / "copy.csv"), out=moved, resume=True, **JOB)
    assert weights(moved) == weights(uninterrupted)


def test_resume_starts_a_new_run_and_leaves_a_finished_one_alone(waves_csv, tmp_path):
    first, again = (instep.train(waves_csv, out=tmp_path / "run", resume=True, **JOB) for _ in range(2))
    assert first.result["status"] == "done"
    assert again.result == first.result


def test_a_run_that_finished_while_this_job_read_its_data_is_left_alone(stopped):
    settings = Settings(out=str(stopped), resume=True)
    earlier = earlier_result(settings)
    instep.train(out=stopped, resume=True)
    with pytest.raises(instep.InputError, match="another job wrote"), claimed(settings, earlier):
        pass
