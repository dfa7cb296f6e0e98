import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep._cli.main import main
from instep._storage.results.diagnosis import diagnose
from instep._storage.results.metrics import train_metric
from instep._storage.search import largest_passing
from instep._storage.stores.latency import MOST_UNCOUNTED, Latencies, percentiles_ms
from instep._storage.workloads.parameters import Workload

WORKLOAD = Workload("w", computation_time=0.1, au=0.9)


def rank(*lengths, **changes):
    """A rank whose epochs of 11 steps take these seconds, one of them in the first step."""
    epoch = {
        "steps": 11,
        "samples": 30,
        "first_step_seconds": 1.0,
        "starved_seconds": 0.9,
        "reader_busy_seconds": 2.0,
        "reader_cpu_seconds": 0.1,
        "cpu_seconds": 0.1,
        "user_seconds": 0.1,
    }
    return {"host": {"name": "a", "cores": 4}, "epochs": [epoch | changes | {"seconds": s} for s in lengths]}


def test_au_and_throughput_by_hand():
    metric = train_metric(WORKLOAD, [rank(3, 2), rank(5, 2)], 2**19)
    assert metric["train_au_percentage"] == pytest.approx([(50 + 25) / 2, 100])
    assert metric["train_au_stdev_percentage"] == pytest.approx(31.25)
    assert metric["train_throughput_samples_per_second"] == [10 + 6, 30]
    assert (metric["train_io_mean_MB_per_second"], metric["train_io_stdev_MB_per_second"]) == (11.5, 3.5)
    assert (metric["train_au_meet_expectation"], metric["samples_read"]) == ("fail", [60, 60])


@pytest.mark.parametrize(
    ("ranks", "limit"),
    [
        ([rank(2.05), rank(2.05)], "none"),
        ([rank(3), rank(3)], "storage"),
        ([rank(3, starved_seconds=0), rank(3)], "storage"),  # it waits alone, but reads as fast
        ([rank(3, starved_seconds=0, reader_busy_seconds=0.3), rank(3)], "slow rank"),
        ([rank(3, cpu_seconds=5.5), rank(3, cpu_seconds=5.5)], "client cpu"),
        ([rank(3, reader_cpu_seconds=1.5)], "client cpu"),
        ([rank(3, user_seconds=2.7)], "client cpu"),
        ([rank(3, starved_seconds=0.1)], "client cpu"),
    ],
)
def test_the_limit(ranks, limit):
    diagnosis = diagnose(WORKLOAD, ranks, train_metric(WORKLOAD, ranks, 1))
    assert diagnosis["limit"] == limit
    assert diagnosis["straggler"] == ({"rank": 1, "phase": "read"} if limit == "slow rank" else None)


def test_percentiles_match_numpy():
    nanoseconds = np.random.default_rng(0).lognormal(12, 2, 20_000).astype(int)
    latencies = Latencies()
    for duration in nanoseconds.tolist():
        latencies.recent.append(duration)
        latencies.tidy()
    assert len(latencies.recent) < MOST_UNCOUNTED < len(nanoseconds)
    found = percentiles_ms(latencies.counts())
    expected = np.percentile(nanoseconds, [50, 90, 99, 99.9, 100], method="inverted_cdf") / 1e6
    assert list(found.values()) == pytest.approx(expected, rel=0.023)


@given(st.integers(0, 300), st.integers(1, 256))
def test_the_search_finds_the_edge_in_few_trials(edge, most):
    tried = []
    assert largest_passing(lambda count: tried.append(count) or count <= edge, most) == min(edge, most)
    assert len(set(tried)) == len(tried) <= 2 * most.bit_length()
    assert edge >= most or edge + 1 in tried


def runs(folder, rates, verdict="success", **last):
    for number, rate in enumerate(rates, 1):
        metric = {
            "train_throughput_mean_samples_per_second": rate,
            "train_io_mean_MB_per_second": 250.0,
            "train_au_mean_percentage": 95.0,
            "train_au_meet_expectation": verdict,
        }
        summary = {"num_accelerators": 8, "metric": metric} | (last if number == len(rates) else {})
        (folder / f"run{number}").mkdir()
        (folder / f"run{number}/summary.json").write_text(json.dumps(summary))
    return main(["storage", "reportgen", "-r", str(folder)])


def test_reportgen(tmp_path):
    assert runs(tmp_path, [98, 99, 100, 101, 102], warnings=["<script>x</script>"]) == 0
    overall = json.loads((tmp_path / "mlperf_storage_report.json").read_text())["overall"]
    assert overall["train_throughput_mean_samples_per_second"] == 100
    assert overall["train_throughput_stdev_samples_per_second"] == pytest.approx(2**0.5)
    assert (overall["train_throughput_mean_MB_per_second"], overall["spread_percentage"]) == (250, 4)
    assert "&lt;script&gt;x" in (tmp_path / "mlperf_storage_report.html").read_text()


@pytest.mark.parametrize("comparable", [True, False, None])
def test_runs_may_differ_in_paths_and_the_report_says_if_they_are_comparable(tmp_path, comparable):
    runs(tmp_path, [100] * 10)
    for path in tmp_path.glob("*/summary.json"):
        places = dict.fromkeys(["data_folder", "checkpoint_folder", "storage_root"], path.parent.name)
        own = {"parameters": Workload("w", **places).parameters(), "comparable": comparable}
        path.write_text(json.dumps(json.loads(path.read_text()) | own))
    assert main(["storage", "reportgen", "-r", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "mlperf_storage_report.json").read_text())
    assert report["comparable"] is comparable
    assert list(report["runs"]) == [f"run{number}" for number in range(1, 11)]
    assert ("not comparable" in (tmp_path / "mlperf_storage_report.html").read_text()) == (
        comparable is False
    )


@pytest.mark.parametrize(
    ("rates", "changes", "message"),
    [
        ([], {}, "holds no run"),
        ([100] * 4, {}, "5 runs are needed, and there are 4"),
        ([97, 100, 100, 100, 103], {}, "differ by 6.0%"),
        ([100] * 5, {"verdict": "fail"}, "AU is too low in run1"),
        ([100] * 5, {"num_accelerators": 4}, "run5 has 4"),
        ([100] * 5, {"category": "open"}, "differ in category"),
        ([100] * 5, {"parameters": {"reader.batch_size": 2}}, "differ in reader.batch_size"),
        ([100] * 5, {"io": {"direct": True}}, "differ in io.direct"),
        ([100] * 5, {"io": {"evicted": True}}, "differ in io.evicted"),
        ([100] * 5, {"io": {"checksums": False}}, "differ in io.checksums"),
        ([100] * 5, {"comparable": False}, "differ in comparable"),
        ([100] * 5, {"format": 9}, "Upgrade"),
        ([100] * 5, {"metric": 3}, "not a storage run"),
        ([100] * 4 + ["fast"], {}, "'fast', where a number"),
    ],
)
def test_runs_that_make_no_result(tmp_path, capsys, rates, changes, message):
    assert runs(tmp_path, rates, **changes) == 2
    assert message in capsys.readouterr().err
