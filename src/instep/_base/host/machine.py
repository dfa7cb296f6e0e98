"""What this process may use of its host, under affinity masks, control groups and resource limits."""

import os
import resource
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_KEPT_SECONDS = 30 * 86400


def usable_cores() -> int:
    return min(len(affinity(0)), cpu_quota())


def usable_memory() -> int:
    """In bytes."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    sizes += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    for folder in cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # No such file, or "max".
                sizes.append(int((folder / name).read_text()))
    return min(size for size in sizes if size > 0)


def start_ticks(pid: int) -> int | None:
    """When a process started, in clock ticks since boot."""
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
    return None


def seconds_without_core(task: str = "self") -> float:
    """How long a thread, by its place in /proc, has been ready to run and not running. 0 if unknown."""
    return _scheduled_seconds(task, 1)


def seconds_on_core(task: str) -> float:
    """How long such a thread has run. 0 if unknown."""
    return _scheduled_seconds(task, 0)


def _scheduled_seconds(task: str, field: int) -> float:
    with suppress(OSError, IndexError, ValueError):
        return int(Path(f"/proc/{task}/schedstat").read_bytes().split()[field]) / 1e9
    return 0.0


def affinity(pid: int) -> set[int]:
    try:
        return os.sched_getaffinity(pid)
    except (AttributeError, OSError):
        return set(range(os.cpu_count() or 1))


def cpu_quota() -> int:
    quotas = [sys.maxsize]
    for folder in cgroup_folders("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    quotas.append(max(1, quota // period))
    return min(quotas)


def cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's control groups and those above them, in both versions of the hierarchy."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                inner = Path(place.lstrip("/"))
                yield from (_CGROUPS / controllers / part for part in (inner, *inner.parents))


def cache_root() -> Path:
    """Where instep keeps what it can make again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "instep"
    return Path(os.environ.get("INSTEP_CACHE") or default)


def forget_unused(entry: Path) -> None:
    """Delete the cache's entries beside this one that have long gone unused. Mapped files live on."""
    for other in entry.parent.glob("[0-9a-f]" * len(entry.name)):
        with suppress(OSError):
            if other != entry and time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(other)
