"""How ranks that another launcher started first find each other."""

import ipaddress
import os
import socket
import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from instep._base.errors import InputError, RankError
from instep._base.host.machine import start_ticks
from instep._base.spelling import setting
from instep._ranks.collectives.mpi_transport import mpi_world
from instep._ranks.collectives.transport import NEVER
from instep._ranks.watchdog.status_page import scratch_root
from instep._ranks.watchdog.wording import name_ranks
from instep._ranks.world import store_gate
from instep._ranks.world.environment import MPI_LAUNCHERS, Placement, first_slurm_host
from instep._ranks.world.threads import launcher_pid

Exchange = Callable[[str], list[str]]
LOOPBACK = "127.0.0.1"
# Nothing shows a rank's progress before it arrives, and importing torch takes uneven time.
_IMPORT_SECONDS = 3.0


def find_exchange(place: Placement, stall_timeout: float) -> Exchange:
    """An allgather of text, through whatever this launcher offers."""
    import torch.distributed as dist

    patience = min(stall_timeout + _IMPORT_SECONDS, NEVER.total_seconds())
    if dist.is_initialized():  # torch has no public way to its group's store.
        return _through(dist.distributed_c10d._get_default_store(), place, patience)
    if place.local_size == place.size and place.launcher and not _started_by_hand(place):
        pid = launcher_pid(place.launcher)
        # Process numbers come round again, and a killed job may have left its file.
        name = f"{pid}-{start_ticks(pid)}-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        folder = private_folder(scratch_root() / f"instep-user-{os.getuid()}")
        return _through(dist.FileStore(str(folder / name), place.size), place, patience)
    if address := master_address(place):
        return _through(_tcp_store(*address, place, patience), place, patience)
    if place.launcher in MPI_LAUNCHERS:
        return mpi_world(place.rank, place.size, "Finding the other hosts without MASTER_ADDR").allgather
    raise InputError(
        f"This is rank {place.rank} of {place.size}, but nothing says where rank 0 is. "
        "Set MASTER_ADDR and MASTER_PORT, or unset RANK and WORLD_SIZE to run alone."
    )


def master_address(place: Placement) -> tuple[str, int] | None:
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if place.launcher == "slurm":
        host = host or first_slurm_host(os.environ.get("SLURM_STEP_NODELIST", ""))
        # Below the ephemeral range, and different for jobs and steps that share a node.
        job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        port = port or str(20000 + (job * 101 + step) % 12000)
    if port and not (port.isdigit() and 0 < int(port) < 65536):
        raise InputError(f"MASTER_PORT is {port!r}. Set it to a port number from 1 to 65535.")
    return (host, int(port or 29500)) if host else None


def own_address(peer: str | None = None) -> str:
    """The address at which other hosts reach this one, preferably on the route to `peer`."""
    import psutil

    interfaces = {
        name: address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET
    }
    if wanted := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        if wanted not in interfaces:
            raise InputError(f"GLOO_SOCKET_IFNAME is {wanted!r}, but this host has {', '.join(interfaces)}.")
        return interfaces[wanted]
    candidates = []
    if peer:
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 9))  # Looks up the route; nothing is sent.
            candidates.append(probe.getsockname()[0])
    if not candidates or is_loopback(candidates[0]):
        with suppress(OSError):
            candidates.append(socket.gethostbyname(socket.gethostname()))
    candidates += interfaces.values()
    return next((a for a in candidates if a in interfaces.values() and not is_loopback(a)), LOOPBACK)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def host_identity() -> str:
    """Equal for processes that share memory, process numbers and loopback. Containers may share a name."""
    parts = [socket.gethostname(), str(os.getuid()), str(scratch_root().stat().st_dev)]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts += [str(Path(f"/proc/self/ns/{kind}").readlink()) for kind in ("pid", "net")]
    return " ".join(parts)


def private_folder(folder: Path) -> Path:
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise InputError(f"{folder} is open to other users, so ranks cannot meet there. Remove it.")
    return folder


