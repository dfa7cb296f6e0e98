"""Generate a data set. A file that is already there is kept, mended or refused, by what it holds."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from instep._base.errors import InputError
from instep._ranks.world import init, placement, progress
from instep._storage.cluster import Cluster
from instep._storage.formats import load_format
from instep._storage.formats.content import Content
from instep._storage.stores import Store, open_store
from instep._storage.stores.errors import explaining
from instep._storage.stores.file_names import GeneratedNames
from instep._storage.stores.reader import PAGE, Damaged, Reader
from instep._storage.stores.space import check_space
from instep._storage.workloads.parameters import Workload

log = logging.getLogger(__name__)

_HEAD_BYTES = 2 * PAGE  # every format has begun its first sample by here
_SURE_SIGNATURE = 8
_FILES_TO_WEIGH = 2000


@dataclass(frozen=True)
class Generation:
    workload: Workload
    store: Store
    layout: GeneratedNames
    present: bytes  # a bit for each file


@dataclass(frozen=True)
class Generated:
    place: str
    written: int
    kept: int
    bytes_written: int
    seconds: float


def datagen(workload: Workload, ranks: int, cluster: Cluster, folder: Path) -> Generated | None:
    """`folder` takes the ranks' logs. Under an outside launcher, only rank 0 gets the result."""
    if not workload.train:
        raise InputError(f"{workload.name} needs no data set: `instep storage run` writes its checkpoints.")
    load_format(workload.format)
    store = open_store(workload, workload.data_folder, cluster.stall_timeout)
    layout = GeneratedNames(workload.num_files_train, workload.num_subfolders_train, workload.format)
    with explaining(store, "train", "listed"):
        existing = set(store.names("train"))
    present = bytearray(-(-layout.files // 8))
    for number in range(layout.files if existing else 0):
        present[number // 8] |= (layout[number] in existing) << number % 8
    kept = int.from_bytes(present).bit_count()
    job = Generation(workload, store, layout, bytes(present))
    remedy = "Lower dataset.num_files_train, or set dataset.data_folder to another place."
    check_space(store, _bytes_needed(job, layout.files - kept), f"{layout.files - kept:,} files", remedy)
    if len(existing) > kept:
        log.warning(
            "%s holds %d other files, which are left alone.", store.locate("train"), len(existing) - kept
        )
    with explaining(store, "train", "written"):
        store.make_folders([*layout.folders(), "valid"])  # DLIO lists valid/ even when it does not evaluate
    try:
        with cluster.claim(folder):
            counts = cluster.run(generate, job, ranks, folder)
    finally:
        if placement().rank == 0:
            with suppress(OSError):
                store.discard_unfinished("train", layout.pattern())
    if not counts:
        return None
    files, size, seconds = zip(*counts, strict=True)
    return Generated(store.locate("train"), sum(files), layout.files - sum(files), sum(size), max(seconds))


def _is_present(job: Generation, number: int) -> bool:
    return bool(job.present[number // 8] >> number % 8 & 1)


def _bytes_needed(job: Generation, missing: int) -> int:
    workload = job.workload
    overhead = missing * (PAGE + 64 * workload.num_samples_per_file)
    if job.layout.files > _FILES_TO_WEIGH:
        return overhead + int(missing * workload.num_samples_per_file * workload.record_length)
    numbers = (number for number in range(job.layout.files) if not _is_present(job, number))
    return overhead + sum(Content(workload, number).total_bytes for number in numbers)


def generate(job: Generation) -> tuple[int, int, float]:
    """One rank's part: files written, their bytes, and the seconds taken."""
    world = init()
    store, write = job.store, load_format(job.workload.format).write
    mine = range(world.rank, job.layout.files, world.size)
    source = Reader(store, _HEAD_BYTES)
    damaged = set()
    with world.phase("read"):
        for number in mine:
            if _is_present(job, number) and not _is_whole(job, source, number):
                damaged.add(number)
            world.beat()
    world.barrier(name="existing files checked")  # so a refusal comes before anything is written
    files = size = 0
    began = perf_counter()
    for done, number in enumerate(mine, 1):
        if number in damaged or not _is_present(job, number):
            name, content = job.layout[number], Content(job.workload, number, world.beat)
            with world.phase("write"), explaining(store, name, "written"):
                if number in damaged:
                    log.warning("%s was damaged, and is written again.", store.locate(name))
                    store.remove(name)
                with store.create(name) as file:
                    write(file, content)
            files, size = files + 1, size + content.total_bytes
        if world.rank == 0:
            progress(min(done * world.size, job.layout.files), job.layout.files, "files")
    return files, size, perf_counter() - began


def _is_whole(job: Generation, source: Reader, number: int) -> bool:
    """A file is datagen's own if it holds the start of the random stream that these settings give it."""
    name, signature = job.layout[number], Content(job.workload, number).signature()
    with explaining(job.store, name, "read"), source.open(name):
        if not source.size:  # as a power cut leaves one; it holds nothing that could be lost
            return False
        if signature in source.read(0, min(_HEAD_BYTES, source.size)):
            try:
                list(
                    load_format(job.workload.format).read(source, range(0), job.workload.num_samples_per_file)
                )
                return True
            except Damaged:
                if len(signature) >= _SURE_SIGNATURE:
                    return False
    raise InputError(
        f"{job.store.locate(name)} exists, and datagen did not write it with these parameters, or too little "
        "of its start is left to tell. It is left as it is. Set dataset.data_folder to another place, or "
        "remove this file, then run `instep storage datagen`."
    )
