import os
import threading
import time
from pathlib import Path

import pytest

from instep import InputError
from instep._base.host import machine as _machine
from instep._base.host import openmp
from instep._ranks.world import join, thread_budget, threads
from tests.launch.processes import eventually


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """64 cores, and a control group whose files the test writes."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "affinity", lambda pid: set(range(64)))
    for module in (threads, _machine):
        monkeypatch.setattr(module, "cgroup_folders", lambda controller: [tmp_path])
    return tmp_path


@pytest.mark.parametrize(
    ("files", "ranks", "expected"),
    [
        ({}, 4, 16),
        ({}, 100, 1),
        ({"cpu.max": "max 100000\n"}, 2, 32),
        ({"cpu.max": "850000 100000\n"}, 2, 4),
        ({"cpu.max": "50000 100000\n"}, 1, 1),
        ({"cpu.cfs_quota_us": "600000\n", "cpu.cfs_period_us": "100000\n"}, 3, 2),
        ({"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, 1, 64),
    ],
)
def test_budget_follows_affinity_and_quota(machine, files, ranks, expected):
    for name, text in files.items():
        (machine / name).write_text(text)
    assert thread_budget(ranks) == expected


def test_a_bound_rank_keeps_its_whole_share(machine, monkeypatch):
    monkeypatch.setattr(threads, "affinity", lambda pid: set(range(64 if pid else 16)))
    assert thread_budget(4) == 4
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    assert thread_budget(4) == 16


def test_a_low_thread_limit_is_explained(machine):
    (machine / "pids.max").write_text("200\n")
    (machine / "pids.current").write_text("20\n")
    threads.check_thread_limit(12, 4)
    with pytest.raises(InputError, match=r"16 ranks .* only 180 more .*pids.max is 200.*`threads`"):
        threads.check_thread_limit(16, 4, tensorflow=True)


def test_loaded_libraries_are_limited_and_then_restored():
    import pyarrow as pa
    import threadpoolctl
    import torch

    def limits():
        blas = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
        return torch.get_num_threads(), pa.cpu_count(), blas, os.environ.get("TF_NUM_INTRAOP_THREADS")

    before = limits()
    with join(threads=1):
        assert limits() == (1, 1, 1, "1")
    assert limits() == before


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's scheduler statistics")
def test_crowding_brings_an_idle_team_that_changes_no_result_and_leaves_with_the_job(monkeypatch):
    import torch

    def threads():  # by id, since earlier tests' threads may end meanwhile
        return set(Path("/proc/self/task").iterdir())

    crowded, matrix = threading.Event(), torch.randn(300, 300)
    monkeypatch.setattr(openmp, "_seconds_without_core", lambda: time.perf_counter() * crowded.is_set())
    with join(threads=2):
        expected, before = (matrix @ matrix).sum(), threads()
        crowded.set()
        assert eventually(lambda: len(threads() - before) > len(os.sched_getaffinity(0)))
        team = threads() - before
        assert (matrix @ matrix).sum() == expected
    assert eventually(lambda: not team & threads())
