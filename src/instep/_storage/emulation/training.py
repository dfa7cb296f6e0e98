"""One emulated accelerator's training run: take a batch, meet the others, compute."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter

from instep._base.order import share
from instep._ranks.world import World, init, progress
from instep._storage.emulation.accelerator import Accelerator, tighten_timers
from instep._storage.emulation.measurements import EpochRecord, RankRecord, describe_host, usage, usage_since
from instep._storage.emulation.pace import Pace, calibrate, take_step
from instep._storage.emulation.prefetch import Prefetcher, pieces
from instep._storage.emulation.shards import ShardBytes, ShardFolder
from instep._storage.formats import load_format
from instep._storage.stores import Store
from instep._storage.stores.errors import explaining
from instep._storage.stores.file_names import Names
from instep._storage.stores.latency import merged
from instep._storage.stores.reader import Reader
from instep._storage.workloads.parameters import Workload


@dataclass(frozen=True)
class Training:
    workload: Workload
    store: Store
    names: Names
    checkpoints: ShardFolder | None
    verify: bool
    evict: bool
    patience: float
    trace_folder: Path | None


def train(job: Training) -> RankRecord:
    workload = job.workload
    load_format(workload.format)
    tighten_timers()
    sources = [Reader(job.store, workload.transfer_size, verify=job.verify) for _ in range(workload.threads)]
    world = init()
    saving = job.checkpoints if world.rank == 0 else None
    if saving:
        saving.prepare()
        state = ShardBytes(workload.model_size, workload.seed)
    if job.trace_folder:
        world.start_trace(job.trace_folder)
    pace = calibrate(world, workload.computation_time)
    epochs, checkpoints = [], []
    for epoch in range(workload.epochs):
        if job.evict and workload.reads:
            _evict(world, job)
        epochs.append(_epoch(world, job, pace, sources, epoch))
        if saving and workload.checkpoints_after(epoch + 1):
            began = perf_counter()
            with world.phase("checkpoint"):
                saving.write(saving.name(epoch + 1, 0), state, world.beat)
            checkpoints.append({"epoch": epoch + 1, "bytes": state.size, "seconds": perf_counter() - began})
    world.barrier(name="last epoch")
    if job.trace_folder:
        world.finish_trace()
    if saving:
        saving.clear()  # here too, because only this host may see them
    return {
        "host": describe_host(world.host),
        "local_rank": world.local_rank,
        "step_overhead_seconds": pace.overhead_seconds,
        "epochs": epochs,
        "checkpoints": checkpoints,
        "read_latencies": merged(source.read_latencies for source in sources),
        "open_latencies": merged(source.open_latencies for source in sources),
        "account": world.account(),
    }


def _epoch(world: World, job: Training, pace: Pace, sources: list[Reader], epoch: int) -> EpochRecord:
    workload = job.workload
    steps = workload.steps(world.size)
    left = mine = len(share(range(workload.samples), world.rank, world.size))
    accelerator = Accelerator(workload.computation_time)
    work = pieces(workload, epoch, world.rank, world.size)
    feed = Prefetcher(
        workload,
        job.names,
        sources,
        work,
        on_progress=world.beat,
        patience=job.patience,
        span=partial(world.phase, "read file") if job.trace_folder else nullcontext,
    )
    label = f"epoch {epoch + 1} of {workload.epochs}"
    bytes_before = sum(source.bytes_read for source in sources)
    starved = first_step = 0.0
    world.barrier(name="start of epoch")
    before, began = usage(), perf_counter()
    with ExitStack() as reading:
        if workload.reads:
            with world.phase("read"):
                reading.enter_context(feed)
        for step in range(steps):
            world.step = epoch * steps + step
            if workload.reads:
                count = min(workload.batch_size, left)
                left -= count
                asked = perf_counter()
                with world.phase("read"):
                    feed.take(count)
                starved += perf_counter() - asked
            if workload.computation_time:  # without it there is no accelerator to keep in step
                take_step(world, accelerator, pace.barrier_seconds)
            if step == 0:
                first_step, starved = perf_counter() - began, 0.0
                accelerator.forget()
            if world.rank == 0:
                progress(epoch * steps + step + 1, workload.epochs * steps, label)
        seconds = perf_counter() - began
    return {
        **usage_since(before),
        "steps": steps,
        "samples": feed.delivered if workload.reads else mine,
        "bytes_read": sum(source.bytes_read for source in sources) - bytes_before,
        "seconds": seconds,
        "first_step_seconds": first_step,
        "starved_seconds": starved,
        "reader_busy_seconds": feed.busy_seconds,
        "reader_cpu_seconds": feed.cpu_seconds + feed.runnable_seconds,
    }


def _evict(world: World, job: Training) -> None:
    """The ranks of each host share out all the files, since that host may have read any of them."""
    with world.phase("evict"):
        for number in range(world.local_rank, job.workload.num_files_train, world.local_size):
            with explaining(job.store, job.names[number], "read"):
                job.store.evict(job.names[number])
            world.beat()
