"""How much data a valid run needs, by MLPerf Storage's formulas."""

from dataclasses import dataclass

from instep._storage.workloads.parameters import Workload

GIB = 2**30
LEAST_STEPS = 500
MEMORY_MULTIPLE = 5


@dataclass(frozen=True)
class DataSize:
    num_files_train: int
    total_bytes: int
    decided_by: str  # "steps" or "memory"


def data_size(workload: Workload, accelerators: int, memory_gib: float) -> DataSize:
    """Enough for 500 steps an epoch, and for five times `memory_gib`, the memory of all hosts together."""
    for_steps = LEAST_STEPS * workload.batch_size * accelerators
    for_memory = memory_gib * MEMORY_MULTIPLE * GIB / workload.record_length
    files = max(1, int(max(for_steps, for_memory) // workload.num_samples_per_file))
    total_bytes = round(files * workload.num_samples_per_file * workload.record_length)
    return DataSize(files, total_bytes, "steps" if for_steps >= for_memory else "memory")


def checkpoint_shards(workload: Workload, ranks: int, scale: float = 1.0) -> list[int]:
    """The bytes that each rank writes. Fewer ranks than the real job has stand for its first ranks."""
    optimizer = workload.optimizer_size / max(ranks, workload.num_processes)
    sharded_everywhere = workload.model_writers >= workload.num_processes
    writers = max(ranks, workload.model_writers) if sharded_everywhere else workload.model_writers
    model = workload.model_size / writers
    return [max(1, int((optimizer + model * (rank < writers)) * scale)) for rank in range(ranks)]


def in_units(count: float) -> str:
    """A number of bytes, for people."""
    power = min(5, max(0, int(count).bit_length() - 1) // 10)
    return f"{count / 1024**power:,.1f} {' KMGTP'[power]}iB" if power else f"{count:.0f} bytes"
