import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from instep import InputError, RankError
from instep._storage.cluster import Cluster
from instep._storage.emulation.shards import ShardBytes, ShardFolder
from instep._storage.run import RunOptions, run
from instep._storage.stores.local import LocalStore
from instep._storage.stores.reader import Reader
from instep._storage.workloads.configure import configure
from tests.storage import small

PUBLISHED_KEYS = {
    "num_accelerators",
    "num_hosts",
    "num_files_train",
    "num_samples_per_file",
    "epochs",
    "potential_caching",
}
PUBLISHED_METRIC = {
    *(
        f"train_au_{name}"
        for name in ("percentage", "mean_percentage", "stdev_percentage", "meet_expectation")
    ),
    *(f"train_throughput_{name}samples_per_second" for name in ("", "mean_", "stdev_")),
    *(f"train_io_{name}_MB_per_second" for name in ("mean", "stdev")),
}


@pytest.fixture
def benchmark(tmp_path):
    """Generate a small workload and run it."""

    def start(ranks, name="cosmoflow", store=None, options=None, **changes):
        workload = small.workload(tmp_path / "data", name, **changes)
        small.generate(workload)
        return run(workload, ranks, RunOptions(tmp_path / "out", **options or {}), store)

    return start


@pytest.mark.slow
def test_100_files_on_8_accelerators_from_an_mlperf_command_line(tmp_path, instep_command):
    small.generate(small.workload(tmp_path / "data", num_files_train=100))
    line = (
        "storage run --hosts localhost --workload cosmoflow --accelerator-type h100 --num-accelerators 8 "
        "--results-dir out --param dataset.num_files_train=100 --param dataset.data_folder=data"
    )
    done = instep_command(*line.split(), cwd=tmp_path)
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert set(summary) >= PUBLISHED_KEYS and set(summary["metric"]) >= PUBLISHED_METRIC
    assert summary["samples_read"] == [100] * 5
    assert [rank["steps"] for rank in summary["ranks"]] == [[13] * 5] * 8
    assert all(0 < au <= 100 for au in summary["metric"]["train_au_percentage"])
    assert summary["io"]["bytes_read"] == [sum(p.stat().st_size for p in tmp_path.glob("data/train/*"))] * 5
    assert summary["potential_caching"] == [1] and "fits in memory" in done.stderr
    assert "not an official MLPerf result" in done.stdout
    assert "Accelerator utilisation of each rank" in (tmp_path / "out/report.html").read_text()

    # The files are smaller than cosmoflow's, and MB/s must not pretend otherwise.
    metric = summary["metric"]
    each = metric["train_io_mean_MB_per_second"] * 2**20 / metric["train_throughput_mean_samples_per_second"]
    assert each == pytest.approx(10_000, rel=0.05) and not summary["comparable"]

    assert "already holds a run" in instep_command(*line.split(), cwd=tmp_path, expect=2).stderr
    assert json.loads((tmp_path / "out/summary.json").read_text()) == summary


@pytest.mark.slow
def test_cosmoflow_6000_files_on_8_accelerators(benchmark):
    summary = benchmark(8, num_files_train=6000, epochs=1, record_length=1000, computation_time=0.0002)
    assert summary["samples_read"] == [6000]
    assert [rank["steps"] for rank in summary["ranks"]] == [[750]] * 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "files", "per_file", "batch", "steps"),
    [("tfrecord", 5, 37, 4, 16), ("hdf5", 1, 10, 3, 2), ("parquet", 7, 3, 2, 4), ("npy", 2, 1, 7, 1)],
)
def test_counts_that_do_not_divide(benchmark, format, files, per_file, batch, steps):
    summary = benchmark(
        3, format=format, num_files_train=files, num_samples_per_file=per_file, batch_size=batch, epochs=2
    )
    assert summary["samples_read"] == [files * per_file] * 2
    assert [rank["steps"] for rank in summary["ranks"]] == [[steps] * 2] * 3
    assert any("one step" in warning for warning in summary["warnings"]) == (steps == 1)