def serve_store(listener: socket.socket) -> Any:
    """A TCPStore on this socket. Left to itself, it would listen on every interface."""
    import torch.distributed as dist

    host, port = listener.getsockname()[:2]
    return dist.TCPStore(
        host, port, None, True, NEVER, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def serve_guarded_store(listener: socket.socket, secret: str) -> Any:
    """A TCPStore that other hosts reach at this socket, if they know the secret."""
    store = serve_store(socket.create_server((LOOPBACK, 0), backlog=4096))
    weakref.finalize(store, store_gate.start(listener, secret, store.port))
    return store


def reach_store(host: str, port: int, secret: str | None, timeout: timedelta) -> Any:
    import torch.distributed as dist

    with store_gate.vouching((host, port), secret) if secret else nullcontext():
        return dist.TCPStore(host, port, None, False, timeout)


def _started_by_hand(place: Placement) -> bool:
    """With torchrun's variables but no torchrun, the ranks need not have a parent in common."""
    return place.launcher == "torchrun" and "TORCHELASTIC_RUN_ID" not in os.environ


def _address_as(host: str) -> str:
    """The one address of this host at which others look for `host`."""
    if is_loopback(host):
        return LOOPBACK
    # A host may know its own name as a loopback address, or be known by an address that it does not have.
    with suppress(OSError), socket.create_server((host, 0)) as probe:
        if not is_loopback(address := probe.getsockname()[0]):
            return address
    return own_address(host)


def _tcp_store(host: str, port: int, place: Placement, patience: float) -> Any:
    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    secret = None if is_torchruns else os.environ.get("INSTEP_SECRET")
    if place.rank == 0 and not is_torchruns:
        try:
            listener = socket.create_server((_address_as(host), port), backlog=4096)
        except OSError as error:
            raise InputError(
                f"Rank 0 cannot listen on port {port}: {error.strerror}. Set another MASTER_PORT."
            ) from error
        return serve_guarded_store(listener, secret) if secret else serve_store(listener)
    deadline = time.monotonic() + patience
    while True:  # TCPStore's own retries back off for seconds, and fill the screen with C++ frames.
        try:
            socket.create_connection((host, port), timeout=min(patience, 10)).close()
            return reach_store(host, port, secret, timedelta(seconds=max(patience, 30)))
        except store_gate.SecretRefused as error:
            raise InputError(
                f"Rank {place.rank} was turned away at {host}:{port}. Give every rank the same "
                "INSTEP_SECRET, and each job its own MASTER_PORT."
            ) from error
        except OSError as error:
            if time.monotonic() > deadline:
                detail = f" Rank {place.rank} cannot reach it at {host}:{port}: {error}."
                raise _absent([0], patience, detail) from None
            time.sleep(0.05)


def _through(store: Any, place: Placement, patience: float) -> Exchange:
    def exchange(text: str) -> list[str]:
        # The store may outlive this process, so each rank counts its visits.
        prefix = f"instep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        prefix += f"/{store.add(f'{prefix}/visits/{place.rank}', 1)}"
        keys = [f"{prefix}/{rank}" for rank in range(place.size)]
        store.set(keys[place.rank], text)
        began = time.monotonic()
        try:
            while not store.check(keys):
                if (waited := time.monotonic() - began) > patience:
                    raise _absent([rank for rank, key in enumerate(keys) if not store.check([key])], patience)
                time.sleep(min(0.1, 0.002 + waited / 20))
            return [value.decode() for value in store.multi_get(keys)]
        except RankError:
            raise
        except RuntimeError as error:
            raise RankError(
                f"rank 0 went away while rank {place.rank} waits for the others to start."
            ) from error

    return exchange


def _absent(ranks: list[int], seconds: float, detail: str = "") -> RankError:
    verb = "has" if len(ranks) == 1 else "have"
    message = (
        f'{name_ranks(ranks)} {verb} not reached "init" after {seconds:.0f} s.'
        f"{detail} If start-up is meant to be slow, raise {setting('stall_timeout')}."
    )
    failure = {"format": 1, "kind": "stall", "cause": "absent", "ranks": ranks, "collective": "init"}
    return RankError(message, failure | {"message": message, "stacks": {}})
