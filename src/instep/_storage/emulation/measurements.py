"""What a rank measures. These are plain JSON, so that any launcher can carry them."""

import os
import time
from contextlib import suppress
from typing import Any, TypedDict

import psutil

from instep._base.host.machine import usable_cores
from instep._ranks.world import placement


class Usage(TypedDict):
    cpu_seconds: float
    user_seconds: float
    device_bytes: int | None


class EpochRecord(Usage):
    steps: int
    samples: int
    bytes_read: int
    seconds: float
    first_step_seconds: float
    starved_seconds: float  # waiting for data, after the first step
    reader_busy_seconds: float
    reader_cpu_seconds: float  # on a core, or waiting for one


class Host(TypedDict):
    name: str
    memory_bytes: int
    cores: int


class RankRecord(TypedDict):
    host: Host
    local_rank: int
    step_overhead_seconds: float
    epochs: list[EpochRecord]
    checkpoints: list[dict[str, Any]]
    read_latencies: list[tuple[int, int]]
    open_latencies: list[tuple[int, int]]
    account: dict[str, Any]


def describe_host(name: str) -> Host:
    bound_to_a_share = placement().launcher not in (None, "instep")  # as MPI and Slurm bind their ranks
    cores = psutil.cpu_count() if bound_to_a_share else None
    return {"name": name, "memory_bytes": psutil.virtual_memory().total, "cores": cores or usable_cores()}


def usage() -> Usage:
    """This process's totals. `device_bytes` is what it caused the kernel to fetch, where that is counted."""
    times = os.times()
    device_bytes = None
    with suppress(AttributeError, OSError, ValueError, RuntimeError, psutil.Error):
        device_bytes = psutil.Process().io_counters().read_bytes
    return {"cpu_seconds": time.process_time(), "user_seconds": times.user, "device_bytes": device_bytes}


def usage_since(before: Usage) -> Usage:
    now = usage()
    fetched, fetched_before = now["device_bytes"], before["device_bytes"]
    return {
        "cpu_seconds": now["cpu_seconds"] - before["cpu_seconds"],
        "user_seconds": now["user_seconds"] - before["user_seconds"],
        "device_bytes": None if fetched is None or fetched_before is None else fetched - fetched_before,
    }