@pytest.mark.slow
def test_a_known_delay_bounds_au(benchmark):
    summary = benchmark(1, num_files_train=20, read_threads=1, preprocess_time=0.2, computation_time=0.02)
    assert summary["metric"]["train_throughput_mean_samples_per_second"] <= 1 / 0.2
    # Of the 20 files, 4 can have been read ahead when the first step ends.
    assert summary["metric"]["train_au_mean_percentage"] <= 100 * 19 * 0.02 / (15 * 0.2)
    assert summary["diagnosis"]["limit"] == "storage"


@pytest.mark.slow
def test_one_slow_rank_is_named_and_traced(tmp_path, benchmark):
    class SlowForRankOne(LocalStore):
        def open(self, name):
            from instep._ranks.world import current

            time.sleep(0.1 * (current().rank == 1))
            return super().open(name)

    summary = benchmark(
        3,
        store=SlowForRankOne(tmp_path / "data"),
        options={"profile": True},
        num_files_train=24,
        read_threads=1,
    )
    assert summary["diagnosis"]["straggler"] == {"rank": 1, "phase": "read"}
    for rank in summary["ranks"]:
        assert sum(rank["seconds"].values()) == pytest.approx(rank["wall_seconds"], rel=0.01)
    events = json.loads((tmp_path / "out/trace.json").read_text())["traceEvents"]
    assert not (tmp_path / "out/traces").exists()
    for name in ("compute", "read file"):
        assert sorted(event["pid"] for event in events if event["name"] == name) == sorted([0, 1, 2] * 8)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["--evict", "--direct"])
def test_cold_reads_come_from_the_device(tmp_path, instep_command, way):
    store, names = small.generate(small.workload(tmp_path / "data", record_length=10**6))
    before = psutil.Process().io_counters().read_bytes
    store.evict(names[0])
    (tmp_path / "data" / names[0]).read_bytes()
    if psutil.Process().io_counters().read_bytes - before < 900_000:
        pytest.skip("this file system has no device, or does not count its reads")
    flags = small.flags(tmp_path / "data", record_length=10**6, epochs=2)
    done = instep_command("storage", "run", "-n", 2, "-r", tmp_path / "out", way, "--json", *flags)
    summary = json.loads(done.stdout)
    assert summary["potential_caching"] == [0]
    assert summary["io"]["device_bytes"][1] == pytest.approx(summary["io"]["bytes_read"][1], rel=0.2)


def test_a_truncated_file_is_named(tmp_path, instep_command):
    _, names = small.generate(small.workload(tmp_path / "data", num_files_train=9))
    os.truncate(tmp_path / "data" / names[5], 5000)
    flags = small.flags(tmp_path / "data", num_files_train=9)
    done = instep_command("storage", "run", "-n", 2, "-r", tmp_path / "out", *flags, expect=2)
    assert "img_5_of_9.tfrecord is cut short: it has 5,000 bytes" in done.stderr
    assert "Traceback" not in done.stderr and not (tmp_path / "out/summary.json").exists()


@pytest.mark.slow
def test_unet3d_saves_after_epochs_5_and_7(tmp_path, benchmark):
    changes = {
        "epochs": 7,
        "computation_time": 0.001,
        "model_size": 1_234_567,
        "checkpoint_folder": tmp_path / "saved",
    }
    summary = benchmark(2, "unet3d", options={"keep_checkpoints": True}, num_files_train=15, **changes)
    assert [checkpoint["epoch"] for checkpoint in summary["checkpoints"]] == [5, 7]
    assert [path.stat().st_size for path in tmp_path.glob("saved/*/*")] == [1_234_567] * 2


