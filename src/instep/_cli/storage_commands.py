"""What each `instep storage` command calls and prints. Each imports only what it needs."""

import json
import logging
import os
import secrets
import shutil
import tempfile
import zlib
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from instep._base.errors import InputError, RankError
from instep._base.files import to_json
from instep._storage.workloads.configure import FORMAT, configure
from instep._storage.workloads.parameters import DATA_SEED, OPEN, PARAMETERS, Workload
from instep._storage.workloads.sizing import GIB, checkpoint_shards, data_size, in_units

if TYPE_CHECKING:
    from instep._storage.cluster import Cluster

log = logging.getLogger(__name__)


def _workload(args: Namespace, *, needs_accelerator: bool = False, seed: int = DATA_SEED) -> Workload:
    return configure(
        args.workload,
        args.accelerator_type,
        args.param,
        category=getattr(args, "category", OPEN),
        from_run=args.from_run,
        needs_accelerator=needs_accelerator,
        seed=seed,
    )


def _cluster(args: Namespace) -> "Cluster":
    from instep._ranks.world.environment import stall_timeout_from
    from instep._storage.cluster import Cluster

    hosts = tuple(host.strip() for word in args.hosts for host in word.split(",") if host.strip())
    return Cluster(hosts, args.remote_shell, stall_timeout_from(args.stall_timeout))


def datasize(args: Namespace) -> None:
    import psutil

    workload = _workload(args)
    if not workload.train:
        each, count = sum(checkpoint_shards(workload, args.num_accelerators)), workload.num_checkpoints_write
        sizes = {"checkpoint_bytes": each, "total_bytes": count * each}
        print(
            to_json(sizes)
            if args.json
            else f"{count} checkpoints of {in_units(each)}: {in_units(count * each)}."
        )
        return
    memory = args.client_host_memory_in_gb or psutil.virtual_memory().total / GIB
    size = data_size(workload, args.num_accelerators, args.num_client_hosts * memory)
    if args.json:
        print(to_json(asdict(size)))
        return
    reason = "500 steps in an epoch" if size.decided_by == "steps" else "five times the hosts' memory"
    print(
        f"{size.num_files_train} files are needed, for {reason}. They take {size.total_bytes / GIB:.2f} GiB."
    )
    print(f"Give datagen and run: --param dataset.num_files_train={size.num_files_train}")


def configview(args: Namespace) -> None:
    workload = _workload(args, needs_accelerator=True)
    parameters = workload.parameters()
    if args.json:
        print(to_json(parameters))
        return
    print(f"# {workload.name} {workload.accelerator}".rstrip())
    print(f"format = {FORMAT}")
    for section, keys in groupby(parameters, lambda key: key.rpartition(".")[0]):
        if section:
            print(f"\n[{section}]")
        for key in keys:
            line = f"{PARAMETERS[key].name} = {json.dumps(parameters[key], ensure_ascii=False)}"
            print(f"{line:<44} # {PARAMETERS[key].metadata['category']}")


def datagen(args: Namespace) -> None:
    from instep._ranks.world import placement, thread_budget
    from instep._storage.datagen import datagen

    if args.category != OPEN:  # The rules change the seed of the order, and never that of the data.
        args.param = [param for param in args.param if not param.partition("=")[0].endswith("train.seed")]
    workload, cluster = _workload(args), _cluster(args)
    ranks = args.num_parallel or min(cluster.most_ranks(thread_budget()), workload.num_files_train)
    if placement().launcher:
        ranks = args.num_parallel or placement().size
    scratch = None if args.results_dir else tempfile.mkdtemp(prefix="instep-datagen-")
    try:
        done = datagen(workload, ranks, cluster, Path(scratch) if scratch else args.results_dir / "datagen")
    except RankError:
        scratch = None  # the message points to its logs
        raise
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
    if done:
        rate = f", at {in_units(done.bytes_written / done.seconds)}/s" if done.written else ""
        kept = f" {done.kept} were already there." if done.kept else ""
        print(f"Wrote {done.written} files ({in_units(done.bytes_written)}{rate}) to {done.place}.{kept}")


def run(args: Namespace) -> None:
    from instep._ranks.world import placement
    from instep._runs import new_folder
    from instep._storage.results.summary import NOTICE, headline_figures
    from instep._storage.run import RunOptions, run
    from instep._storage.search import find_max

    # Each run has an order of its own, as the rules ask. Under a launcher, every rank works out the same.
    seed = zlib.crc32(os.fsencode(args.results_dir)) if args.results_dir else secrets.randbits(32)
    workload = _workload(args, needs_accelerator=True, seed=seed)
    if args.direct:
        workload = replace(workload, odirect=True)
    launched = placement().launcher is not None
    ranks = args.num_accelerators or (placement().size if launched else 0)
    if not (ranks or args.find_max):
        raise InputError("Give --num-accelerators, or --find-max to search for the most that pass.")
    if launched and not args.results_dir:
        raise InputError("Under a launcher, give --results-dir, so that all ranks use the same folder.")
    options = RunOptions(
        args.results_dir or new_folder("results", workload.name, date_first=False),
        _cluster(args),
        evict=args.evict,
        verify=args.verify,
        profile=args.profile,
        keep_checkpoints=args.keep_checkpoints,
        scale=args.scale,
    )
    try:
        summary = find_max(workload, ranks, options) if args.find_max else run(workload, ranks, options)
    except InputError:
        if not args.results_dir:
            with suppress(OSError):
                options.folder.rmdir()  # if it was refused before anything was written
        raise
    if summary is None:
        return
    for warning in summary["warnings"]:
        log.warning("Warning: %s", warning)
    if args.json:
        print(to_json(summary))
        return
    for label, value, note in headline_figures(summary):
        print(f"{label:<24}{value:>14}   {note}")
    print(*summary["diagnosis"]["sentences"], sep="\n")
    if args.find_max:
        print(summary["search"]["conclusion"])
    print(f"Report: {options.folder / 'report.html'}. {NOTICE}")


def reportgen(args: Namespace) -> None:
    from instep._storage.results.reportgen import REPORT_NAME, reportgen

    report = reportgen(args.results_dir)
    for warning in report["warnings"]:
        log.warning("Warning: %s", warning)
    if args.json:
        print(to_json(report))
    else:
        for key, value in report["overall"].items():
            if value is not None:
                print(f"{key:<44}{f'{value:.2f}' if isinstance(value, float) else value}")
        print(f"Report: {args.results_dir / REPORT_NAME}.html. {report['notice']}")
    if report["problems"]:
        raise InputError(" ".join(report["problems"]))
