"""summary.json: MLPerf Storage's keys, and what is needed to judge them."""

import socket
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from importlib.metadata import version
from typing import Any

from instep._report import diagnose_ranks
from instep._storage.emulation.checkpointing import Checkpointing, checkpoint_metric
from instep._storage.emulation.measurements import Host, RankRecord
from instep._storage.emulation.training import Training
from instep._storage.results import metrics
from instep._storage.results.diagnosis import diagnose
from instep._storage.workloads.parameters import Workload
from instep._storage.workloads.sizing import GIB, LEAST_STEPS, data_size, in_units

FORMAT = 1
NOTICE = "This is not an official MLPerf result."
Summary = dict[str, Any]


def training_summary(
    job: Training, records: Sequence[RankRecord], sample_bytes: float, start: datetime
) -> Summary:
    workload = job.workload
    summary = _description(workload, records, start)
    metric = metrics.train_metric(workload, records, sample_bytes)
    epochs = metrics.by_epoch(records)
    io = metrics.io_account(epochs, records, remote=job.store.remote) | {
        "seconds": [max(rank["seconds"] for rank in epoch) for epoch in epochs],
        "open_latency_ms": metrics.latencies(record["open_latencies"] for record in records),
    }
    hosts = _hosts(records)
    per_host = workload.samples * sample_bytes / len(hosts)
    cached = job.store.cached and not job.evict and workload.reads
    summary |= {
        "num_files_train": workload.num_files_train,
        "num_samples_per_file": workload.num_samples_per_file,
        "epochs": workload.epochs,
        "steps_per_epoch": workload.steps(len(records)),
        "samples_read": metric["samples_read"],
        "data_size_per_host_GB": per_host / GIB,
        "potential_caching": [int(cached and per_host <= host["memory_bytes"]) for host in hosts],
        "metric": metric,
        "harness_floor_au_percentage": metrics.floor_percentage(workload, records),
        "io": io | {"direct": workload.odirect, "evicted": job.evict, "checksums": job.verify},
        "checkpoints": records[0]["checkpoints"],
        "diagnosis": diagnose(workload, records, metric),
        "ranks": metrics.rank_table(workload, records),
    }
    summary["warnings"] += _training_warnings(workload, summary)
    share = _low_device_share(summary)
    if summary["diagnosis"]["limit"] == "none" and cached and share is not None:
        summary["diagnosis"]["sentences"].append(
            f"But only {share:.0%} of the bytes came from a device, so it may be a cache that keeps up."
        )
    return summary


def checkpoint_summary(job: Checkpointing, records: list[dict[str, Any]], start: datetime) -> Summary:
    workload = job.workload
    loads = list(zip(*(record["load"] for record in records), strict=True))
    io = metrics.io_account(loads, records, remote=job.checkpoints.store.remote)
    accounts = [record["account"] for record in records]
    advice = {"checkpoint": "Write to faster storage.", "read": "Read from faster storage."}
    return _description(workload, records, start) | {
        "metric": checkpoint_metric(records),
        "io": io | {"direct": workload.odirect, "checksums": job.verify},
        "diagnosis": diagnose_ranks(accounts, advice),
        "ranks": accounts,
    }


def _hosts(records: Sequence[Mapping[str, Any]]) -> list[Host]:
    return [record["host"] for record in records if record["local_rank"] == 0]


def _description(workload: Workload, records: Sequence[Mapping[str, Any]], start: datetime) -> Summary:
    hosts = _hosts(records)
    departures = "; ".join(workload.departures)
    return {
        "format": FORMAT,
        "instep": version("instep"),
        "notice": NOTICE,
        "model": workload.name,
        "accelerator_type": workload.accelerator,
        "category": workload.category,
        "comparable": not departures,
        "warnings": [f"The result is not comparable with others: {departures}."] if departures else [],
        "start": start.isoformat(),
        "end": datetime.now().astimezone().isoformat(),
        "hostname": socket.gethostname(),
        "num_accelerators": len(records),
        "num_hosts": len(hosts),
        "host_memory_GB": [host["memory_bytes"] / GIB for host in hosts],
        "host_cpu_count": [host["cores"] for host in hosts],
        "parameters": workload.parameters(),
    }