@pytest.mark.slow
def test_the_checkpoint_workload(tmp_path, instep_command):
    (tmp_path / "mine").write_text("mine")
    done = instep_command(
        *("storage", "run", "-w", "llama3-8b", "-n", 2, "-c", "open", "--scale", 2**-13, "--json"),
        *("-r", tmp_path / "out", "-p", f"checkpoint.checkpoint_folder={tmp_path}"),
        *("checkpoint.num_checkpoints_write=3", "checkpoint.time_between_checkpoints=0.01"),
    )
    metric = json.loads(done.stdout)["metric"]
    assert metric["checkpoint_size_GB"] == 105 / 4 / 2**13
    assert [len(metric[f"{action}_checkpoint_duration_seconds"]) for action in ("save", "load")] == [3, 3]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine", "out"]


def test_checkpoints_that_do_not_fit_are_refused(tmp_path):
    params = [f"checkpoint.checkpoint_folder={tmp_path}", "checkpoint.num_checkpoints_write=1000"]
    with pytest.raises(InputError, match="--scale auto"):
        run(configure("llama3-1t", params=params, category="open"), 1024, RunOptions(tmp_path / "out"))


def test_checkpoints_never_repeat_a_block_and_are_checked(tmp_path):
    checkpoints, state = ShardFolder(LocalStore(tmp_path)), ShardBytes(2**21 + 5, 0)
    for name in "ab":
        checkpoints.write(name, state, lambda: None)
    blocks = [(tmp_path / name).read_bytes()[at : at + 4096] for name in "ab" for at in (0, 4096, 2**20)]
    assert len(set(blocks)) == 6
    checkpoints.read("b", Reader(checkpoints.store), state.size, state.checksum, lambda: None)
    with pytest.raises(InputError, match="did not read back"):
        checkpoints.read("a", Reader(checkpoints.store), state.size, state.checksum, lambda: None)


@pytest.mark.slow
@pytest.mark.parametrize(("change", "most"), [({"preprocess_time": 0.02}, 0), ({"au": 0.001}, 3)])
def test_find_max(tmp_path, instep_command, change, most):
    small.generate(small.workload(tmp_path / "data", num_files_train=30))
    flags = small.flags(tmp_path / "data", num_files_train=30, read_threads=1, **change)
    instep_command("storage", "run", "--find-max", "-r", tmp_path / "out", *flags)
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["search"]["max_accelerators"], summary["num_accelerators"]) == (most, max(1, most))


@pytest.mark.parametrize(
    ("hosts", "most"), [((), 64), (("a", "b"), 128), (("a", "a"), 64), (("a:4", "b:2"), 6)]
)
def test_a_default_count_of_ranks_fits_the_hosts(hosts, most):
    assert Cluster(hosts).most_ranks(per_host=64) == most


@pytest.mark.slow
def test_with_no_step_time_every_sample_is_read_and_ranks_do_not_meet_at_steps(tmp_path, benchmark):
    summary = benchmark(2, options={"profile": True}, num_files_train=9, epochs=2, computation_time=0)
    assert summary["samples_read"] == [9, 9]
    assert any("only the read rate" in warning for warning in summary["warnings"])
    events = json.loads((tmp_path / "out/trace.json").read_text())["traceEvents"]
    names = {event.get("args", {}).get("collective") for event in events}
    assert "start of epoch" in names and "step" not in names


@pytest.mark.slow
def test_no_reads(tmp_path):
    workload = small.workload(tmp_path / "absent", data_loader="synthetic", num_files_train=40)
    summary = run(workload, 2, RunOptions(tmp_path / "out"))
    assert summary["samples_read"] == summary["io"]["bytes_read"] == [0]
    assert 0 < summary["harness_floor_au_percentage"] <= 100


def remote_shell(folder, body):
    """A stand-in for ssh, whose first argument is the host."""
    script = folder / "shell"
    script.write_text(f"#!/bin/sh\n{body}\n")
    script.chmod(0o755)
    return ["--remote-shell", shlex.quote(str(script))]


