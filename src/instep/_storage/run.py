"""One run of the benchmark: check, start the ranks, and write the results."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Literal

import psutil

from instep._base.errors import InputError
from instep._base.files import write_json, writing
from instep._ranks.world import placement
from instep._report import merge_traces
from instep._runs import Claim, is_own
from instep._storage.cluster import Cluster
from instep._storage.emulation.checkpointing import Checkpointing, save_and_load
from instep._storage.emulation.shards import ShardFolder
from instep._storage.emulation.training import Training, train
from instep._storage.formats import load_format
from instep._storage.results.pages import write_run_page
from instep._storage.results.summary import Summary, checkpoint_summary, training_summary
from instep._storage.stores import Store, open_store
from instep._storage.stores.file_names import Names, find_files, mean_file_bytes
from instep._storage.stores.reader import PAGE
from instep._storage.stores.space import check_space
from instep._storage.workloads.parameters import Workload
from instep._storage.workloads.sizing import checkpoint_shards, in_units

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunOptions:
    folder: Path
    cluster: Cluster = field(default_factory=Cluster)
    evict: bool = False
    verify: bool = True
    profile: bool = False
    keep_checkpoints: bool = False
    scale: float | Literal["auto"] = 1.0
    trace_folder: Path | None = None  # `run` sets it


def run(workload: Workload, ranks: int, options: RunOptions, store: Store | None = None) -> Summary | None:
    """The summary, also written to the folder. Under an outside launcher, only rank 0 gets it."""
    with results_folder(options) as held:
        if options.profile:
            options = replace(options, trace_folder=held.scratch / "traces")
        if workload.train:
            store = store or open_store(workload, workload.data_folder, options.cluster.stall_timeout)
            summary = _run_training(workload, ranks, options, store)
        else:
            summary = _run_checkpointing(workload, ranks, options)
        if summary:
            store_summary(summary, options.folder)
            if options.trace_folder:
                merge_traces(options.trace_folder, options.folder / "trace.json")
    return summary


@contextmanager
def results_folder(options: RunOptions) -> Iterator[Claim]:
    writes = ["summary.json", "report.html", *["trace.json"] * options.profile]
    with options.cluster.claim(options.folder, writes) as held:
        if is_own(options.folder / "summary.json"):
            raise InputError(f"{held.path} already holds a run, which is kept. Choose another --results-dir.")
        yield held


def store_summary(summary: Summary, folder: Path) -> None:
    with writing(folder / "summary.json", "--results-dir"):
        write_json(folder / "summary.json", summary)
    write_run_page(summary, folder / "report.html")


def _run_training(workload: Workload, ranks: int, options: RunOptions, store: Store) -> Summary | None:
    if options.scale != 1:
        raise InputError(f"--scale is for the checkpoint workloads. For {workload.name}, use fewer files.")
    start = datetime.now().astimezone()
    names: Names = ()
    sample_bytes = 0.0
    if workload.reads:
        names = find_files(store, workload)
        workload, sample_bytes = _weighed(workload, store, names)
    load_format(workload.format)
    if placement().rank == 0:
        _announce(workload, ranks, options, store, workload.samples * sample_bytes)
    checkpoints = None
    if count := sum(map(workload.checkpoints_after, range(1, workload.epochs + 1))):
        checkpoints = _checkpoints(workload, options)
        remedy = "Set checkpoint.checkpoint_folder to another place."
        check_space(checkpoints.store, count * workload.model_size, "the checkpoints", remedy)
    job = Training(
        workload,
        store,
        names,
        checkpoints,
        verify=options.verify,
        evict=options.evict,
        # Just ahead of the watchdog, which can name the rank but not the file.
        patience=0.75 * options.cluster.stall_timeout,
        trace_folder=options.trace_folder,
    )
    try:
        records = options.cluster.run(train, job, ranks, options.folder)
    finally:
        if checkpoints:
            checkpoints.clear()
    return training_summary(job, records, sample_bytes, start) if records else None


def _announce(workload: Workload, ranks: int, options: RunOptions, store: Store, size: float) -> None:
    """Say now, and not only after hours, that the run may measure the cache."""
    # The host's memory, not this process's limit: the cache may hold what others have read.
    memory = psutil.virtual_memory().total * max(1, len(options.cluster.hosts))
    fits = ", which fits in memory" if 0 < size <= memory and store.cached and not options.evict else ""
    steps = f"{workload.epochs} x {workload.steps(ranks):,} steps"
    log.info("%s: %s on %d accelerator(s), reading %s%s.", workload.name, steps, ranks, in_units(size), fits)


def _weighed(workload: Workload, store: Store, names: Names) -> tuple[Workload, float]:
    """The published MB/s is samples/s x record_length, which is false if the files are of another size."""
    files, per_file = workload.num_files_train, workload.num_samples_per_file
    found = mean_file_bytes(store, names, files) / per_file
    chance = 4 * workload.record_length_stdev / math.sqrt(min(files, 100))
    rounding = 2 * math.sqrt(workload.record_length) + 64 + 2 * PAGE / per_file  # of the sides, and headers
    if abs(found - workload.record_length) <= 0.02 * workload.record_length + chance + rounding:
        return workload, workload.record_length
    departure = (
        f"the files hold {in_units(found)} a sample, where dataset.record_length is "
        f"{in_units(workload.record_length)} (MB/s uses their real size)"
    )
    return replace(workload, departures=(*workload.departures, departure)), found


def _checkpoints(workload: Workload, options: RunOptions) -> ShardFolder:
    store = open_store(workload, workload.checkpoint_folder, options.cluster.stall_timeout)
    for_a_later_run = not workload.train and not workload.num_checkpoints_read
    return ShardFolder(store, keep=options.keep_checkpoints or for_a_later_run)


def _run_checkpointing(workload: Workload, ranks: int, options: RunOptions) -> Summary | None:
    if not workload.model_size + workload.optimizer_size:
        raise InputError(f"{workload.name} neither trains nor saves anything. Set checkpoint.model_size.")
    start = datetime.now().astimezone()
    checkpoints = _checkpoints(workload, options)
    scale = options.scale
    if scale == "auto":
        if not (workload.num_checkpoints_write and workload.num_checkpoints_read):
            raise InputError(
                "The run that writes and the run that reads need one size. Give --scale a number."
            )
        free = checkpoints.store.free_bytes()
        if free is None:
            raise InputError(
                f"{checkpoints.store.locate()} does not say what is free. Give --scale a number."
            )
        scale = min(1.0, free / 2 / workload.num_checkpoints_write / sum(checkpoint_shards(workload, ranks)))
    if scale != 1:
        workload = replace(workload, departures=(*workload.departures, f"its size is scaled by {scale:.3g}"))
    shards = checkpoint_shards(workload, ranks, scale)
    what = f"{workload.num_checkpoints_write} checkpoints of {in_units(sum(shards))}"
    remedy = "Add --scale auto to fit them to this machine."
    check_space(checkpoints.store, workload.num_checkpoints_write * sum(shards), what, remedy)
    job = Checkpointing(workload, checkpoints, shards, options.verify, options.trace_folder)
    try:
        records = options.cluster.run(save_and_load, job, ranks, options.folder)
    finally:
        checkpoints.clear()
    if not records:
        return None
    summary = checkpoint_summary(job, records, start)
    if not workload.num_checkpoints_write or checkpoints.keep:
        log.info(
            "The checkpoints stay in %s, under instep-*. Remove them when you are done.",
            checkpoints.store.locate(),
        )
    if ranks < workload.num_processes:
        summary["warnings"].append(f"These are {ranks} of the job's {workload.num_processes} ranks.")
    return summary
