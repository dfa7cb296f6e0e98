"""From the ranks' records to MLPerf Storage's figures."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from instep._storage.emulation.measurements import EpochRecord, RankRecord
from instep._storage.stores.latency import percentiles_ms
from instep._storage.workloads.parameters import Workload

MB = 2**20


def utilisation(epoch: EpochRecord, step_seconds: float) -> float:
    """AU in percent: the compute time of steps 2..n over the epoch less its first step."""
    if epoch["steps"] < 2 or not step_seconds:
        return 0.0
    return 100 * (epoch["steps"] - 1) * step_seconds / (epoch["seconds"] - epoch["first_step_seconds"])


def throughput(epoch: EpochRecord) -> float:
    return epoch["samples"] / epoch["seconds"]


def by_epoch(records: Sequence[RankRecord]) -> list[tuple[EpochRecord, ...]]:
    return list(zip(*(record["epochs"] for record in records), strict=True))


def train_metric(workload: Workload, records: Sequence[RankRecord], sample_bytes: float) -> dict[str, Any]:
    epochs = by_epoch(records)
    au = [fmean(utilisation(rank, workload.computation_time) for rank in epoch) for epoch in epochs]
    rates = [sum(map(throughput, epoch)) for epoch in epochs]
    return {
        "train_au_percentage": au,
        "train_au_mean_percentage": fmean(au),
        "train_au_stdev_percentage": pstdev(au),
        "train_au_meet_expectation": "success" if fmean(au) >= 100 * workload.au else "fail",
        "train_throughput_samples_per_second": rates,
        "train_throughput_mean_samples_per_second": fmean(rates),
        "train_throughput_stdev_samples_per_second": pstdev(rates),
        "train_io_mean_MB_per_second": fmean(rates) * sample_bytes / MB,
        "train_io_stdev_MB_per_second": pstdev(rates) * sample_bytes / MB,
        "samples_read": [sum(rank["samples"] for rank in epoch) * workload.reads for epoch in epochs],
    }


def floor_percentage(workload: Workload, records: Sequence[RankRecord]) -> float | None:
    """The AU that this harness reaches here when nothing is read."""
    if not workload.computation_time:
        return None
    overhead = fmean(record["step_overhead_seconds"] for record in records)
    return 100 * workload.computation_time / (workload.computation_time + overhead)


def io_account(
    turns: Sequence[Sequence[Mapping[str, Any]]], records: Sequence[Mapping[str, Any]], *, remote: bool
) -> dict[str, Any]:
    """`turns` has each rank's measurements of each epoch, or of each checkpoint that was read."""
    fetched = "bytes_read" if remote else "device_bytes"
    return {
        "bytes_read": [sum(rank["bytes_read"] for rank in turn) for turn in turns],
        "device_bytes": [total(rank[fetched] for rank in turn) for turn in turns],
        "cpu_seconds": [sum(rank["cpu_seconds"] for rank in turn) for turn in turns],
        "read_latency_ms": latencies(record["read_latencies"] for record in records),
    }


def rank_table(workload: Workload, records: Sequence[RankRecord]) -> list[dict[str, Any]]:
    return [
        record["account"]
        | {
            "steps": [epoch["steps"] for epoch in record["epochs"]],
            "samples_read": [epoch["samples"] * workload.reads for epoch in record["epochs"]],
            "au_percentage": [utilisation(epoch, workload.computation_time) for epoch in record["epochs"]],
            "samples_per_second": [throughput(epoch) for epoch in record["epochs"]],
            "starved_seconds": [epoch["starved_seconds"] for epoch in record["epochs"]],
            "read_latency_ms": latencies([record["read_latencies"]]),
        }
        for record in records
    ]


def total(counts: Iterable[int | None]) -> int | None:
    """The sum, unless any part is unknown."""
    parts = list(counts)
    return None if None in parts else sum(part or 0 for part in parts)


def latencies(histograms: Iterable[Iterable[tuple[int, int]]]) -> dict[str, float]:
    merged: Counter[int] = Counter()
    for histogram in histograms:
        merged.update(dict(histogram))
    return percentiles_ms(merged)