@pytest.mark.slow
def test_an_unreachable_host_is_named(tmp_path, instep_command):
    small.generate(small.workload(tmp_path / "data"))
    shell = remote_shell(tmp_path, 'echo "connect to host $1: No route to host" >&2; exit 255')
    flags = [
        "-s",
        "127.0.0.2,127.0.0.3",
        "-n",
        2,
        "-r",
        tmp_path / "out",
        *shell,
        *small.flags(tmp_path / "data"),
    ]
    done = instep_command("storage", "run", *flags, expect=2)
    assert "127.0.0." in done.stderr and "No route to host" in done.stderr


@pytest.mark.slow
def test_two_hosts(tmp_path, instep_command):
    shell = remote_shell(tmp_path, 'shift; exec sh -c "$*"')
    flags = [
        "-s",
        "127.0.0.2",
        "127.0.0.3",
        "-n",
        3,
        *shell,
        *small.flags(tmp_path / "data", num_files_train=20),
    ]
    small.generate(small.workload(tmp_path / "data", num_files_train=20))
    summary = json.loads(instep_command("storage", "run", "--json", "-r", tmp_path / "out", *flags).stdout)
    assert (summary["num_hosts"], summary["samples_read"]) == (2, [20])


@pytest.mark.slow
def test_under_mpiexec(tmp_path):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    if not mpiexec.exists():
        pytest.skip("mpiexec is not installed")
    small.generate(small.workload(tmp_path / "data", num_files_train=9))
    flags = ["--json", "-r", tmp_path / "out", *small.flags(tmp_path / "data", num_files_train=9)]
    output = subprocess.check_output(
        [mpiexec, "-n", "2", sys.executable, "-m", "instep", "storage", "run", *flags]
    )
    summary = json.loads(output)
    assert (summary["num_accelerators"], summary["samples_read"]) == (2, [9])


@pytest.mark.slow
def test_storage_that_hangs_is_named(tmp_path, benchmark):
    class Hangs(LocalStore):
        def open(self, name):
            time.sleep(600 * name.endswith("2_of_4.tfrecord"))
            return super().open(name)

    options = {"cluster": Cluster(stall_timeout=4)}
    with pytest.raises(RankError, match=r"img_2_of_4\.tfrecord has given no byte"):
        benchmark(1, store=Hangs(tmp_path / "data"), options=options)
    assert (tmp_path / "out/failure.json").exists()


@pytest.mark.slow
def test_the_forecast_workload_from_a_real_run(tmp_path, instep_command):
    import instep

    series = np.random.default_rng(0).normal(size=(600, 3))
    trained = instep.train(
        series, model="linear", epochs=1, lookback=8, horizon=4, batch_size=32, out=tmp_path / "a"
    )
    flags = ["-w", "forecast", "--from-run", "a", "-n", 1]
    instep_command("storage", "datagen", *flags, cwd=tmp_path)
    summary = json.loads(instep_command("storage", "run", "--json", *flags, cwd=tmp_path).stdout)
    assert (
        summary["parameters"]["train.computation_time"] == 32 / trained.result["speed"]["windows_per_second"]
    )
    assert summary["samples_read"][0] == pytest.approx(trained.result["data"]["windows"]["train"], rel=0.07)


def test_the_manuals_workload_file(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/storage.md").read_text()
    (tmp_path / "mine.toml").write_text(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    workload = configure(str(tmp_path / "mine.toml"), "b200")
    assert (workload.computation_time, workload.format, workload.steps(4)) == (0.03, "hdf5", 1000)


def test_more_ranks_than_memory_holds_are_refused(benchmark, monkeypatch):
    monkeypatch.setattr("instep._storage.cluster.usable_memory", lambda: 2**25)
    with pytest.raises(InputError, match=r"about 2 ranks, not 3\. Add --hosts"):
        benchmark(3)


def test_the_stall_timeout_follows_the_shared_rule(tmp_path, instep_command):
    small.generate(small.workload(tmp_path / "data"))
    command = ["storage", "run", "-n", 1, "-r", tmp_path / "out", *small.flags(tmp_path / "data")]
    assert "seconds above 0, or inf" in instep_command(*command, "--stall-timeout", 0, expect=2).stderr
    instep_command(*command, "--stall-timeout", "inf")
