"""Real delays, in one rank of real jobs."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from instep._report import diagnose_ranks
from tests.launch.processes import INSTEP, Job

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


@pytest.mark.parametrize(("rank", "phase"), [(0, "read"), (1, "startup")])
def test_in_a_script(tmp_path, rank, phase):
    job = [sys.executable, HERE / "delayed_job.py", rank, phase, tmp_path / "accounts.json"]
    Job([*INSTEP, "run", "-n", 2, "--", *job], tmp_path).finish()
    diagnosis = diagnose_ranks(json.loads((tmp_path / "accounts.json").read_text()))
    assert diagnosis["straggler"] == {"rank": rank, "phase": phase}, diagnosis


@pytest.mark.parametrize(("phase", "words"), [("compute", "compute"), ("startup", "start-up")])
def test_in_training(tmp_path, instep_command, phase, words):
    np.save(tmp_path / "waves.npy", np.sin(np.arange(600)[:, None] / [5, 9]))
    flags = ["--model", "slow_model:make", "--ranks", 2, "--epochs", 2, "--batch-size", 100]
    environment = os.environ | {"SLOW_PHASE": phase, "PYTHONPATH": str(HERE)}
    done = instep_command("train", tmp_path / "waves.npy", *flags, "--out", tmp_path / "run", env=environment)
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["diagnosis"]["straggler"] == {"rank": 1, "phase": phase}, result["ranks"]
    assert f"is a straggler in {words}" in done.stdout + done.stderr
    assert f"is a straggler in {words}" in (tmp_path / "run/report.html").read_text()