def _training_warnings(workload: Workload, summary: Summary) -> Iterator[str]:
    if any(summary["potential_caching"]):
        per_host = in_units(summary["data_size_per_host_GB"] * GIB)
        yield (
            f"The data fits in memory ({per_host} a host), so this may "
            "measure the page cache and not the storage. Use more files, --evict or --direct."
        )
    elif (share := _low_device_share(summary)) is not None:
        yield (
            f"Only {share:.0%} of the bytes came from a device, by the kernel's count. The rest came from a "
            "cache, or the file system does not report them."
        )
    least = data_size(workload, summary["num_accelerators"], sum(summary["host_memory_GB"])).num_files_train
    if workload.num_files_train < least and summary["comparable"]:
        yield (
            f"MLPerf's rules ask for {least:,} files here ({LEAST_STEPS} steps an epoch, and five times the "
            f"hosts' memory); this run has {workload.num_files_train:,}."
        )
    if not workload.computation_time:
        yield "With no step time, the run measures only the read rate, and AU is given as 0."
    elif summary["steps_per_epoch"] < 2:
        yield "An epoch has one step, and AU leaves out the first, so it is given as 0. Use more files."
    floor = summary["harness_floor_au_percentage"]
    if floor is not None and floor < 100 * workload.au:
        yield f"Even with no reads, AU is only {floor:.1f}% here: no storage can pass on these clients."


def _low_device_share(summary: Summary) -> float | None:
    """The share of the bytes that came from a device, if that is known to be under half."""
    asked, fetched = sum(summary["io"]["bytes_read"]), metrics.total(summary["io"]["device_bytes"])
    return fetched / asked if fetched is not None and fetched < asked / 2 else None


def headline_figures(summary: Summary) -> Iterator[tuple[str, str, str]]:
    """Label, value and note, for the terminal and the page."""
    metric, io = summary["metric"], summary["io"]
    if "train_au_mean_percentage" in metric:
        needed = 100 * summary["parameters"]["metric.au"]
        verdict = f"{metric['train_au_meet_expectation']}: {needed:.0f}% is needed"
        yield "Accelerator utilisation", f"{metric['train_au_mean_percentage']:.1f}%", verdict
        if (floor := summary["harness_floor_au_percentage"]) is not None:
            yield "Harness floor", f"{floor:.1f}%", "AU with no reads at all"
        rate = f"{metric['train_throughput_mean_samples_per_second']:,.1f} samples/s"
        yield "Throughput", f"{metric['train_io_mean_MB_per_second']:,.1f} MB/s", rate
        steps = f"{summary['epochs']} epochs of {summary['steps_per_epoch']:,} steps"
        yield "Samples in an epoch", f"{summary['samples_read'][0]:,}", steps
        for checkpoint in summary["checkpoints"][-1:]:
            yield "Checkpoint", f"{checkpoint['seconds']:.2f} s", in_units(checkpoint["bytes"])
    for action in ("save", "load"):
        if rate := metric.get(f"{action}_checkpoint_io_mean_GB_per_second"):
            seconds = metric[f"{action}_checkpoint_duration_mean_seconds"]
            size = in_units(metric["checkpoint_size_GB"] * GIB)
            yield f"Checkpoint {action}", f"{rate:,.3f} GB/s", f"{size} in {seconds:.2f} s"
    if asked := sum(io["bytes_read"]):
        fetched = metrics.total(io["device_bytes"])
        yield (
            "From the device",
            "unknown" if fetched is None else in_units(fetched),
            f"of {in_units(asked)} read",
        )
        latency = io["read_latency_ms"]
        yield (
            "Read latency",
            f"{latency['p50']:.3g} ms",
            f"p99 {latency['p99']:.3g} ms, max {latency['max']:.3g} ms",
        )
        cpu = sum(io["cpu_seconds"])
        yield "Client CPU", f"{cpu:.2f} s", f"{in_units(asked / max(cpu, 1e-6))} a CPU second"
