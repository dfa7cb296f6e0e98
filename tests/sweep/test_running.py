"""Sweeps of real training runs."""

import csv
import json
import signal

import numpy as np
import pytest

from tests.launch.cluster import two_hosts
from tests.launch.processes import INSTEP, Job, eventually

pytestmark = pytest.mark.slow

SMALL = ["--lookback=8", "--horizon=2", "--batch-size=64", "--precision=fp64", "--threads=1"]


@pytest.fixture
def data(tmp_path):
    rows = np.arange(600)[:, None]
    np.save(tmp_path / "waves.npy", np.sin(rows / [5, 9]))
    return tmp_path / "waves.npy"


def table(folder):
    with (folder / "sweep.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_failed_cell_does_not_stop_the_sweep_and_only_it_runs_again(data, tmp_path, instep_command):
    out = tmp_path / "out"
    instep_command("sweep", data, *SMALL, "--epochs", 3, "--model", "=1+1:f", "--out", out, "--slurm")
    more = ["--ranks", "1,2", "--trust-code"]
    done = instep_command("sweep", data, *SMALL, "--epochs", 3, *more, "--out", out, expect=2)
    assert "2 done, 1 failed" in done.stderr
    failed, one, two = table(out)
    assert (failed["status"], failed["model"]) == ("failed", "'=1+1:f")
    assert "=1+1" in failed["error"]
    assert [(row["status"], row["ranks"]) for row in (one, two)] == [("done", "1"), ("done", "2")]
    assert float(one["test_mse"]) == pytest.approx(float(two["test_mse"]), rel=1e-8)
    results = [out / "runs" / row["name"] / "result.json" for row in (one, two)]
    first, second = (json.loads(path.read_text())["speed"]["windows_per_second"] for path in results)
    assert float(two["efficiency"]) == pytest.approx(second / first / 2)

    def page_if_ranks_waited(seconds):
        for path in results:
            result = json.loads(path.read_text())
            result["ranks"] = [rank | {"seconds_without_core": seconds} for rank in result["ranks"]]
            result["system"]["cores"] = 2
            path.write_text(json.dumps(result))
        instep_command("sweep", "--out", out, "--collect", expect=2)
        return (out / "report.html").read_text()

    page = page_if_ranks_waited(1e3)
    assert "2 runs lacked cores" in page
    assert "This is a projection" not in page
    assert [row["crowded"] for row in table(out)] == ["", "True", "True"]
    page = page_if_ranks_waited(0)
    for expected in ("1 run failed", "This is a projection", ">1,024<", "Efficiency"):
        assert expected in page

    written = [path.stat().st_mtime_ns for path in results]
    again = instep_command("sweep", "--out", out, "--trust-code", expect=2)
    assert "2 of 3 runs are done already" in again.stderr
    assert "[1/3]" in again.stderr
    assert [path.stat().st_mtime_ns for path in results] == written


def test_an_emulated_precision_is_marked_wherever_its_speed_is_shown(data, tmp_path, instep_command):
    out, flags = tmp_path / "out", [flag for flag in SMALL if "precision" not in flag]
    done = instep_command(
        "sweep", data, *flags, "--model=cnn", "--epochs=1", "--precision=fp32,fp16", "--out", out
    )
    rows = {row["precision"]: row for row in table(out)}
    assert (rows["fp32"]["arithmetic"], rows["fp16"]["arithmetic"]) == ("", "emulated")
    assert done.stdout.count("  emulated") == 1
    assert "The precision was emulated" in (out / "report.html").read_text()
    assert "fp16 (emulated)" in (out / "runs" / rows["fp16"]["name"] / "report.html").read_text()


def test_an_interrupted_cell_goes_on_from_its_checkpoint(data, tmp_path):
    out, fault = tmp_path / "out", tmp_path / "fault"
    fault.write_text("0 10 wait")
    words = ["sweep", data, *SMALL, "--model=tests.forecast.nets:with_a_fault", "--epochs=4", "--out", out]
    sweep = Job([*INSTEP, *words], tmp_path, FAULT_FILE=str(fault))
    try:
        assert eventually(lambda: fault.read_text() == "reached"), sweep.stderr
        sweep.process.send_signal(signal.SIGTERM)
        assert eventually(fault.with_suffix(".stopping").exists), sweep.stderr
    finally:
        fault.write_text("go")
        sweep.finish(130)
    assert [row["status"] for row in table(out)] == ["interrupted"]
    Job([*INSTEP, *words], tmp_path).finish()
    (row,) = table(out)
    result = json.loads((out / "runs" / row["name"] / "result.json").read_text())
    assert (row["status"], len(result["history"])) == ("done", 4)
    assert result["ranks"][0]["windows"] < 4 * result["data"]["windows"]["train"]


def test_a_killed_sweep_leaves_no_process(data, tmp_path):
    sweep = Job([*INSTEP, "sweep", data, *SMALL, "--epochs=100000", "--out=out"], tmp_path)
    assert eventually(lambda: any(tmp_path.glob("out/runs/*/checkpoint/*")))
    sweep.process.kill()
    sweep.finish(-signal.SIGKILL)


def test_the_job_array_runs_under_slurm(data, tmp_path, tmp_path_factory, instep_command):
    out = tmp_path / "my sweep"
    instep_command("sweep", data, *SMALL, "--epochs", 2, "--ranks", "1,2", "--out", out, "--slurm")
    with two_hosts(tmp_path_factory.mktemp("net")) as cluster:
        slurm = ["env", f"SLURM_CONF={cluster.start_slurm()}"]
        cluster.run("alpha", *slurm, out / "submit.sh", "--time=5")
        assert eventually(lambda: not cluster.run("alpha", *slurm, "squeue", "--noheader"), 180)
    logs = [path.read_text() for path in out.glob("logs/*")]
    one, two = table(out)
    assert [(row["status"], row["ranks"]) for row in (one, two)] == [("done", "1"), ("done", "2")], logs
    assert float(one["test_mse"]) == pytest.approx(float(two["test_mse"]), rel=1e-8)
    assert len(json.loads((out / "runs" / two["name"] / "result.json").read_text())["ranks"]) == 2
