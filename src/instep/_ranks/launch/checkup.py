"""What `instep doctor` looks at. Nothing here imports a package just to learn that it is there."""

import math
import os
import platform
import resource
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from instep._base.errors import InputError, InstepError
from instep._base.extras import how_to_install
from instep._base.host.machine import usable_cores
from instep._ranks.accounting.meters import EnergyMeter
from instep._ranks.launch.ranks import launch
from instep._ranks.watchdog.status_page import scratch_root
from instep._ranks.world import init, placement, thread_budget
from instep._ranks.world.threads import spare_threads

# For each extra, the distributions of which any one shows that it is installed.
_EXTRAS = {
    "tensorflow": ("tensorflow", "tensorflow-cpu"),
    "spark": ("pyspark",),
    "dask": ("distributed",),
    "gpu": ("nvidia-ml-py",),
    "mpi": ("mpi4py",),
    "onnx": ("onnxruntime", "onnxruntime-gpu"),
}
_GRADIENT = 1 << 18


class Finding(NamedTuple):
    name: str
    status: str  # ok, absent (and optional), warning or failed
    detail: str


def examine() -> list[Finding]:
    return [*_machine(), *_launchers(), *_extras(), *_job()]


def _machine() -> Iterator[Finding]:
    yield Finding("python", "ok", f"{platform.python_version()} on {platform.platform(terse=True)}")
    cores = f"{usable_cores()} usable of {os.cpu_count()}; each of 2 ranks gets {thread_budget(2)}"
    yield Finding("cores", "ok", cores)
    memory = psutil.virtual_memory()
    yield Finding("memory", "ok", f"{memory.available / 2**30:.1f} GiB free of {memory.total / 2**30:.1f}")
    spare, limit = spare_threads()
    threads = "no limit" if math.isinf(spare) else f"{spare:.0f} more may start: {limit}"
    yield _enough("threads", spare >= 16 * usable_cores(), threads, "Raise it before starting many ranks.")
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    yield _enough(
        "open files", not 0 <= files < 1024, f"`ulimit -n` is {files}", "gloo needs one for each rank."
    )
    free = shutil.disk_usage(scratch_root()).free
    scratch = f"{free / 2**20:.0f} MiB free in {scratch_root()}"
    yield _enough("scratch", free > 8 << 20, scratch, "The watchdog keeps its files there.")
    readable = EnergyMeter().joules() is not None
    yield Finding(
        "energy", "ok" if readable else "absent", f"RAPL counters can{'not' * (not readable)} be read"
    )


def _launchers() -> Iterator[Finding]:
    try:
        if (place := placement()).launcher:
            yield Finding(
                "this process", "ok", f"rank {place.rank} of {place.size}, started by {place.launcher}"
            )
    except InputError as error:
        yield Finding("this process", "warning", str(error))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    for program in ("torchrun", "mpiexec", "srun", "qsub", "ssh"):
        found = shutil.which(program, path=path)
        yield Finding(program, "ok" if found else "absent", found or "not on PATH")


def _extras() -> Iterator[Finding]:
    for extra, names in _EXTRAS.items():
        found = [f"{name} {d.version}" for name in names for d in metadata.distributions(name=name)]
        if not found:
            yield Finding(extra, "absent", how_to_install(extra))
        else:
            has_java = extra != "spark" or bool(shutil.which("java") or os.environ.get("JAVA_HOME"))
            yield _enough(extra, has_java, found[0], "It needs Java, and there is none on PATH.")


def _job() -> Iterator[Finding]:
    try:
        first, second = launch(_reduce, 2, stall_timeout=60)
    except InstepError as error:
        yield Finding("reduction", "failed", str(error))
        return
    yield Finding("torch", "ok", first["torch"])
    yield Finding(
        "devices", "ok" if first["gpus"] else "absent", ", ".join(first["gpus"]) or "no CUDA device"
    )
    if first["right"] and second["right"]:
        yield Finding(
            "reduction", "ok", f"2 ranks sum 1 MiB in {first['seconds'] * 1e3:.2f} ms ({first['backend']})"
        )
    else:
        yield Finding("reduction", "failed", "2 ranks got a wrong result. Please report this.")


def _reduce() -> dict[str, Any]:
    import torch

    world, seconds, right = init(), [], True
    base = torch.arange(_GRADIENT, dtype=torch.float32)
    for _ in range(9):
        values = base * (world.rank + 1)
        world.barrier()
        start = time.perf_counter()
        world.allreduce_(values, name="doctor")
        seconds.append(time.perf_counter() - start)
        right &= torch.equal(values, 3 * base)
    right &= world.allgather(world.rank).tolist() == [0, 1]
    nccl = "with" if torch.distributed.is_nccl_available() else "without"
    return {
        "right": right,
        "seconds": statistics.median(seconds),
        "backend": world.backend,
        "torch": f"{torch.__version__}, {nccl} NCCL",
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
    }


def _enough(name: str, enough: bool, detail: str, remedy: str) -> Finding:
    return Finding(name, "ok", detail) if enough else Finding(name, "warning", f"{detail}. {remedy}")
