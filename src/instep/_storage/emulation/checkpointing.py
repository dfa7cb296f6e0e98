"""The checkpoint workload: all ranks write their shards, several times, and then read them back.

The two halves may be two runs, so that caches can be emptied between them.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, pstdev
from time import perf_counter
from typing import Any

from instep._ranks.world import World, init, progress
from instep._storage.emulation.measurements import describe_host, usage, usage_since
from instep._storage.emulation.shards import ShardBytes, ShardFolder
from instep._storage.stores.errors import explaining
from instep._storage.stores.latency import merged
from instep._storage.stores.reader import Reader
from instep._storage.workloads.parameters import Workload
from instep._storage.workloads.sizing import GIB


@dataclass(frozen=True)
class Checkpointing:
    workload: Workload
    checkpoints: ShardFolder
    shards: list[int]
    verify: bool
    trace_folder: Path | None


def save_and_load(job: Checkpointing) -> dict[str, Any]:
    workload, checkpoints = job.workload, job.checkpoints
    world = init()
    state = ShardBytes(job.shards[world.rank], workload.seed, world.rank)
    source = Reader(checkpoints.store, workload.transfer_size, verify=job.verify)
    names = [checkpoints.name(number + 1, world.rank) for number in range(workload.num_checkpoints_write)]
    total = len(names) + workload.num_checkpoints_read
    if job.trace_folder:
        world.start_trace(job.trace_folder)
    shard = {"workload": workload.name, "ranks": world.size, "rank": world.rank, "bytes": state.size}
    if names:
        checkpoints.prepare()
    checksums = {} if names else checkpoints.kept(shard, workload.num_checkpoints_read)
    saves, loads = [], []
    for name in names:
        if name != names[0]:
            _pause(world, workload.time_between_checkpoints)
        saves.append(_timed(world, "checkpoint", partial(checkpoints.write, name, state, world.beat)))
        checksums[name] = state.checksum
        if world.rank == 0:
            progress(len(saves), total, "writing checkpoints")
    if names and checkpoints.keep:
        checkpoints.describe(shard, checksums)
    for name in list(checksums)[: workload.num_checkpoints_read]:
        with world.phase("evict"), explaining(checkpoints.store, name, "read"):
            checkpoints.store.evict(name)
        read = partial(checkpoints.read, name, source, state.size, checksums[name], world.beat)
        loads.append(_timed(world, "read", read) | {"bytes_read": state.size})
        if world.rank == 0:
            progress(len(saves) + len(loads), total, "reading checkpoints")
    if job.trace_folder:
        world.finish_trace()
    account = world.account()
    if not checkpoints.keep:
        for name in names:  # here, because only this host may see them
            with explaining(checkpoints.store, name, "removed"):
                checkpoints.store.remove(name)
            world.beat()
        checkpoints.store.remove_folder(checkpoints.folder)
    return {
        "host": describe_host(world.host),
        "local_rank": world.local_rank,
        "bytes": state.size,
        "save": saves,
        "load": loads,
        "read_latencies": merged([source.read_latencies]),
        "account": account,
    }


def _timed(world: World, phase: str, action: Callable[[], None]) -> dict[str, Any]:
    world.barrier(name=f"start of {phase}")
    before, began = usage(), perf_counter()
    with world.phase(phase):
        action()
    measured = {"seconds": perf_counter() - began, **usage_since(before)}
    world.barrier(name=f"end of {phase}")
    return measured


def _pause(world: World, seconds: float) -> None:
    end = perf_counter() + seconds
    with world.phase("compute"):
        while (left := end - perf_counter()) > 0:
            time.sleep(min(left, 0.25))
            world.beat()


def checkpoint_metric(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Under DLIO's keys. A checkpoint takes as long as its slowest rank; GB is 2^30 bytes."""
    size = sum(record["bytes"] for record in records) / GIB
    metric: dict[str, Any] = {"checkpoint_size_GB": size}
    for action in ("save", "load"):
        turns = zip(*(record[action] for record in records), strict=True)
        if seconds := [max(rank["seconds"] for rank in turn) for turn in turns]:
            rates = [size / duration for duration in seconds]
            metric |= {
                f"{action}_checkpoint_duration_seconds": seconds,
                f"{action}_checkpoint_duration_mean_seconds": fmean(seconds),
                f"{action}_checkpoint_duration_stdev_seconds": pstdev(seconds),
                f"{action}_checkpoint_io_mean_GB_per_second": fmean(rates),
                f"{action}_checkpoint_io_stdev_GB_per_second": pstdev(rates),
            }
    return metric
